"""Defines the task of text classification, and its options."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field, field_validator

from accel_train.config.settings import WHOLE_RUN, ReadingSettings, TaskOptions
from accel_train.console import abridged
from accel_train.data.batch import Batch, concatenate
from accel_train.data.corpus import Corpus
from accel_train.data.examples import WholeRecords
from accel_train.data.hashing import Ints
from accel_train.data.labels import Label, class_key, count_labels, find_classes, saved_numbers, with_unseen
from accel_train.data.ragged import Ragged
from accel_train.data.reading.reader import saved_class_names
from accel_train.data.records import BadRecord, Column, Record, Schema, Value
from accel_train.data.tokens.cache import TokenCache
from accel_train.data.tokens.encoding import Frame
from accel_train.errors import UserError
from accel_train.metrics.scorers import confusion_scores
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS
from accel_train.tasks.base import Counts, Task
from accel_train.tasks.outputs import Output

if TYPE_CHECKING:
    from torch import Tensor

    from accel_train.generation.predictor import Predictor
    from accel_train.models.networks.base import Inputs

_CLASSES_SHOWN = 30


class ClassificationOptions(TaskOptions):
    """Holds the options of `task.name=classification`."""

    labels: Annotated[list[str], WHOLE_RUN] = Field(default=[])
    """The classes, in order; by default the labels of `data.train`. A record with another label is a bad record."""

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str]) -> list[str]:
        if len(set(labels)) < len(labels) or len(labels) == 1:
            raise ValueError("give two classes or more, each of them once")
        return labels


@TASKS.register("classification")
class Classification(Task[ClassificationOptions, WholeRecords]):
    """Trains a model to label each text, or each pair of texts."""

    Options = ClassificationOptions
    kind = ModelKind.CLASSIFIER
    schema = (
        Column("text", ("sentence", "sentence1", "premise", "content", "review")),
        Column("text_pair", ("sentence2", "hypothesis"), required=False),
        Column("label", ("labels", "class", "category", "target"), kind="label"),
    )
    sample = "labels.jsonl"
    reference = "label"

    def customise(self, corpus: Corpus | None) -> None:
        """Puts the labels, and whether texts come in pairs, into the config, so that they stay with the model."""
        if self.tokenizer.pad_token is None:  # a decoder finds its last token by its padding
            self.set_special_tokens({"pad_token": self.tokenizer.eos_token or "<pad>"})
        self.config.pad_token_id = self.tokenizer.pad_token_id
        if corpus is None:
            return
        self.refuse_unread_text(corpus)
        labels, self.config.takes_text_pairs = _survey(corpus, self.data)
        self.set_classes(self._listed or find_classes(labels, skip_gaps=self.data.on_bad_record == "skip"))
        self.config.problem_type = "single_label_classification"
        if (numbers := saved_numbers(labels)) or hasattr(self.config, "label_numbers"):
            self.config.label_numbers = numbers

    def describe(self, corpus: Corpus) -> dict[str, str]:
        counts, spellings = dict.fromkeys(self.config.id2label.values(), 0), defaultdict[str, list[str]](list)
        for label in _survey(corpus, self.data)[0]:
            if (name := self._class_of(label.value, label.saved_name)) in counts:
                counts[name] += label.trained
                spellings[name] += [label.name] if label.name != name else []
        shown = [f"{' = '.join([name, *spellings[name]])} ({count:,})" for name, count in counts.items()]
        return {"classes": abridged(shown, _CLASSES_SHOWN)}

    def encoding_options(self) -> list[object]:
        return [self.config.label2id, getattr(self.config, "label_numbers", None), self._texts]

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        if not self._picks_one_class:
            raise UserError(
                "This model gives a score or several labels, and `eval` scores only a choice of one class. "
                "`generate --input FILE --json` gives its outputs."
            )
        labels = Ragged.of([[self._class_id(record)] for record in records])
        return {**dict(zip(self._texts, self._encode_texts(records), strict=True)), "label": labels}

    def examples(self, cache: TokenCache) -> WholeRecords:
        side = self.side("max_length", self._texts, self._frame.size)
        return self.whole_records(cache, {"text": side})

    def collate(self, examples: WholeRecords, indices: Ints, key: int) -> Batch:
        records, cache = examples.records[indices], examples.cache
        kept = self._kept([cache[name].lengths(records) for name in self._texts])
        texts = [cache[name].rows(records, most) for name, most in zip(self._texts, kept, strict=True)]
        return self._batch(texts, cache["label"].rows(records, 1).values)

    def count(self, guesses: Tensor, inputs: Inputs) -> Counts:
        confusion = inputs.weights.new_zeros(self.config.num_labels, self.config.num_labels)
        return {"confusion": confusion.index_put_((guesses, inputs.targets), inputs.weights, accumulate=True)}

    def metrics(self, counts: Counts) -> dict[str, float]:
        return confusion_scores(counts["confusion"].round().astype(np.int64))

    def question(self, record: Record) -> tuple[Record, str]:
        return super().question(record)[0], self._class_of(record.values["label"], record.label_name)

    def input_schema(self) -> Schema:
        columns = (column for column in self.schema if column.name in self._texts)
        return tuple(replace(column, required=column.required or bool(self._pairs)) for column in columns)

    def prompt(self, text: str, place: str) -> Record:
        if self._pairs and "\t" not in text:
            raise UserError(f"{place}: this model labels pairs of texts. Put a tab between the two, or use --input.")
        return Record(dict(zip(self._texts, text.split("\t", len(self._texts) - 1), strict=False)), place)

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[Output]:
        whole = self._encode_texts(inputs)
        texts = list(map(predictor.cut, whole, self._kept([each.lengths for each in whole])))
        return list(map(self._output, predictor.scores(self._batch(texts, np.zeros(len(inputs), np.int64)))))

    def _output(self, logits: list[float]) -> Output:
        names, values = [name for _, name in sorted(self.config.id2label.items())], np.array(logits)
        if self._picks_one_class:
            odds = np.exp(values - values.max())
            return Output(names[values.argmax()], scores=dict(zip(names, odds / odds.sum(), strict=True)))
        if len(logits) > 1 and self.config.problem_type == "multi_label_classification":
            scores = dict(zip(names, (1 + np.tanh(values / 2)) / 2, strict=True))  # a sigmoid that cannot overflow
            return Output(", ".join(name for name in names if scores[name] > 0.5), scores=scores)
        return Output(" ".join(f"{logit:.6g}" for logit in logits))

    def _class_of(self, label: Value, saved_name: str | None) -> str:
        """Returns the class that a label stands for, or the label itself if there is none."""
        spellings = [each for each in (saved_name, str(label)) if each is not None]
        if named := getattr(self.config, "label_numbers", None):  # a number means another class under other names
            spellings = [saved_name or named.get(str(label), str(label))]
        for spelling in spellings:
            if name := spelling if spelling in self.config.label2id else self._by_key.get(class_key(spelling)):
                return name
        return spellings[0]

    def _class_id(self, record: Record) -> int:
        name = self._class_of(record.values["label"], record.label_name)
        if self._listed and name not in self.config.label2id:
            raise BadRecord(f"the label {name!r} is not among task.labels", "Correct one of them", record.place)
        return self.label_id(name, record.place)

    def _encode_texts(self, records: Sequence[Record]) -> list[Ragged]:
        texts = [self.encoder.column(records, name) for name in self._texts]
        lengths = np.sum([each.lengths for each in texts], axis=0) + self._frame.size
        for record, length in zip(records, lengths, strict=True):
            if len(texts) == 1 and record.values.get("text_pair"):
                raise BadRecord("this is a pair of texts, and training had none", "Remove the second", record.place)
            if length == 0:
                raise BadRecord("the text is empty, so this model has nothing to read", "Remove it", record.place)
        return texts

    def _kept(self, lengths: list[Ints]) -> list[Ints]:
        """Returns how much of each text fits. The longer of a pair is cut first, as tokenizers do."""
        room = self.data.max_length - self._frame.size
        if len(lengths) == 1:
            return [np.minimum(lengths[0], room)]
        first, second = lengths
        first = np.minimum(first, np.maximum(room - second, room // 2 + room % 2 * (first > second)))
        return [first, np.minimum(second, room - first)]

    def _batch(self, texts: list[Ragged], labels: Ints) -> Batch:
        if self._pairs is not None:
            return self._framed(texts, labels)
        rows = zip(*(each.tolist() for each in texts), labels[:, None], strict=True)
        examples = (([first, second] if second else [first], label) for first, second, label in rows)
        return concatenate([self._framed([Ragged.of([ids]) for ids in own], label) for own, label in examples])

    def _framed(self, texts: list[Ragged], labels: Ints) -> Batch:
        frame = self._frames[len(texts)]
        tokens = frame.around(*texts)
        typed = len(self._texts) == 2 and "token_type_ids" in self.tokenizer.model_input_names
        return Batch(tokens, tokens.starts, labels, token_types=frame.token_types(*texts).values if typed else None)

    @property
    def _listed(self) -> list[str]:
        return getattr(self.options, "labels", [])  # a plugin's subclass may have options of its own

    @property
    def _picks_one_class(self) -> bool:
        return self.config.num_labels > 1 and self.config.problem_type in (None, "single_label_classification")

    @property
    def _pairs(self) -> bool | None:
        """It says whether the model reads pairs, and is None for one trained elsewhere, which takes either."""
        return getattr(self.config, "takes_text_pairs", None)

    @property
    def _texts(self) -> list[str]:
        return ["text"] if self._pairs is False else ["text", "text_pair"]

    @property
    def _frame(self) -> Frame:
        return self._frames[len(self._texts)]

    @cached_property
    def _frames(self) -> dict[int, Frame]:
        return {texts: self.encoder.frame(texts) for texts in (1, 2)}

    @cached_property
    def _by_key(self) -> dict[str | int, str]:
        """It maps keys to classes, leaving out any key that two classes share."""
        keys = Counter(map(class_key, self.config.label2id))
        return {class_key(name): name for name in self.config.label2id if keys[class_key(name)] == 1}


def _survey(corpus: Corpus, settings: ReadingSettings) -> tuple[list[Label], bool]:
    """Returns the labels of `data.train`, and whether any of its texts has a pair."""

    def find() -> tuple[list[Label], bool]:
        has_pairs = False

        def noting_pairs(records: Iterator[Record]) -> Iterator[Record]:
            nonlocal has_pairs
            for record in records:
                has_pairs |= bool(record.values.get("text_pair"))
                yield record

        labels = count_labels(noting_pairs(corpus.training_and_held_out()), corpus.count("train"))
        return with_unseen(labels, saved_class_names(corpus.sources("train")[0], corpus.schema, settings)), has_pairs

    labels, has_pairs = corpus.remembered("classes", find)
    return [Label(*each) for each in labels], has_pairs

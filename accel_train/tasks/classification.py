"""Defines the task of text classification, and its options."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, field_validator

from accel_train.config.settings import INCIDENTAL, WHOLE_RUN, ReadingSettings, Share, TaskOptions
from accel_train.console import abridged
from accel_train.data.batch import Batch, concatenate
from accel_train.data.corpus import Corpus
from accel_train.data.examples import WholeRecords
from accel_train.data.hashing import Ints
from accel_train.data.labels import (
    Label,
    ProblemType,
    class_key,
    count_labels,
    find_classes,
    find_problem_type,
    flag_count,
    listed_classes,
    saved_numbers,
    with_unseen,
)
from accel_train.data.ragged import Ragged
from accel_train.data.reading.reader import saved_class_names
from accel_train.data.reading.unread import find_rival_label
from accel_train.data.records import BadRecord, Column, Record, Schema
from accel_train.data.tokens.cache import TokenCache
from accel_train.data.tokens.encoding import Frame
from accel_train.errors import UserError, suggest
from accel_train.metrics.priors import Prior
from accel_train.metrics.scorers import class_scores
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS
from accel_train.tasks.base import Counts, Task, standard_loss
from accel_train.tasks.outputs import Output
from accel_train.tasks.problem_types import MultiLabel, Regression, SingleLabel, problem_of

if TYPE_CHECKING:
    from torch import Tensor

    from accel_train.generation.predictor import Predictor
    from accel_train.models.networks.base import Inputs, Network

_CLASSES_SHOWN = 30


class ClassificationOptions(TaskOptions):
    """Holds the options of `task.name=classification`."""

    labels: Annotated[list[str], WHOLE_RUN] = Field(default=[])
    """Lists the classes in order, instead of taking them from `data.train`. Any other label is a bad record."""
    problem_type: Annotated[Literal["auto"] | ProblemType, WHOLE_RUN] = "auto"
    """`auto` takes regression for fractions, several labels for lists, and otherwise one class for each record."""
    class_weights: Annotated[Literal["balanced"] | dict[str, PositiveFloat] | None, WHOLE_RUN] = None
    """Weighs classes in training, as in `task.class_weights.spam=5`. `balanced` makes all classes count equally."""
    threshold: Annotated[Share | dict[str, Share] | None, INCIDENTAL] = None
    """With two classes or several labels, a class is given above this probability, as in `task.threshold.spam=0.3`.
    A bare number is for the second of two classes, or for every label."""

    @field_validator("labels")
    @classmethod
    def _distinct(cls, labels: list[str]) -> list[str]:
        if len(set(labels)) < len(labels) or len(labels) == 1:
            raise ValueError("give two classes or more, each of them once")
        return labels


@TASKS.register("classification")
class Classification(Task[ClassificationOptions, WholeRecords]):
    """Trains a model to give each text, or each pair of texts, a class, several classes or a score."""

    Options = ClassificationOptions
    kind = ModelKind.CLASSIFIER
    schema = (
        Column("text", ("sentence", "sentence1", "premise", "content", "review")),
        Column("text_pair", ("sentence2", "hypothesis"), required=False),
        Column("label", ("labels", "class", "category", "target", "score"), kind="labels"),
    )
    sample = "labels.jsonl"
    reference = "label"
    validation_options: ClassVar = {"class_weights": None}
    training_options = ("labels", "problem_type", "class_weights")

    def customise(self, corpus: Corpus | None) -> None:
        """Puts the labels, and whether texts come in pairs, into the config, so that they stay with the model."""
        if self.tokenizer.pad_token is None:  # a decoder finds its last token by its padding
            self.set_special_tokens({"pad_token": self.tokenizer.eos_token or "<pad>"})
        self.config.pad_token_id = self.tokenizer.pad_token_id
        if corpus is None:
            return
        self.refuse_unread_text(corpus)
        first_source = corpus.sources("train")[0], self.schema, self.data
        if doubt := corpus.remembered("rival label", partial(find_rival_label, *first_source)):
            raise UserError(doubt)
        labels, self.config.takes_text_pairs = _survey(corpus, self.data)
        saved = corpus.remembered("class names", partial(saved_class_names, *first_source))
        self._set_outputs(labels, saved)
        are_lists = self.config.problem_type == "multi_label_classification"
        numbers = {str(number): name for number, name in enumerate(saved)} if are_lists else saved_numbers(labels)
        if numbers or hasattr(self.config, "label_numbers"):
            self.config.label_numbers = numbers
        if weights := getattr(self.options, "class_weights", None):
            self.config.class_weights = self._weights(weights, self._tally(labels)[0], corpus.count("train"))

    def describe(self, corpus: Corpus) -> dict[str, str]:
        if isinstance(problem := self._problem, Regression):
            return {"labels": "scores, for regression; if they are classes, list those in task.labels"}
        counts, spellings = self._tally(_survey(corpus, self.data)[0])
        shown = [f"{' = '.join([name, *spellings[name]])} ({count:,})" for name, count in counts.items()]
        lines = {"classes": abridged(shown, _CLASSES_SHOWN)}
        if isinstance(problem, MultiLabel):
            lines["labels"] = "any number for each record; if each value is one class, list those in task.labels"
        elif len(counts) > 2 and not self._listed and all(isinstance(class_key(name), int) for name in counts):
            lines["labels"] = "classes in no order; if they are a scale, add task.problem_type=regression"
        if self._class_weights is not None:
            lines["weights"] = abridged([f"{each:.3g}" for each in self._class_weights], _CLASSES_SHOWN)
        return lines

    def encoding_options(self) -> list[object]:
        reading = [getattr(self.config, name, None) for name in ("label_numbers", "problem_type", "labels_are_flags")]
        return [self.config.label2id, *reading, self._texts]

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        labels = Ragged.of(list(map(self._problem.targets, records)))
        return {**dict(zip(self._texts, self._encode_texts(records), strict=True)), "label": labels}

    def examples(self, cache: TokenCache) -> WholeRecords:
        side = self.side("max_length", self._texts, self._frame.size)
        return self.whole_records(cache, {"text": side})

    def collate(self, examples: WholeRecords, indices: Ints, key: int) -> Batch:
        records, cache = examples.records[indices], examples.cache
        kept = self._kept([cache[name].lengths(records) for name in self._texts])
        texts = [cache[name].rows(records, most) for name, most in zip(self._texts, kept, strict=True)]
        labels = cache["label"].rows(records, self.config.num_labels).values.reshape(len(records), -1)
        batch, weights = self._batch(texts, self._problem.stacked(labels)), self._class_weights
        if weights is None or not isinstance(self._problem, SingleLabel):
            return batch
        return replace(batch, weights=weights[batch.targets] / weights.max())

    @standard_loss
    def loss(self, network: Network, inputs: Inputs) -> tuple[Tensor, Counts]:
        if not isinstance(problem := self._problem, SingleLabel):
            return self.sequence_losses(network, inputs).sum(), {}
        loss, counts = super().loss(network, inputs)
        if counts and problem.thresholds:
            counts = self.count(problem.choice(network.logits(inputs).softmax(1)), inputs)
        return loss, counts

    def sequence_losses(self, network: Network, inputs: Inputs) -> Tensor:
        if isinstance(problem := self._problem, SingleLabel):
            return super().sequence_losses(network, inputs)
        logits, weights = network.logits(inputs), self._class_weights
        return problem.losses(logits, inputs.targets, None if weights is None else logits.new_tensor(weights))

    def count(self, guesses: Tensor, inputs: Inputs) -> Counts:
        zeros, ones = inputs.weights.new_zeros(self.config.num_labels), inputs.weights.new_ones(len(guesses))
        uses = zeros.index_add(0, guesses, ones).index_add(0, inputs.targets, ones)
        return {"hits": zeros.index_add(0, guesses, ones * (guesses == inputs.targets)), "uses": uses}

    def metrics(self, counts: Counts) -> dict[str, float]:
        is_counted = isinstance(self._problem, SingleLabel)
        return class_scores(counts["hits"], counts["uses"]) if is_counted else super().metrics(counts)

    def judged_by(self, metrics: Collection[str]) -> Sequence[str]:
        """One class for all has a high accuracy, and random guesses beat its F1. Neither ranks the records."""
        return [name for name in ("f1_macro", "auc" if "auc" in metrics else "loss") if name in metrics]

    def threshold_setting(self, label: str, threshold: float) -> str | None:
        if not hasattr(self.options, "threshold"):  # a plugin's subclass may have options of its own
            return None
        if re.fullmatch(r"[\w -]+", label):  # which can be part of a key
            return f"task.threshold.{label}={threshold}"
        return f"task.threshold={threshold if label == self._problem.classes[1] else round(1 - threshold, 15)}"

    def without_threshold(self) -> Self:
        plain = copy(self)
        plain._problem = problem_of(self.config)(plain, is_listed=bool(self._listed), threshold=None)
        return plain

    def prior(self, targets: np.ndarray) -> Prior:
        if isinstance(problem := self._problem, SingleLabel):
            return super().prior(targets)
        return problem.prior(targets.mean(0, dtype=np.float64))

    def score_outputs(self, outputs: Sequence[Output], records: Sequence[Record]) -> dict[str, float]:
        return self._problem.scores(outputs, records) if type(self).predict is Classification.predict else {}

    def question(self, record: Record) -> tuple[Record, str]:
        texts = {name: value for name, value in record.values.items() if name != "label"}
        return record._replace(values=texts), self._problem.reference(record)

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
        logits = predictor.scores(self._batch(texts, np.zeros(len(inputs), np.int64)))
        return list(map(self._problem.output, np.array(logits)))

    def _set_outputs(self, labels: list[Label], saved: list[str]) -> None:
        config, kind = self.config, getattr(self.options, "problem_type", "single_label_classification")
        skips = self.data.on_bad_record == "skip"
        if kind == "auto":  # `task.labels` may name classes that look like fractions or lists
            kind = find_problem_type([each for each in labels if each.name not in self._listed])
            kind = "single_label_classification" if kind == "regression" and self._listed else kind
        config.problem_type, flags = kind, flag_count(labels) if kind == "multi_label_classification" else 0
        if flags or hasattr(config, "labels_are_flags"):
            config.labels_are_flags = bool(flags)
        if kind == "regression":
            if unused := [name for name in ("labels", "class_weights") if getattr(self.options, name)]:
                raise UserError(f"task.{unused[0]} is for classes, and the labels are scores. Remove it.")
            name = config.id2label[0] if config.num_labels == 1 else "score"
            config.id2label, config.label2id = {0: name}, {name: 0}
        elif flags:  # whose order is that of the lists
            config.id2label = dict(enumerate(self._listed or map(str, range(flags))))
            config.label2id = {name: number for number, name in config.id2label.items()}
        elif kind == "multi_label_classification":
            self.set_classes(self._listed or saved or listed_classes(labels, skip_gaps=skips))
        else:
            self.set_classes(self._listed or find_classes(labels, skip_gaps=skips))

    def _tally(self, labels: list[Label]) -> tuple[dict[str, int], dict[str, list[str]]]:
        """Returns each class's number of training records, and its other spellings."""
        problem = self._problem
        counts, spellings = dict.fromkeys(problem.classes, 0), defaultdict[str, list[str]](list)
        for label in labels:
            if isinstance(problem, MultiLabel):
                with suppress(BadRecord):  # which is reported when it is tokenised
                    for name, flag in zip(counts, problem.targets(Record({"label": label.name}, "")), strict=True):
                        counts[name] += flag * label.trained
            elif (name := problem.class_of(label.value, label.saved_name)) in counts:
                counts[name] += label.trained
                spellings[name] += [label.name] if label.name != name else []
        return counts, spellings

    def _weights(self, given: str | dict[str, float], counts: dict[str, int], records: int) -> list[float]:
        """With several labels, a class's weight is that of the records which have it, against those which do not."""
        if isinstance(given, dict):
            named = {self._problem.class_of(name): weight for name, weight in given.items()}
            if unknown := sorted(named.keys() - counts.keys()):
                raise UserError(
                    f"task.class_weights names {unknown[0]!r}, which is no class. {suggest(unknown[0], counts)}"
                )
            return [named.get(name, 1.0) for name in counts]
        if isinstance(self._problem, MultiLabel):
            return [max(1, records - count) / max(1, count) for count in counts.values()]
        return [sum(counts.values()) / len(counts) / max(1, count) for count in counts.values()]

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

    def _batch(self, texts: list[Ragged], labels: np.ndarray) -> Batch:
        if self._pairs is not None:
            return self._framed(texts, labels)
        rows = zip(*(each.tolist() for each in texts), labels[:, None], strict=True)
        examples = (([first, second] if second else [first], label) for first, second, label in rows)
        return concatenate([self._framed([Ragged.of([ids]) for ids in own], label) for own, label in examples])

    def _framed(self, texts: list[Ragged], labels: np.ndarray) -> Batch:
        frame = self._frames[len(texts)]
        tokens = frame.around(*texts)
        typed = len(self._texts) == 2 and "token_type_ids" in self.tokenizer.model_input_names
        return Batch(tokens, tokens.starts, labels, token_types=frame.token_types(*texts).values if typed else None)

    @property
    def _listed(self) -> list[str]:
        return getattr(self.options, "labels", [])  # a plugin's subclass may have options of its own

    @property
    def _class_weights(self) -> np.ndarray | None:
        return np.array(self.config.class_weights, np.float32) if getattr(self.options, "class_weights", None) else None

    @cached_property
    def _problem(self) -> SingleLabel | MultiLabel | Regression:
        threshold = getattr(self.options, "threshold", None)
        return problem_of(self.config)(self, is_listed=bool(self._listed), threshold=threshold)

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

"""A label for each text, or for each pair of texts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from accel_train.config.settings import TaskOptions
from accel_train.console import warn
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus
from accel_train.data.examples import WholeRecords
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.schema import BadRecord, Column, Record, Schema
from accel_train.data.tokens.cache import TokenCache
from accel_train.data.tokens.encoding import Frame
from accel_train.errors import UserError
from accel_train.metrics.loading import load_metric
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS
from accel_train.tasks.base import Counts, Task

if TYPE_CHECKING:
    from torch import Tensor

    from accel_train.inference.predictor import Predictor
    from accel_train.models.networks.base import Inputs


def _find_labels(corpus: Corpus) -> tuple[list[tuple[object, str]], bool]:
    """Each label with the first place where it stands, and whether any text has a pair."""
    places: dict[object, str] = {}
    has_pairs = False
    for record in corpus.training_and_held_out():
        places.setdefault(record.values["label"], record.place)
        has_pairs |= bool(record.values.get("text_pair"))
    return list(places.items()), has_pairs


@TASKS.register("classification")
class Classification(Task[TaskOptions, WholeRecords]):
    kind = ModelKind.CLASSIFIER
    schema = (
        Column("text", ("sentence", "sentence1", "premise", "content", "review")),
        Column("text_pair", ("sentence2", "hypothesis"), required=False),
        Column("label", ("labels", "class", "category", "target"), kind="label"),
    )
    sample = "labels.jsonl"
    reference = "label"

    def customise(self, corpus: Corpus | None) -> None:
        """The labels, and whether texts come in pairs, go into the config, and so stay with the model."""
        if self.tokenizer.pad_token is None:  # a decoder finds its last token by its padding
            self.set_special_tokens({"pad_token": self.tokenizer.eos_token})
        self.config.pad_token_id = self.tokenizer.pad_token_id
        if corpus is None:
            return
        places, self.config.takes_text_pairs = corpus.remembered("labels", lambda: _find_labels(corpus))
        names = [(label, place) for label, place in places if isinstance(label, str)]
        if 0 < len(names) < len(places):
            label, place = names[0]
            warn(f"{place}: the label {label!r} becomes a class among numbers. If it marks a gap, remove the record.")
        self.set_labels(label for label, _ in places)
        self.config.problem_type = "single_label_classification"

    def encoding_options(self) -> list[object]:
        return [self.config.label2id, self._texts]

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        labels = Ragged.of([[self.label_id(record.values["label"], record.place)] for record in records])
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
        confusion = counts["confusion"].round().astype(np.int64)
        guesses, labels = (
            np.repeat(each, confusion[confusion > 0]).astype(str).tolist() for each in confusion.nonzero()
        )
        return load_metric("accuracy")(guesses, labels) | load_metric("f1_macro")(guesses, labels)

    def input_schema(self) -> Schema:
        return tuple(replace(column, required=True) for column in self.schema if column.name in self._texts)

    def prompt(self, text: str, place: str) -> Record:
        if len(self._texts) == 1:
            return super().prompt(text, place)
        if "\t" not in text:
            raise UserError(f"{place}: this model labels pairs of texts. Put a tab between the two, or use --input.")
        return Record(dict(zip(self._texts, text.split("\t", 1), strict=True)), place)

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[str]:
        whole = self._encode_texts(inputs)
        texts = list(map(predictor.cut, whole, self._kept([each.lengths for each in whole])))
        guesses = predictor.guess(self._batch(texts, np.zeros(len(inputs), np.int64)))
        return [self.config.id2label[guess] for guess in guesses]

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
        """How much of each text fits. Of a pair the longer is cut first, as tokenizers do."""
        room = self.data.max_length - self._frame.size
        if len(lengths) == 1:
            return [np.minimum(lengths[0], room)]
        first, second = lengths
        first = np.minimum(first, np.maximum(room - second, room // 2 + room % 2 * (first > second)))
        return [first, np.minimum(second, room - first)]

    def _batch(self, texts: list[Ragged], labels: Ints) -> Batch:
        tokens = self._frame.around(*texts)
        typed = len(texts) == 2 and "token_type_ids" in self.tokenizer.model_input_names
        return Batch(
            tokens, tokens.starts, labels, token_types=self._frame.token_types(*texts).values if typed else None
        )

    @property
    def _texts(self) -> list[str]:
        return ["text", "text_pair"] if getattr(self.config, "takes_text_pairs", False) else ["text"]

    @cached_property
    def _frame(self) -> Frame:
        return self.encoder.frame(len(self._texts))

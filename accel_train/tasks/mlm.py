"""Defines the task of masked language modelling, and its options."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from accel_train.config.settings import TaskOptions
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus
from accel_train.data.examples import Blocks
from accel_train.data.hashing import Bits, Ints, below, hashed
from accel_train.data.ragged import Ragged
from accel_train.data.records import BadRecord, Record
from accel_train.data.tokens.cache import TokenCache
from accel_train.errors import UserError
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS
from accel_train.tasks.base import TEXT, Task

if TYPE_CHECKING:
    from accel_train.generation.predictor import Predictor

MASK = "[MASK]"
"""In a prompt it stands for the mask token of any tokenizer."""


class MaskingOptions(TaskOptions):
    """Holds the options of `task.name=mlm`."""

    mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15
    """Masks this share of each block's ordinary tokens, and at least one."""
    whole_word: bool = False
    """Masks whole words instead of single tokens."""
    isolate_documents: bool = False
    """Keeps attention and positions within each document of a block."""


@TASKS.register("mlm")
class MaskedLanguageModelling(Task[MaskingOptions, Blocks]):
    """Trains an encoder to fill in masked tokens, as BERT is pretrained."""

    Options = MaskingOptions
    kind = ModelKind.MASKED
    schema = (TEXT,)
    sample = "prose.txt"

    def customise(self, corpus: Corpus | None) -> None:
        for role in ("cls", "sep", "mask"):
            self.token_id(role)

    def markers(self) -> list[int]:
        return [*self._ends, self.token_id("mask")]

    def encoding_options(self) -> bool:
        return self.options.whole_word

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        separator = [self.token_id("sep")]
        if not self.options.whole_word:
            return {"text": Ragged.joined(self.encoder.column(records, "text", markers=self._ends), separator)}
        if given := next((record for record in records if isinstance(record.values["text"], list)), None):
            raise UserError(f"{given.place}: ids do not say where words begin. Add task.whole_word=false.")
        ids, word_starts = self.encoder.words(records, "text", self._ends)
        return {"text": Ragged.joined(ids, separator), "word_starts": Ragged.joined(word_starts, [1])}

    def examples(self, cache: TokenCache) -> Blocks:
        self.require_length("max_length", 3)
        size = self.data.max_length - 2
        return Blocks(cache, size, stride=size, framing=lambda _: 2, unused_tail=1)  # the frame ends the last document

    def collate(self, examples: Blocks, indices: Ints, key: int) -> Batch:
        tokens = self._framed(examples.rows(indices))
        word = tokens.column
        if self.options.whole_word:
            word = Ragged.joined([1], examples.rows(indices, "word_starts"), [1]).running_total()
        block = hashed(key, indices)[tokens.row]
        rows = np.flatnonzero(self._chosen(tokens, hashed(block, word)))

        ids, draw = tokens.values.copy(), hashed(block[rows], tokens.column[rows], 1)
        tenth, ordinary = below(draw, 10), self._ordinary_ids
        random = ordinary[below(hashed(draw), len(ordinary))]
        ids[rows] = np.select([tenth < 8, tenth == 8], [self.token_id("mask"), random], ids[rows])

        masked = tokens.like(ids)
        if self.options.isolate_documents:
            starts = Ragged.joined([0], examples.document_starts(indices), [0])
            masked = masked.split_at((starts.values == 1) & (tokens.column > 1))  # [CLS] stays with the first
        return Batch(masked, rows, tokens.values[rows])

    def question(self, record: Record) -> tuple[Record, str]:
        return self.question_with_gap(record, MASK)

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[str]:
        """Returns each input with its masks filled."""
        marks = re.compile(f"{re.escape(MASK)}|{re.escape(self.tokenizer.mask_token)}")
        pieces = [marks.split(self.encoder.text(record.values["text"])) for record in inputs]
        rows = [self._prompt(each, record, predictor.longest) for each, record in zip(pieces, inputs, strict=True)]
        tokens = self._framed(Ragged.of(rows))
        masks = np.flatnonzero(tokens.values == self.token_id("mask"))
        guesses = iter(predictor.guess(Batch(tokens, masks, np.zeros_like(masks))))
        words = (self.tokenizer.decode([guess]).strip().removeprefix("##") for guess in guesses)
        return [first + "".join(next(words) + piece for piece in rest) for first, *rest in pieces]

    def _prompt(self, pieces: list[str], record: Record, longest: int | None) -> list[int]:
        if len(pieces) == 1:
            raise BadRecord("there is nothing to fill", f"Put {MASK} where a word is missing", record.place)
        ids = [token for piece in pieces for token in (*self.encoder.ids(piece.rstrip(" ")), self.token_id("mask"))]
        ids = self.encoder.unframed(ids[:-1], self._ends)
        if longest and len(ids) + 2 > longest:
            raise BadRecord(f"{len(ids) + 2} tokens are more than the model's {longest}", "Shorten it", record.place)
        return ids

    def _framed(self, blocks: Ragged) -> Ragged:
        return Ragged.joined([self.token_id("cls")], blocks, [self.token_id("sep")])

    def _chosen(self, tokens: Ragged, tickets: Bits) -> NDArray[np.bool_]:
        """Picks the ordinary tokens with the lowest tickets in each block. The tokens of a word share one ticket."""
        ordinary = self._is_ordinary[tokens.values]
        ticket = np.where(ordinary, tickets, np.iinfo(np.uint64).max)
        wanted = np.maximum(1, np.rint(self.options.mask_probability * tokens.count(ordinary))).astype(np.int64)
        last = tokens.like(ticket).smallest(wanted)
        # A word that straddles the count goes to whichever side is nearer.
        without, with_it = tokens.count(ticket < last), tokens.count(ticket <= last)
        keep_last = (without == 0) | (with_it - wanted <= wanted - without)
        return ordinary & np.where(keep_last[tokens.row], ticket <= last, ticket < last)

    @cached_property
    def _ends(self) -> list[int]:
        return [self.token_id("cls"), self.token_id("sep")]

    @cached_property
    def _is_ordinary(self) -> NDArray[np.bool_]:
        return ~np.isin(np.arange(self.encoder.vocab_size), self.encoder.special_ids)

    @cached_property
    def _ordinary_ids(self) -> Ints:
        return np.flatnonzero(self._is_ordinary)

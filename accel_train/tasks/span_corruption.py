"""Defines the task of span corruption, and its options."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import cached_property
from itertools import count, takewhile
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from accel_train.config.settings import Settings, TaskOptions
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus
from accel_train.data.examples import Blocks
from accel_train.data.hashing import Bits, Ints, hashed
from accel_train.data.ragged import Ragged, ragged_arange
from accel_train.data.records import BadRecord, Record
from accel_train.data.tokens.cache import TokenCache
from accel_train.errors import UserError
from accel_train.generation.prompt import Prompt
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS
from accel_train.tasks.base import TEXT, Task

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from accel_train.generation.predictor import Predictor

_SENTINELS_TO_ADD = 100
_GAP = re.compile(r"\[MASK\]|<extra_id_\d+>")


class CorruptionOptions(TaskOptions):
    """Holds the options of `task.name=span_corruption`."""

    noise_density: Annotated[float, Field(gt=0, lt=1)] = 0.15
    """Takes out this share of the tokens."""
    mean_span_length: Annotated[float, Field(ge=1)] = 3.0
    """Sets the mean length of the spans that are taken out."""


@TASKS.register("span_corruption")
class SpanCorruption(Task[CorruptionOptions, Blocks]):
    """Pretrains as T5 does: sentinels replace spans of the text, and the decoder writes the spans back."""

    Options = CorruptionOptions
    kind = ModelKind.SEQ2SEQ
    schema = (TEXT,)
    sample = "prose.txt"

    def __init__(self, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        super().__init__(settings, tokenizer, config)
        self._settings = settings

    def customise(self, corpus: Corpus | None) -> None:
        self.token_id("eos")
        if not self._find_sentinels():
            self.tokenizer.add_tokens([f"<extra_id_{each}>" for each in range(_SENTINELS_TO_ADD)], special_tokens=True)

    def markers(self) -> list[int]:
        """Returns the end token, and only the sentinels that some stage's blocks reach."""
        stages = map(self._settings.in_stage, self._settings.active_stages.values())
        spans = max(type(self)(stage, self.tokenizer, self.config)._block()[1] for stage in stages)
        return [*self._sentinels[:spans].tolist(), self.token_id("eos")]

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        return {"text": Ragged.joined(self.encoder.column(records, "text", markers=self._ends), [self.token_id("eos")])}

    def examples(self, cache: TokenCache) -> Blocks:
        size, spans = self._block()
        if spans > len(self._sentinels):
            raise UserError(
                f"data.max_length={self.data.max_length} makes {spans} spans, and the tokenizer has "
                f"{len(self._sentinels)} sentinels. Lower it, or raise task.mean_span_length."
            )
        return Blocks(
            cache, size, stride=size, framing=lambda tokens: 2 * self._shape(tokens)[1] + 2, shortest=2, unused_tail=1
        )

    def collate(self, examples: Blocks, indices: Ints, key: int) -> Batch:
        tokens = examples.rows(indices)
        noise, spans = self._shape(tokens.lengths)
        kept_parts = _random_parts(tokens.lengths - noise, spans, hashed(key, indices, 0))
        noise_parts = _random_parts(noise, spans, hashed(key, indices, 1))
        is_noise = np.repeat(np.tile([False, True], spans.sum()), np.stack([kept_parts, noise_parts], 1).ravel())

        # A row for each span, then regrouped into a row for each example.
        sentinels = Ragged(self._sentinels[ragged_arange(spans)], np.ones_like(kept_parts))
        source = Ragged.joined(Ragged(tokens.values[~is_noise], kept_parts), sentinels).values
        target = Ragged.joined(sentinels, Ragged(tokens.values[is_noise], noise_parts)).values
        return Batch.of_pairs(
            Ragged.joined(Ragged(source, tokens.lengths - noise + spans), [self.token_id("eos")]),
            Ragged.joined(Ragged(target, noise + spans), [self.token_id("eos")]),
            self.config.decoder_start_token_id,
        )

    def question(self, record: Record) -> tuple[Record, str]:
        return self.question_with_gap(record, "<extra_id_0>")

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[str]:
        """Returns each input with its gaps filled."""
        pieces = [_GAP.split(self.encoder.text(record.values["text"])) for record in inputs]
        prompts = [self._prompt(each, record) for each, record in zip(pieces, inputs, strict=True)]
        outputs = predictor.generate(prompts, [self.token_id("eos")], [])
        return [self._filled(each, ids) for each, ids in zip(pieces, outputs, strict=True)]

    def _prompt(self, pieces: list[str], record: Record) -> Prompt:
        if not 1 <= len(pieces) - 1 <= len(self._sentinels):
            remedy = f"Put <extra_id_0> or [MASK] in 1 to {len(self._sentinels)} places"
            raise BadRecord(f"the text has {len(pieces) - 1} gaps", remedy, record.place)
        ends = [*self._sentinels[: len(pieces) - 1].tolist(), self.token_id("eos")]
        ids = [
            token for piece, end in zip(pieces, ends, strict=True) for token in (*self.encoder.ids(piece.strip()), end)
        ]
        return Prompt([*self.encoder.unframed(ids, self._ends), self.token_id("eos")])

    def _filled(self, pieces: list[str], output: list[int]) -> str:
        sentinels = self._sentinels.tolist()

        def span(sentinel: int) -> str:
            after = output[output.index(sentinel) + 1 :] if sentinel in output else []
            return self.encoder.text(list(takewhile(lambda token: token not in sentinels, after))).strip()

        return pieces[0] + "".join(
            span(sentinel) + piece for sentinel, piece in zip(sentinels, pieces[1:], strict=False)
        )

    def _block(self) -> tuple[int, int]:
        """Returns the most tokens that fit `data.max_length` once they are corrupted, and their number of spans."""
        self.require_length("max_length", 3)
        sizes = np.arange(2, int(self.data.max_length / (1 - self.options.noise_density)) + 2)
        noise, spans = self._shape(sizes)
        best = np.flatnonzero(sizes - noise + spans + 1 <= self.data.max_length)[-1]
        return int(sizes[best]), int(spans[best])

    def _shape(self, tokens: Ints) -> tuple[Ints, Ints]:
        """Returns how many of this many tokens are noise, and in how many spans."""
        noise = np.clip(np.rint(tokens * self.options.noise_density), 1, tokens - 1).astype(np.int64)
        spans = np.clip(np.rint(noise / self.options.mean_span_length), 1, tokens - noise).astype(np.int64)
        return noise, spans

    @cached_property
    def _ends(self) -> set[int]:
        return {self.token_id("eos"), *self.encoder.frame().markers}

    @cached_property
    def _sentinels(self) -> Ints:
        return np.array(self._find_sentinels())

    def _find_sentinels(self) -> list[int]:
        vocabulary = self.tokenizer.get_vocab()
        names = (f"<extra_id_{each}>" for each in count())
        ids = (vocabulary.get(f"▁{name}", vocabulary.get(name)) for name in names)  # mT5's, or T5's
        return list(takewhile(lambda token: token is not None, ids))


def _random_parts(totals: Ints, parts: Ints, keys: Bits) -> Ints:
    """Splits each total into its number of non-empty parts, every split as likely as any other."""
    items = Ragged(ragged_arange(totals), totals)
    tickets = items.like(np.where(items.column == 0, 0, hashed(keys[items.row], items.column)))
    return items.split_at(tickets.values <= tickets.smallest(parts)).lengths

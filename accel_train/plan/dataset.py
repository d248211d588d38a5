"""A data set is a split's records, tokenised and ready to be collated."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from accel_train.config.settings import Settings
from accel_train.data.batch import Batch, concatenate
from accel_train.data.corpus import Corpus, Split
from accel_train.data.examples import Examples, KeptIndices
from accel_train.data.hashing import Ints, key_of, sample
from accel_train.data.mixture import ConcatExamples
from accel_train.data.reading.sources import short_names
from accel_train.data.sampler import MicroBatchLimit, deal, split_step
from accel_train.data.tokens import cache
from accel_train.data.tokens.preparing import Preparation
from accel_train.errors import UserError
from accel_train.models.spec import ModelSpec
from accel_train.plan.model import build_task
from accel_train.plan.tokens import encoding_of, token_file_cache
from accel_train.tasks.base import REFERENCE, Task

SKIPPED_ALL = "See why the records are skipped with data.on_bad_record=stop"


class Part(NamedTuple):
    """A part is one of a split's sources or, with no `source`, all of them as one."""

    source: int | None
    name: str
    cache: cache.TokenCache
    examples: Examples
    reference: NDArray[np.float32] | None = None
    """It holds the task's `reference_values` for each example, once they are known."""


@dataclass(frozen=True)
class Dataset:
    """This is one split as one stage's task sees it. The task sees one part at a time."""

    split: Split
    task: Task
    parts: tuple[Part, ...]

    @cached_property
    def examples(self) -> Examples:
        return ConcatExamples([part.examples for part in self.parts]) if len(self.parts) > 1 else self.parts[0].examples

    @property
    def cache(self) -> cache.TokenCache:
        """Only a data set with one part has one cache."""
        [part] = self.parts
        return part.cache

    @property
    def skipped(self) -> int:
        """This many records could be read, and the task found them bad."""
        return sum(len(part.cache.skipped) for part in self.parts)

    def apart(self) -> list[Self]:
        """Returns a data set for each part."""
        return [replace(self, parts=(part,)) for part in self.parts]

    def collate(self, indices: Ints, key: int) -> Batch:
        if not isinstance(self.examples, ConcatExamples):
            return self._collate(self.parts[0], indices, key)
        return concatenate(
            [
                self._collate(self.parts[source], own, key_of(key, source, number))
                for source, number, _, own in self.examples.groups(indices)
            ]
        )

    def longest(self) -> tuple[int, int]:
        """Returns the index and the length of the longest example in a large sample."""
        indices = sample(len(self.examples), 100_000, 0)
        lengths = self.examples.lengths(indices)
        return int(indices[lengths.argmax()]), int(lengths.max())

    def lengths_are_exact(self) -> bool:
        """Tells whether a sample of each part's examples, with extremes among them, has the tokens that they claim."""
        for examples in (part.examples for part in self.parts):
            many = sample(len(examples), 10_000, 0)
            by_length = many[examples.lengths(many).argsort()]
            indices = np.unique([*by_length[:: 1 + len(many) // 100], by_length[-1], len(examples) - 1])
            if self.task.collate(examples, indices, 0).token_count != examples.lengths(indices).sum():
                return False
        return True

    def micro_batches(
        self, indices: Ints, key: int, limit: MicroBatchLimit, rank: int, ranks: int
    ) -> Iterator[tuple[Batch, int]]:
        """Yields one rank's part of a step, each batch with its number of examples. That is 0 for a filler."""
        lengths = self.examples.lengths(indices)
        for places in split_step(lengths, ranks, limit)[rank]:
            yield self.collate(indices[places if len(places) else [lengths.argmin()]], key), len(places)

    def prefetch(self, indices: Ints, rank: int = 0, ranks: int = 1) -> None:
        """Asks the kernel for the pages of one rank's part of a step, since the cache may be on a network disk."""
        if ranks > 1:
            places, ends = deal(self.examples.lengths(indices), ranks)
            indices = indices[places[ends[rank - 1] if rank else 0 : ends[rank]]]
        if isinstance(self.examples, ConcatExamples):
            wanted = [(self.parts[source].examples, own) for source, _, _, own in self.examples.groups(indices)]
        else:
            wanted = [(self.examples, indices)]
        for examples, own in wanted:
            if prefetch := getattr(examples, "prefetch", None):  # a plugin's own examples need not have it
                prefetch(own)

    def _collate(self, part: Part, indices: Ints, key: int) -> Batch:
        batch = self.task.collate(part.examples, indices, key)
        if part.reference is None:
            return batch
        return replace(batch, extras={**batch.extras, REFERENCE: part.reference[indices]})


def build_dataset(
    spec: ModelSpec, settings: Settings, corpus: Corpus, split: Split, *, mixed: bool = False
) -> Dataset | None:
    """Tokenises the split unless it is cached. Returns None if it has no records.

    Sources that are scored are kept apart, as are training sources that are `mixed`.
    """
    entries = corpus.names(split)
    if not entries or (corpus.is_held_out(split) and not corpus.count(split)):
        return None
    if split == "test" and settings.data.on_too_long == "skip":  # a test set is scored whole
        settings = settings.replacing(data={"on_too_long": "truncate"})
    task = build_task(spec, settings, scoring=split != "train")
    apart = len(entries) > 1 and (mixed or split != "train")
    names: dict[int | None, str] = dict(enumerate(short_names(entries))) if apart else {None: split}
    preparation = Preparation(corpus, split, encoding_of(task, settings, split))
    caches = {source: token_file_cache(task, corpus, split, source) or preparation.tokens(source) for source in names}
    if not corpus.count(split):  # only now, or counting would have been a pass of its own
        return None
    parts = [_part(task, corpus, split, each, names[each], caches[each]) for each in names if corpus.count(split, each)]
    dataset = Dataset(split, task, tuple(parts))
    if not len(dataset.examples):
        remedy = SKIPPED_ALL if dataset.skipped else "Give it more text"
        if dataset.examples.overflows:
            remedy = "Raise data.max_length and data.max_target_length"
        raise UserError(f"The {corpus.count(split):,} {split} records make no example. {remedy}.")
    return dataset


def _part(task: Task, corpus: Corpus, split: Split, source: int | None, name: str, tokens: cache.TokenCache) -> Part:
    if not tokens.columns:
        raise UserError(f"The {len(tokens.skipped):,} {name} records make no example. {SKIPPED_ALL}.")
    examples = task.examples(tokens)
    if examples.overflows and task.data.on_too_long == "stop":
        overflow = min(examples.overflows, key=lambda each: each.first)
        [number] = KeptIndices(corpus.count(split, source), tokens.skipped)[np.array([overflow.first])]
        record = next(islice(corpus.records(split, source), number, None))
        raise UserError(
            f"{record.place}: this record is longer than {overflow.setting}={overflow.limit} tokens, as are "
            f"{overflow.records - 1:,} more. Raise that, or set data.on_too_long to truncate or skip."
        )
    return Part(source, name, tokens, examples)

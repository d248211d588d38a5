"""Makes training examples of cached records: blocks of their stream, one example a record, or several."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged, span_indices
from accel_train.data.tokens.cache import PARTS, TokenCache, TokenColumn

_RECORDS_AT_ONCE = 1 << 20


class Overflow(NamedTuple):
    """An overflow describes the records that are longer than one setting allows."""

    setting: str
    limit: int
    records: int
    first: int
    """This is the index of the first such record."""
    fits_most: int
    """This is the length that 99% of the records fit."""


class Examples(Protocol):
    """A task's examples have to tell their number and their lengths, so that steps can be planned."""

    @property
    def overflows(self) -> list[Overflow]: ...

    def __len__(self) -> int: ...

    def lengths(self, indices: Ints) -> Ints:
        """Returns the number of tokens in each of these examples, its source and its target together."""


@dataclass(frozen=True)
class Blocks:
    """Packs all records into one stream, and cuts it into blocks. The last block may be short."""

    cache: TokenCache
    """The stream is the column "text" of this `TokenCache`."""
    size: int
    """A block has this many tokens."""
    stride: int
    """A block starts every this many tokens."""
    framing: Callable[[Ints], Ints | int] = lambda _: 0
    """This function returns how many tokens the task adds to blocks of the given sizes."""
    shortest: int = 1
    """A last block with fewer tokens than this is dropped."""
    unused_tail: int = 0
    """The task has no use for this many tokens at the end of the stream."""

    @property
    def overflows(self) -> list[Overflow]:
        return []

    @property
    def text(self) -> TokenColumn:
        return self.cache["text"]

    def __len__(self) -> int:
        count = 1 + max(0, -((self.size - self._end) // self.stride))
        return count - (self._end - (count - 1) * self.stride < self.shortest)

    def lengths(self, indices: Ints) -> Ints:
        """Returns the number of tokens in each of these examples."""
        return self._sizes(indices) + self.framing(self._sizes(indices))

    def rows(self, indices: Ints, column: str = "text") -> Ragged:
        """Returns these blocks as a `Ragged`."""
        return self.cache[column].cut(indices * self.stride, self._sizes(indices))

    def prefetch(self, indices: Ints) -> None:
        for column in self.cache.columns.values():
            column.stream.prefetch(indices * self.stride, self._sizes(indices))

    def document_starts(self, indices: Ints) -> Ragged:
        """Returns a `Ragged` that says, for each token of these blocks, whether a record begins with it."""
        return Ragged(self.text.row_starts(indices * self.stride, self._sizes(indices)), self._sizes(indices))

    def _sizes(self, indices: Ints) -> Ints:
        return np.minimum(self.size, self._end - indices * self.stride)

    @property
    def _end(self) -> int:
        return len(self.text.stream) - self.unused_tail


class LengthLimit(NamedTuple):
    """These columns together may hold `limit` tokens, of which the task adds `framing`."""

    columns: tuple[str, ...]
    setting: str
    limit: int
    framing: int


class KeptIndices:
    """Maps an example's index to its record's when some records are skipped. It takes memory only for those."""

    def __init__(self, total: int, skipped: Ints) -> None:
        self._count, self._kept_before = total - len(skipped), skipped - np.arange(len(skipped))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, indices: Ints) -> Ints:
        return indices + np.searchsorted(self._kept_before, indices, side="right")

    def find(self, record: int) -> Ints:
        """Returns the index of a record's example, or none if the record is skipped."""
        skipped = self._kept_before + np.arange(len(self._kept_before))
        return np.empty(0, np.int64) if record in skipped else np.array([record - np.searchsorted(skipped, record)])


class WholeRecords:
    """Makes one example of each record. `Task.whole_records` builds one."""

    def __init__(self, cache: TokenCache, sides: Mapping[str, LengthLimit], *, skip: bool, joining: int = 0) -> None:
        """`joining` tokens stand between the sides, and count towards neither limit."""
        self.cache = cache
        """This is the `TokenCache`, which also has the columns that belong to no side."""
        self._sides, self._joining = sides, joining
        self._total = len(self._each_record())
        self.overflows = [overflow for side in sides.values() if (overflow := self._overflow(side))]
        skipped = [np.empty(0, np.int64)]
        for records in self._every() if skip and self.overflows else []:
            over = [self._longest(side, records) > side.limit for side in sides.values()]
            skipped.append(records[np.any(over, axis=0)])
        self.records = self._kept(np.concatenate(skipped))
        """`records[indices]` gives the examples' rows in the cache, which differ where records are skipped."""

    def __len__(self) -> int:
        return len(self.records)

    def lengths(self, indices: Ints) -> Ints:
        """Returns the number of tokens in each of these examples."""
        records = self.records[indices]
        sides = [np.minimum(self._uncut(side, records), side.limit) for side in self._sides.values()]
        return np.sum(sides, axis=0) + self._joining

    def rows(self, indices: Ints, name: str) -> Ragged:
        """Returns the side `name` of these examples as a `Ragged`, cut to leave room for its special tokens."""
        side = self._sides[name]
        return self.cache[side.columns[0]].rows(self.records[indices], side.limit - side.framing)

    def prefetch(self, indices: Ints) -> None:
        records, longest = self.records[indices], max(side.limit for side in self._sides.values())
        for column in self.cache.columns.values():
            column.prefetch_rows(records, longest)

    def _overflow(self, side: LengthLimit) -> Overflow | None:
        tally, first = Counter[int](), None
        for records in self._every():
            lengths = self._longest(side, records)
            if first is None and (over := lengths > side.limit).any():
                first = int(records[over.argmax()])
            distinct, counts = np.unique(lengths, return_counts=True)
            tally.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
        if first is None:
            return None
        distinct, counts = np.array(sorted(tally.items())).T
        fits_most = distinct[np.searchsorted(counts.cumsum(), math.ceil(0.99 * (self._total - 1)), side="right")]
        return Overflow(side.setting, side.limit, int(counts[distinct > side.limit].sum()), first, int(fits_most))

    def _every(self) -> Iterator[Ints]:
        for start in range(0, self._total, _RECORDS_AT_ONCE):
            yield np.arange(start, min(start + _RECORDS_AT_ONCE, self._total))

    def _uncut(self, side: LengthLimit, records: Ints) -> Ints:
        return np.sum([self.cache[name].lengths(records) for name in side.columns], axis=0) + side.framing

    def _each_record(self) -> TokenColumn:
        """Returns a column that has a row for each record."""
        return next(iter(self.cache.columns.values()))

    def _longest(self, side: LengthLimit, records: Ints) -> Ints:
        """Returns the length of the longest example of each of these consecutive records."""
        return self._uncut(side, records)

    def _kept(self, skipped: Ints) -> KeptIndices:
        return KeptIndices(self._total, skipped)


class SplitRecords(WholeRecords):
    """Makes one example or more of each record. A record overflows, and is skipped whole, if any example does.

    The column `PARTS` has a row for each record, with a value for each of its examples. The others have a row for each
    example, and `records` gives the numbers of those rows.
    """

    PARTS = PARTS

    def prefetch(self, indices: Ints) -> None:
        self._prefetch_rows(self.records[indices])

    def _prefetch_rows(self, rows: Ints) -> None:
        longest = max(side.limit for side in self._sides.values())
        for name in self.cache.columns.keys() - {self.PARTS}:
            self.cache[name].prefetch_rows(rows, longest)

    def _each_record(self) -> TokenColumn:
        return self.cache[self.PARTS]

    def _longest(self, side: LengthLimit, records: Ints) -> Ints:
        firsts = self._each_record().offsets[records[0] : records[-1] + 2]
        return np.maximum.reduceat(self._uncut(side, np.arange(firsts[0], firsts[-1])), firsts[:-1] - firsts[0])

    def _kept(self, skipped: Ints) -> KeptIndices:
        parts = self._each_record()
        return KeptIndices(int(parts.offsets[-1]), span_indices(parts.offsets[skipped], parts.lengths(skipped)))


class GroupedRecords(SplitRecords):
    """Makes one example of each record, with a sequence for each of its `PARTS`, as a pair of answers has."""

    def sequences(self, indices: Ints) -> Ragged:
        """Returns the numbers of each example's rows."""
        parts, records = self._each_record(), self.records[indices]
        return Ragged(span_indices(parts.offsets[records], counts := parts.lengths(records)), counts)

    def lengths(self, indices: Ints) -> Ints:
        [side], rows = self._sides.values(), self.sequences(indices)
        return np.add.reduceat(np.minimum(self._uncut(side, rows.values), side.limit), rows.starts)

    def prefetch(self, indices: Ints) -> None:
        self._prefetch_rows(self.sequences(indices).values)

    def _kept(self, skipped: Ints) -> KeptIndices:
        return KeptIndices(self._total, skipped)

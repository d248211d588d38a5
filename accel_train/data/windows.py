"""Cuts long texts into windows that overlap, so that each token is labelled once, with text on both its sides."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from accel_train.data.examples import Overflow
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged, ragged_arange
from accel_train.data.tokens.cache import TokenCache

_MARGIN = 8
"""At each end, one in so many of a window's tokens is only read, and is labelled in the neighbouring window."""


class Windows(NamedTuple):
    """Describes some windows of at most `room` tokens, each by its text and its number within that."""

    texts: Ints
    text_lengths: Ints
    numbers: Ints
    room: int

    @classmethod
    def over(cls, lengths: Ints, room: int) -> Self:
        """Returns all the windows of texts with these lengths."""
        counts = _counts(lengths, room)
        return cls(np.arange(len(lengths)).repeat(counts), lengths.repeat(counts), ragged_arange(counts), room)

    def part(self, which: slice) -> Self:
        return type(self)(self.texts[which], self.text_lengths[which], self.numbers[which], self.room)

    @property
    def starts(self) -> Ints:
        return self.numbers * _stride(self.room)

    @property
    def lengths(self) -> Ints:
        return np.minimum(self.room, self.text_lengths - self.starts)

    @property
    def is_labelled(self) -> NDArray[np.bool_]:
        """It has a flag for each token of each window."""
        margin, lengths, places = self.room // _MARGIN, self.lengths, ragged_arange(self.lengths)
        first = np.where(self.numbers > 0, margin, 0)
        end = np.where(self.starts + lengths < self.text_lengths, lengths - margin, lengths)
        return (first.repeat(lengths) <= places) & (places < end.repeat(lengths))


class WindowedRecords:
    """Makes an example of each window of each record, in a cache whose columns all have a value for each token."""

    def __init__(self, cache: TokenCache, size: int, framing: int) -> None:
        """An example has at most `size` tokens, of which `framing` are special."""
        self.cache, self._framing, self._room = cache, framing, size - framing
        self.overflows: list[Overflow] = []
        self._column = next(iter(cache.columns.values()))
        self._firsts = np.concatenate([[0], _counts(np.diff(self._column.offsets), self._room).cumsum()])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def lengths(self, indices: Ints) -> Ints:
        return self.windows(indices).lengths + self._framing

    def windows(self, indices: Ints) -> Windows:
        records = np.searchsorted(self._firsts, indices, side="right") - 1
        return Windows(records, self._column.lengths(records), indices - self._firsts[records], self._room)

    def rows(self, windows: Windows, name: str) -> Ragged:
        return self.cache[name].cut(self._column.offsets[windows.texts] + windows.starts, windows.lengths)


def _stride(room: int) -> int:
    return room - 2 * (room // _MARGIN)


def _counts(lengths: Ints, room: int) -> Ints:
    return 1 - np.minimum(0, room - lengths) // _stride(room)

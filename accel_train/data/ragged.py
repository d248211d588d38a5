"""Holds rows of unequal length end to end, and handles them with array operations."""

from array import array
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from accel_train.data.hashing import Ints
from accel_train.errors import UserError


def ragged_arange(lengths: Ints) -> Ints:
    """Counts 0, 1, 2, … up to each length in turn."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def span_indices(starts: Ints, lengths: Ints) -> Ints:
    """Returns the indices of `[start, start + length)` for each pair, end to end."""
    return np.repeat(starts, lengths) + ragged_arange(lengths)


def fits_dtype(dtype: DTypeLike, values: NDArray[Any]) -> bool:
    """Tells whether that type holds every one of the values exactly."""
    if values.dtype == dtype or not len(values):
        return True
    if np.dtype(dtype).kind == "f":
        return values.dtype.kind == "f" or max(-int(values.min()), int(values.max())) <= 2**53
    limits = np.iinfo(np.dtype(dtype).name)
    within = limits.min <= values.min().item() and values.max().item() <= limits.max
    return within and (values.dtype.kind != "f" or bool((values == np.trunc(values)).all()))


def _end_to_end(rows: Sequence[Sequence[float]]) -> NDArray[Any]:
    """Concatenates the rows as int64 or, if there is a fraction, as float64."""
    given: list[Any] = list(chain.from_iterable(rows))
    with suppress(TypeError, OverflowError):  # which `array` raises where NumPy would round
        return np.frombuffer(array("q", given), np.int64)
    if large := [value for value in given if isinstance(value, Integral) and abs(int(value)) > 2**53]:
        raise UserError(f"Ragged cannot hold {large[0]} exactly in a column of int64 or of float64. Scale it down.")
    values = np.array(given, np.float64)
    return values.astype(np.int64) if fits_dtype(np.int64, values) else values


@dataclass(frozen=True)
class Ragged:
    """A ragged array holds rows of unequal length as one flat array and the rows' lengths."""

    values: NDArray[Any]  # [sum(lengths)]
    """This NumPy array has all the rows' values, end to end."""
    lengths: Ints  # [rows]
    """This NumPy array has each row's length."""

    @classmethod
    def of(cls, rows: Sequence[Sequence[float]]) -> Self:
        """Makes a `Ragged` from a list of lists. It holds int64, or float64 if any value has a fraction."""
        return cls(_end_to_end(rows), np.fromiter(map(len, rows), np.int64, len(rows)))

    @classmethod
    def repeated(cls, row: Sequence[float], count: int) -> Self:
        """Makes a `Ragged` with `count` copies of one row."""
        return cls(np.tile(_end_to_end([row]), count), np.full(count, len(row)))

    @classmethod
    def joined(cls, *parts: "Ragged | Sequence[float]") -> Self:
        """Puts the parts side by side, row for row. A plain list is repeated in every row."""
        count = next(len(part.lengths) for part in parts if isinstance(part, Ragged))
        columns = [part if isinstance(part, Ragged) else cls.repeated(part, count) for part in parts]
        lengths = np.sum([column.lengths for column in columns], axis=0)
        dtype = np.int64 if all(fits_dtype(np.int64, column.values) for column in columns) else np.float64
        if not all(fits_dtype(dtype, column.values) for column in columns):
            raise UserError("Ragged cannot hold these parts exactly in one column. Give each a column of its own.")
        if count == 1:  # it may be huge, and indices would take three times its memory
            return cls(np.concatenate([column.values for column in columns], dtype=dtype, casting="unsafe"), lengths)
        values, starts = np.empty(lengths.sum(), dtype), np.cumsum(lengths) - lengths
        largest = max(range(len(columns)), key=lambda number: len(columns[number].values))
        is_left = np.ones(len(values), bool)  # the largest part fills what the others leave, which needs no indices
        for number, column in enumerate(columns):
            if number != largest:
                places = span_indices(starts, column.lengths)
                values[places], is_left[places] = column.values, False
            starts = starts + column.lengths
        values[is_left] = columns[largest].values
        return cls(values, lengths)

    @cached_property
    def starts(self) -> Ints:
        """Gives the index in `values` at which each row begins."""
        return np.cumsum(self.lengths) - self.lengths

    @cached_property
    def row(self) -> Ints:
        """Gives the row that each value is in."""
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def column(self) -> Ints:
        """Gives each value's place in its row."""
        return ragged_arange(self.lengths)

    def like(self, values: ArrayLike) -> "Ragged":
        """Returns the same rows with other values; a scalar fills them."""
        return Ragged(np.broadcast_to(values, self.values.shape).copy(), self.lengths)

    def with_rows(self, rows: Mapping[int, Sequence[int]]) -> "Ragged":
        """Returns a copy in which the rows with these numbers are replaced."""
        if not rows:
            return self
        parts, lengths, done = [], self.lengths.copy(), 0
        for number in sorted(rows):
            parts += [self.values[done : self.starts[number]], np.array(rows[number], self.values.dtype)]
            lengths[number], done = len(rows[number]), self.starts[number] + self.lengths[number]
        return Ragged(np.concatenate([*parts, self.values[done:]]), lengths)

    def count(self, flags: NDArray[np.bool_]) -> Ints:
        """Returns the number of true flags in each row, given a flag for each value."""
        return np.bincount(self.row[flags], minlength=len(self.lengths))

    def where(self, flags: NDArray[np.bool_]) -> "Ragged":
        """Returns the same rows with only the flagged values."""
        return Ragged(self.values[flags], self.count(flags))

    def split_at(self, flags: NDArray[np.bool_]) -> "Ragged":
        """Returns the same values, with a new row beginning at each flagged one."""
        return Ragged(self.values, np.diff(np.flatnonzero(flags | (self.column == 0)), append=len(self.values)))

    def running_total(self) -> Ints:
        """Returns the cumulative sum within each row."""
        totals = np.cumsum(self.values)
        return totals - (totals - self.values)[self.starts[self.row]]

    def smallest(self, ranks: Ints) -> NDArray[Any]:
        """Returns, for each value, the one in its row that is the rank-th smallest, counting from 1."""
        ordered = np.sort(self.padded(np.iinfo(self.values.dtype).max))
        return ordered[np.arange(len(ranks)), ranks - 1][self.row]

    def padded(self, filler: int) -> NDArray[Any]:
        """Returns the rows as a table of shape [rows, longest]."""
        table = np.full((len(self.lengths), self.lengths.max()), filler, self.values.dtype)
        table[self.row, self.column] = self.values
        return table

    def tolist(self) -> list[list[int]]:
        """Returns the rows as a list of lists."""
        return [row.tolist() for row in np.split(self.values, np.cumsum(self.lengths))[:-1]]

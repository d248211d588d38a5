"""Mixes several sources into one set of examples, drawn in given proportions."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, partial
from itertools import accumulate

import numpy as np

from accel_train.data.budget import TokenCounter
from accel_train.data.examples import Examples, Overflow
from accel_train.data.hashing import Ints, key_of, permute


class ConcatExamples:
    """Repeats the sources' examples end to end, so that an index says which example, and in which pass over it."""

    def __init__(self, sources: Sequence[Examples]) -> None:
        self._sources = sources
        self._starts = np.cumsum([0, *map(len, sources)])

    @property
    def overflows(self) -> list[Overflow]:
        return [overflow for source in self._sources for overflow in source.overflows]

    def __len__(self) -> int:
        return int(self._starts[-1])

    def lengths(self, indices: Ints) -> Ints:
        lengths = np.empty(len(indices), np.int64)
        for source, _, places, own in self.groups(indices):
            lengths[places] = self._sources[source].lengths(own)
        return lengths

    def groups(self, indices: Ints) -> Iterator[tuple[int, int, Ints, Ints]]:
        """Yields each source and pass among `indices`, with its places there and the source's own indices."""
        passes, within = np.divmod(indices, len(self))
        groups = passes * len(self._sources) + np.searchsorted(self._starts, within, side="right") - 1
        for group in np.unique(groups).tolist():
            (number, source), places = divmod(group, len(self._sources)), np.flatnonzero(groups == group)
            yield source, number, places, within[places] - self._starts[source]


@dataclass(frozen=True)
class Mixture:
    """Draws one stage's examples from a `ConcatExamples`. Each source runs through its own passes, at its own pace."""

    sizes: Sequence[int]
    weights: Sequence[Fraction]
    passes_before: Sequence[Fraction]

    @property
    def epoch(self) -> int:
        """An epoch has as many examples as the sources in use hold together."""
        return sum(size for size, weight in zip(self.sizes, self.weights, strict=True) if weight)

    def passes(self, drawn: int) -> list[Fraction]:
        """Returns the passes over each source, once the stage has drawn this many examples."""
        return list(map(Fraction, self._positions(drawn), self.sizes))

    def indices(self, start: int, end: int, seed: int, *, shuffle: bool) -> Ints:
        """Returns the stage's draws from `start` to `end`, with each source's spread evenly among the others."""
        indices, turns, total = [], [], sum(self.sizes)
        bounds = zip(accumulate(self.sizes), self.sizes, self._positions(start), self._positions(end), strict=True)
        for source, (source_end, size, first, last) in enumerate(bounds):
            passes, own = np.divmod(np.arange(first, last), size)
            for number in np.unique(passes).tolist() if shuffle else []:
                own[passes == number] = permute(own[passes == number], size, key_of(seed, source, number))
            indices.append(passes * total + source_end - size + own)
            turns.append((np.arange(len(own)) + 0.5) / max(1, len(own)))
        return np.concatenate(indices)[np.argsort(np.concatenate(turns), kind="stable")]

    def tokens(self, start: int, end: int, seed: int, counters: Sequence[TokenCounter], *, shuffle: bool) -> int:
        """Counts the tokens of the same draws, with a counter for each source."""
        bounds = enumerate(zip(counters, self._positions(start), self._positions(end), strict=True))
        return sum(
            counter.between(first, last, partial(key_of, seed, source) if shuffle else None)
            for source, (counter, first, last) in bounds
        )

    def _positions(self, drawn: int) -> list[int]:
        return [start + count for start, count in zip(self._starts, apportion(drawn, self.weights), strict=True)]

    @cached_property
    def _starts(self) -> list[int]:
        return [round(passes * size) for passes, size in zip(self.passes_before, self.sizes, strict=True)]


def apportion(count: int, weights: Sequence[Fraction]) -> list[int]:
    """Splits `count` into whole shares, which are exact where they can be.

    Halving keeps every share from ever falling as `count` grows, which largest remainders would not.
    """
    if len(weights) == 1 or not count:
        return [count] * len(weights)
    left, right = weights[: len(weights) // 2], weights[len(weights) // 2 :]
    share = int(count * sum(left, Fraction(0)) / sum(weights) + Fraction(1, 2))
    return apportion(share, left) + apportion(count - share, right)

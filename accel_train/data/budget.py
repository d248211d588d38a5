"""Counts the tokens in a stretch of a run without going through its steps, to find where a budget ends."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from accel_train.data.examples import Blocks, Examples
from accel_train.data.hashing import permute

_EXAMPLES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class TokenCounter:
    """Adds up one source's lengths. A whole pass has the same total in any order, so only parts of one are read."""

    examples: Examples

    def between(self, start: int, end: int, keys: Callable[[int], int] | None) -> int:
        """Counts from one place in the endless passes to another. `keys` gives each pass's, if they are shuffled."""
        size = len(self.examples)
        (first, start), (last, end) = divmod(start, size), divmod(end, size)
        first_key, last_key = (keys(first), keys(last)) if keys else (None, None)
        if first == last:
            return self._within(start, end, first_key)
        whole = (last - first - 1) * self._total if last > first + 1 else 0
        return self._within(start, size, first_key) + whole + self._within(0, end, last_key)

    @cached_property
    def _total(self) -> int:
        return self._within(0, len(self.examples), None)

    def _within(self, start: int, end: int, key: int | None) -> int:
        size = len(self.examples)
        if type(self.examples) is Blocks:  # all but the last have one length
            full, short = self.examples.lengths(np.array([0, size - 1])).tolist()
            place = size - 1 if key is None else permute(np.array([size - 1]), size, key, inverse=True).item()
            return (end - start) * full - (full - short) * (start <= place < end)
        chunks = (np.arange(at, min(at + _EXAMPLES_AT_ONCE, end)) for at in range(start, end, _EXAMPLES_AT_ONCE))
        return sum(
            int(self.examples.lengths(each if key is None else permute(each, size, key)).sum()) for each in chunks
        )


def steps_to_reach(budget: int, tokens_between: Callable[[int, int], int]) -> tuple[int, int]:
    """Returns the fewest steps that hold `budget` tokens, and how many they hold.

    Each stride aims a little short of the end, at the pace of the last, and is taken only if it does fall short.
    """
    steps, tokens, stride = 0, 0, 1
    while tokens < budget:
        more = tokens_between(steps, steps + stride)
        if stride == 1 or tokens + more < budget:
            steps, tokens = steps + stride, tokens + more
        stride = max(1, int(0.9 * stride * (budget - tokens) / (more or budget)))
    return steps, tokens

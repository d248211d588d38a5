"""Draws random numbers as a pure function of their coordinates, so that there is no state to save."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

Bits = NDArray[np.uint64]
Ints = NDArray[np.int64]

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FEISTEL_ROUNDS = 6


def hashed(*coordinates: ArrayLike) -> Bits:
    """Returns 64 random bits for each combination of non-negative integers; arrays broadcast."""
    state = np.zeros(1, np.uint64)
    for coordinate in coordinates:
        state = _scramble(state + (np.atleast_1d(coordinate).astype(np.uint64) + np.uint64(1)) * _GOLDEN)
    return state


def key_of(*coordinates: int) -> int:
    """Hashes the coordinates to one integer, for seeds and further hashing."""
    return int(hashed(*coordinates)[0] >> np.uint64(1))


def below(bits: Bits, limit: ArrayLike) -> Ints:
    """Turns random bits into integers that are spread evenly over `range(limit)`."""
    return (bits % np.asarray(limit).astype(np.uint64)).astype(np.int64)


def permute(indices: Ints, size: int, key: int, *, inverse: bool = False) -> Ints:
    """Applies a random permutation of `range(size)` to `indices`, with no table: a billion examples cost nothing.

    A Feistel network permutes the next power of four; results beyond `size` go through it again.
    """
    half = np.uint64(max(2, ((size - 1).bit_length() + 1) // 2))
    mask = (np.uint64(1) << half) - np.uint64(1)
    round_keys = hashed(key, np.arange(_FEISTEL_ROUNDS))
    result, pending = indices.astype(np.uint64), np.arange(len(indices))
    while len(pending):
        left, right = result[pending] >> half, result[pending] & mask
        if inverse:
            for round_key in round_keys[::-1]:
                left, right = right ^ (_scramble(left + round_key) & mask), left
        else:
            for round_key in round_keys:
                left, right = right, left ^ (_scramble(right + round_key) & mask)
        result[pending] = (left << half) | right
        pending = pending[result[pending] >= size]
    return result.astype(np.int64)


def sample(size: int, count: int | None, key: int) -> Ints:
    """Draws `count` numbers of `range(size)`, or all of them, and returns them in ascending order."""
    return np.arange(size) if count is None or count >= size else np.sort(permute(np.arange(count), size, key))


def _scramble(bits: Bits) -> Bits:
    """Applies splitMix64's finaliser."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))

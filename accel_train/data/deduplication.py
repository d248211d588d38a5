"""Finds the training records that `data.deduplicate` drops. Their hashes are sorted on disk, a bucket at a time."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accel_train.data.hashing import Ints
from accel_train.data.tokens.stream import mapped
from accel_train.files import read_json, write_json

ROWS_AT_ONCE = 1 << 21
"""About this many rows, of 24 bytes, are sorted at a time."""
_COPY, _SCORED = 1, 2
_NO_NUMBER = np.iinfo(np.uint64).max

Hashes = NDArray[np.uint64]  # [records, 2]
_Rows = NDArray[np.uint64]  # [rows, 3]: a hash, and the training record's number


class Dropped:
    """Says which of the training records are dropped, numbered through all the sources."""

    def __init__(self, folder: Path) -> None:
        self._reasons = np.frombuffer(mapped(folder / "reasons"), np.uint8)
        counts = read_json(folder / "dropped.json")
        self.copies: list[int] = [each[_COPY] for each in counts]
        """In each source, this many repeat an earlier training record."""
        self.scored: list[int] = [each[_SCORED] for each in counts]
        """In each source, this many others are also in validation or test."""

    def kept(self, start: int, end: int) -> NDArray[np.bool_]:
        return self._reasons[start:end] == 0


def write_dropped(
    folder: Path, scored: Iterable[Hashes], training: Iterable[tuple[Ints, Hashes]], sizes: list[int], total: int
) -> None:
    """`training` gives numbers, in ascending order, with their hashes. There are `total` hashes in all at most."""
    reasons = np.memmap(folder / "reasons", np.uint8, "w+", shape=max(1, sum(sizes)))
    buckets = [folder / f"bucket-{number}" for number in range(1 + total // ROWS_AT_ONCE)]
    for rows in _batches(scored, training):
        rows = _firsts(rows, reasons)  # now too, so that a record with a billion copies overfills no bucket
        owners = (rows[:, 1] % np.uint64(len(buckets))).astype(np.int64)
        ends = np.bincount(owners, minlength=len(buckets)).cumsum()
        for bucket, own in zip(buckets, np.split(rows[np.argsort(owners, kind="stable")], ends[:-1]), strict=True):
            with bucket.open("ab") as file:
                own.tofile(file)
    for bucket in filter(Path.exists, buckets):
        _firsts(np.fromfile(bucket, np.uint64).reshape(-1, 3), reasons)
        bucket.unlink()
    reasons.flush()
    write_json(folder / "dropped.json", [_tally(own) for own in np.split(reasons[: sum(sizes)], np.cumsum(sizes)[:-1])])


def _batches(scored: Iterable[Hashes], training: Iterable[tuple[Ints, Hashes]]) -> Iterator[_Rows]:
    """Yields the scored records' rows and then the training ones', so that the first of equals is the one to keep."""

    def parts() -> Iterator[_Rows]:
        for hashes in scored:
            yield np.column_stack([hashes, np.full(len(hashes), _NO_NUMBER)])
        for numbers, hashes in training:
            yield np.column_stack([hashes, numbers.astype(np.uint64)])

    held, count = [], 0
    for part in parts():
        held.append(part)
        if (count := count + len(part)) >= ROWS_AT_ONCE:
            yield np.concatenate(held)
            held, count = [], 0
    if count:
        yield np.concatenate(held)


def _firsts(rows: _Rows, reasons: NDArray[np.uint8]) -> _Rows:
    """Notes why rows are dropped, and returns the first scored row and the first training row with each hash."""
    rows = rows[np.lexsort((rows[:, 1], rows[:, 0]))]  # which is stable
    is_first = np.ones(len(rows), bool)
    is_first[1:] = (rows[1:, :2] != rows[:-1, :2]).any(axis=1)
    dropped = np.flatnonzero(~is_first & (rows[:, 2] != _NO_NUMBER))
    is_scored = rows[dropped - 1, 2] == _NO_NUMBER
    reasons[rows[dropped, 2]] = np.where(is_scored, _SCORED, _COPY)
    is_first[dropped[is_scored]] = True  # so that those of later batches count as its copies
    return rows[is_first]


def _tally(reasons: NDArray[np.uint8]) -> list[int]:
    blocks = (reasons[start : start + ROWS_AT_ONCE] for start in range(0, len(reasons), ROWS_AT_ONCE))
    return sum((np.bincount(block, minlength=3) for block in blocks), np.zeros(3, np.int64)).tolist()

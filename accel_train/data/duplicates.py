"""Counts the records that occur twice in training, or both there and where the model is scored."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from accel_train.console import track
from accel_train.data.corpus import SPLITS, Corpus, Split
from accel_train.data.hashing import Bits
from accel_train.data.records import Record, chunks

HASHES_KEPT = 1 << 22
"""With more distinct records, their number is estimated from the lowest hashes, to about 0.05%."""


class Duplicates(NamedTuple):
    """These are the counts of repeated records."""

    duplicates: int
    """This many training records repeat an earlier one."""
    estimated: bool
    leaks: dict[Split, int]
    """For validation and test, this counts the records that are also training records."""


def count_duplicates(corpus: Corpus) -> Duplicates:
    scored = [split for split in SPLITS[1:] if corpus.count(split)]
    return Duplicates(*corpus.remembered(["copies", *map(corpus.key, SPLITS[1:])], lambda: _count(corpus, scored)))


def _count(corpus: Corpus, scored: list[Split]) -> Duplicates:
    theirs = {split: np.unique(_hashes(corpus.records(split)), return_counts=True) for split in scored}
    leaked = {split: np.zeros(len(distinct), bool) for split, (distinct, _) in theirs.items()}
    lowest, total = _Lowest(), corpus.count("train")
    for chunk in chunks(track(corpus.records("train"), "Looking for duplicates", total)):
        lowest.add(hashes := chunk.hashes())
        for split, (distinct, _) in theirs.items():
            places = np.searchsorted(distinct, hashes) % len(distinct)
            leaked[split][places[distinct[places] == hashes]] = True
    leaks = {split: int(counts[leaked[split]].sum()) for split, (_, counts) in theirs.items()}
    kept = lowest.settled()
    estimated = len(kept) == HASHES_KEPT
    count = round((len(kept) - 1) * 2**64 / int(kept[-1])) if estimated else len(kept)
    return Duplicates(max(0, total - count), estimated, leaks)


def _hashes(records: Iterable[Record]) -> Bits:
    return np.concatenate([chunk.hashes() for chunk in chunks(records)])


class _Lowest:
    """Keeps the lowest distinct hashes so far, and sorts them only now and then."""

    def __init__(self) -> None:
        self._parts, self._unsorted = [np.empty(0, np.uint64)], 0

    def add(self, hashes: Bits) -> None:
        self._parts.append(hashes)
        self._unsorted += len(hashes)
        if self._unsorted > HASHES_KEPT:
            self.settled()

    def settled(self) -> Bits:
        every = np.sort(np.concatenate(self._parts))
        self._parts, self._unsorted = [every[np.append(True, every[1:] != every[:-1])][:HASHES_KEPT]], 0
        return self._parts[0]

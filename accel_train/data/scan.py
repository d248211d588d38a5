"""Makes the first pass over a source, which counts its records and sets aside those that may be held out."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from accel_train.data.hashing import Bits, Ints
from accel_train.data.records import Record, chunks
from accel_train.data.tokens.cache import SKIPS_SHOWN, RecordWriter, StoredRecords
from accel_train.files import read_json, write_json

MOST_HELD_OUT = 10_000


@dataclass
class SourceStats:
    """These are the counts of a source's records, and the reasons for the first that were skipped."""

    records: int = 0
    characters: int = 0
    skipped: int = 0
    first_skips: list[str] = field(default_factory=list)

    def skip(self, message: str) -> None:
        self.skipped += 1
        if len(self.first_skips) < SKIPS_SHOWN:
            self.first_skips.append(message)

    def __add__(self, other: "SourceStats") -> "SourceStats":
        return SourceStats(
            self.records + other.records,
            self.characters + other.characters,
            self.skipped + other.skipped,
            (self.first_skips + other.first_skips)[:SKIPS_SHOWN],
        )


class SourceScan:
    """Holds a source's counts and its candidates for validation: the records with the lowest hashes, in order.

    The hash is of the content, so that copies of a record land on one side, and it stays there as the data grows.
    """

    def __init__(self, folder: Path) -> None:
        self.stats = SourceStats(**read_json(folder / "survey.json"))
        self.candidates = StoredRecords(folder)
        self.hashes: Bits = np.load(folder / "hashes.npy")
        self.numbers: Ints = np.load(folder / "numbers.npy")
        """These say where each candidate stands among the source's records."""


def scan_source(folder: Path, read: Callable[[Callable[[str], None]], Iterable[Record]], fraction: float) -> None:
    """Scans the records into `folder`. `read` is given the function to call for each record that it skips."""
    stats, candidates = SourceStats(), RecordWriter(folder)
    hashes = np.empty(0, np.uint64)
    numbers = np.empty(0, np.int64)
    limit = holdout_threshold([], fraction)
    for chunk in chunks(read(stats.skip)):
        if limit and len(low := np.flatnonzero((own := chunk.hashes(by_group=True)) < limit)):
            candidates.append([chunk.records[place] for place in low])
            hashes, numbers = np.append(hashes, own[low]), np.append(numbers, stats.records + low)
            limit = holdout_threshold([hashes], fraction)
        stats.records += len(chunk.records)
        stats.characters += chunk.characters
    np.save(folder / "hashes.npy", hashes)
    np.save(folder / "numbers.npy", numbers)
    write_json(folder / "survey.json", asdict(stats))


def holdout_threshold(candidates: Sequence[Bits], fraction: float) -> int:
    """Returns the hash below which a record is held out."""
    if sum(map(len, candidates)) <= MOST_HELD_OUT:
        return int(fraction * 2**64)
    return int(np.partition(np.concatenate(candidates), MOST_HELD_OUT)[MOST_HELD_OUT])

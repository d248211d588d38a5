"""A survey counts the records of a shard or a source, and keeps those that may be held out for validation."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accel_train.data.hashing import Bits, Ints
from accel_train.data.records import BadRecord, Chunk, Record
from accel_train.data.tokens.cache import SKIPS_SHOWN, RecordWriter, StoredRecords
from accel_train.data.tokens.stream import mapped
from accel_train.files import read_json, write_json

MOST_HELD_OUT = 10_000
_CONTENTS = "contents"


@dataclass
class SourceStats:
    """These are the counts of a source's records, and the reasons for the first that were skipped."""

    records: int = 0
    characters: int = 0
    skipped: int = 0
    first_skips: list[str] = field(default_factory=list)

    def skip(self, place: str, bad: BadRecord) -> None:
        self.skipped += 1
        if len(self.first_skips) < SKIPS_SHOWN:
            self.first_skips.append(f"{place}: {bad.reason}")

    def __add__(self, other: "SourceStats") -> "SourceStats":
        return SourceStats(
            self.records + other.records,
            self.characters + other.characters,
            self.skipped + other.skipped,
            (self.first_skips + other.first_skips)[:SKIPS_SHOWN],
        )


class Survey:
    """Holds counts, and the candidates for validation: the records with the lowest hashes, in order.

    The hash is of the content, so that copies of a record land on one side, and it stays there as the data grows.
    """

    def __init__(self, folder: Path) -> None:
        facts = read_json(folder / "survey.json")
        self.folder, self.stats = folder, SourceStats(**facts["stats"])
        self.shard_records: list[int] = facts["shard_records"]
        """In a source's survey, each of its shards has this many records."""
        self.candidates = StoredRecords.written_in(folder)
        self.hashes: Bits
        self.numbers: Ints
        """These say where each candidate stands among the records."""
        self.hashes, numbers = np.load(folder / "candidates.npy")
        self.numbers = numbers.astype(np.int64)

    @cached_property
    def contents(self) -> NDArray[np.uint64]:  # [records, 2]
        """Gives the hash of every record, if a shard's survey was asked to keep them."""
        return np.frombuffer(mapped(self.folder / _CONTENTS), "<u8").reshape(-1, 2)


class SurveyWriter:
    """Writes the files that `Survey` reads: a shard's from its records, or a source's from its shards' surveys."""

    def __init__(self, folder: Path, fraction: float) -> None:
        self._folder, self._fraction, self._candidates = folder, fraction, RecordWriter(folder)
        self._hashes, self._numbers = np.empty(0, np.uint64), np.empty(0, np.uint64)
        self._limit, self._shard_records = holdout_threshold([], fraction), list[int]()
        self.stats = SourceStats()

    def passing(self, chunks: Iterable[Chunk], *, keep_contents: bool) -> Iterator[Chunk]:
        """Surveys the chunks on their way to whoever else needs them."""
        for chunk in chunks:
            if keep_contents:
                contents = chunk.wide_hashes()
                with (self._folder / _CONTENTS).open("ab") as file:
                    file.write(contents.astype("<u8").tobytes())
            if self._limit:
                is_known = keep_contents and chunk.records[0].group is None
                hashes = contents[:, 0] if is_known else chunk.hashes(by_group=True)
                self._consider(hashes, np.arange(len(hashes)), chunk.records)
            self.stats.records += len(chunk.records)
            self.stats.characters += chunk.characters
            yield chunk

    def add(self, shard: Survey) -> None:
        self._consider(shard.hashes, shard.numbers, shard.candidates)
        self.stats += shard.stats
        self._shard_records.append(shard.stats.records)

    def finish(self) -> None:
        _write_facts(self._folder, self._hashes, self._numbers, self.stats, self._shard_records)

    def _consider(self, hashes: Bits, numbers: Ints, records: Sequence[Record]) -> None:
        if len(low := np.flatnonzero(hashes < self._limit)):
            self._candidates.append([records[place] for place in low.tolist()])
            self._hashes = np.append(self._hashes, hashes[low])
            self._numbers = np.append(self._numbers, (self.stats.records + numbers[low]).astype(np.uint64))
            self._limit = holdout_threshold([self._hashes], self._fraction)


def write_chosen(folder: Path, records: Sequence[Record], hashes: Bits, numbers: Ints) -> None:
    """Writes a survey that counts nothing, and has just these candidates."""
    folder.mkdir()
    RecordWriter(folder).append(records)
    _write_facts(folder, hashes, numbers.astype(np.uint64), SourceStats(), [])


def _write_facts(folder: Path, hashes: Bits, numbers: Bits, stats: SourceStats, shard_records: list[int]) -> None:
    np.save(folder / "candidates.npy", np.stack([hashes, numbers]))
    write_json(folder / "survey.json", {"stats": asdict(stats), "shard_records": shard_records})


def holdout_threshold(candidates: Sequence[Bits], fraction: float) -> int:
    """Returns the hash below which a record is held out."""
    if sum(map(len, candidates)) <= MOST_HELD_OUT:
        return int(fraction * 2**64)
    return int(np.partition(np.concatenate(candidates), MOST_HELD_OUT)[MOST_HELD_OUT])

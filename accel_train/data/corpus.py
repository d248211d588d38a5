"""Reads the records of a run, and splits them into training, validation and test. A first pass counts them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from itertools import accumulate, chain, compress, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from accel_train.config.privacy import DATA_KEYS, require_secrets
from accel_train.config.settings import DataSettings, ReadingSettings, Settings
from accel_train.console import track, warn
from accel_train.data.cache_folder import cached_folder, cached_json
from accel_train.data.chat.columns import UNREAD_IN_0_1
from accel_train.data.data_files import SPLITS, DataFiles, Split
from accel_train.data.hashing import Bits, Ints, key_of, permute
from accel_train.data.reading.reader import read_records
from accel_train.data.reading.sources import Source, search
from accel_train.data.records import Record, Schema, chunks
from accel_train.data.sample import sample_folder
from accel_train.data.tokens import cache
from accel_train.data.tokens.cache import SKIPS_SHOWN, RecordWriter, StoredRecords
from accel_train.errors import UserError
from accel_train.files import fingerprint, read_json, write_json
from accel_train.registry import TASKS

MOST_HELD_OUT = 10_000
_READER_VERSION = 4
"""This is part of every cache key. Raise it when the same bytes come to give other records."""
_DRAWS_AT_ONCE = 1 << 16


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


class Corpus:
    """A corpus is a run's records. A method's `source` is an index into `names(split)`; None means all, in order."""

    def __init__(self, settings: DataSettings, schema: Schema, seed: int, *, filtered: bool = True) -> None:
        """Finds the sources, and reads no record yet."""
        self._settings, self.schema, self._seed = settings, schema, seed
        self._files = DataFiles(settings, schema, filtered=filtered)
        self._sources = self._files.sources
        self._scans: dict[Split, list[SourceScan]] = {}
        self._columns = [column.key for column in schema]  # once, since a plugin may be edited while the run starts

    @property
    def digests(self) -> dict[Split, list[str]]:
        return self._files.digests

    @cached_property
    def as_in_0_1(self) -> "Corpus":
        """Gives the sources as release 0.1 read them: with every file of their folders, and fewer columns of chats."""
        schema = tuple(column for column in self.schema if column not in UNREAD_IN_0_1)
        leaves_out_files = any(source.left_out for split in SPLITS for source in self._sources[split])
        if schema == tuple(self.schema) and not leaves_out_files:
            return self
        return Corpus(self._settings, schema, self._seed, filtered=False)

    def sources(self, split: Split) -> list[Source]:
        """Returns the sources that `data.<split>` names."""
        return self._sources[split]

    def names(self, split: Split, source: int | None = None) -> list[str]:
        """Returns the sources as typed. Those of held-out records are the training ones."""
        return [self._sources[self._origin(split)][each].name for each in self._chosen(split, source)]

    def also_trained_on(self, split: Split) -> list[str]:
        """Returns the files of `data.<split>` that `data.train` reads too, as it names them outright."""
        return self._files.also_trained_on(split)

    def count(self, split: Split, source: int | None = None) -> int:
        if split == "train":
            counts = self._quotas
        elif self._origin(split) == "train":
            counts = [len(each) for each in self._held_out]
        else:
            counts = [each.stats.records for each in self._scanned(split)]
        return sum(counts[each] for each in self._chosen(split, source))

    def characters(self, split: Split, source: int | None = None) -> int:
        """Estimates how many characters the records hold."""
        totals = {each: self._scanned(self._origin(split))[each].stats for each in self._chosen(split, source)}
        return sum(stats.characters * self.count(split, each) // stats.records for each, stats in totals.items())

    def records(self, split: Split, source: int | None = None) -> Iterator[Record]:
        return chain.from_iterable(self._records(split, each) for each in self._chosen(split, source))

    def training_and_held_out(self) -> Iterator[Record]:
        """Yields the records to find labels in, so that a rare label counts on either side of the split."""
        held_out = self.records("validation") if self._origin("validation") == "train" else ()
        return chain(self.records("train"), held_out)

    def sampled(self, records: Iterator[Record], total: int, most: int | None) -> Iterator[Record]:
        """Yields a seeded sample of `most` of these `total` records, in their order."""
        if most is None or most >= total:
            return records
        spans = (np.arange(start, min(start + _DRAWS_AT_ONCE, total)) for start in range(0, total, _DRAWS_AT_ONCE))
        wanted = ((permute(span, total, key_of(self._seed, total)) < most).tolist() for span in spans)
        return compress(records, chain.from_iterable(wanted))

    def key(self, split: Split, source: int | None = None) -> str:
        """Returns a key that changes whenever `records` could."""
        return fingerprint([self._key(split, each) for each in self._chosen(split, source)])

    def stats(self, split: Split) -> SourceStats:
        """Returns the total counts of the sources that `data.<split>` names."""
        return sum((each.stats for each in self._scanned(split)), SourceStats())

    def remembered(self, key: object, find: Callable[[], object]) -> Any:
        """Returns, as JSON, what `find` learns from the training records. It is cached, so a warm start reads none."""

        def checked() -> object:
            found = find()  # it may have stopped short of the check that ends a pass
            for source in self._sources["train"]:
                self._files.check_unchanged(source)
            return found

        return cached_json(self._settings.cache, [self.key("train"), key], ", ".join(self.names("train")), checked)

    def report_skips(self, splits: Iterable[Split]) -> None:
        for split in splits:
            if (stats := self.stats(split)).skipped:
                listed = "".join(f"\n  {message}" for message in stats.first_skips)
                warn(f"Bad records skipped in data.{split}: {stats.skipped:,}, starting with{listed}")

    def _origin(self, split: Split) -> Split:
        return "train" if split == "validation" and not self._sources["validation"] else split

    def _chosen(self, split: Split, source: int | None) -> Iterable[int]:
        return range(len(self._sources[self._origin(split)])) if source is None else [source]

    def _reading(self, split: Split) -> ReadingSettings:
        """Returns a split's reading settings. Only training records are held out, so only they need a group."""
        return self._settings if split == "train" else self._settings.model_copy(update={"group_field": None})

    def _fraction(self, split: Split) -> float:
        return self._settings.validation_fraction if split == self._origin("validation") == "train" else 0.0

    @cached_property
    def _held_out(self) -> list[Ints]:
        """Tells, for each training source, which of its candidates are held out."""
        hashes = [each.hashes for each in self._scanned("train")]
        limit = holdout_threshold(hashes, self._fraction("train"))
        return [np.flatnonzero(each < limit) for each in hashes]

    @cached_property
    def _available(self) -> list[int]:
        scans = zip(self._scanned("train"), self._held_out, strict=True)
        return [each.stats.records - len(held_out) for each, held_out in scans]

    @cached_property
    def _quotas(self) -> list[int]:
        """Gives each training source's part of `data.max_records`, in proportion to its size."""
        total, most = sum(self._available), self._settings.max_records
        if most is None or most >= total:
            return self._available
        ends = [end * most // total for end in accumulate(self._available, initial=0)]
        return [end - start for start, end in pairwise(ends)]

    def _records(self, split: Split, source: int) -> Iterator[Record]:
        if self._origin(split) != "train":
            return self._read(split, source, set())
        scan, held_out = self._scanned("train")[source], self._held_out[source]
        if split == "validation":
            return (scan.candidates[place] for place in held_out)
        records = self._read(split, source, set(scan.numbers[held_out].tolist()))
        return self.sampled(records, self._available[source], self._quotas[source])

    def _read(self, split: Split, source: int, without: set[int]) -> Iterator[Record]:
        self._scanned(split)
        for number, record in enumerate(self._checked(self._sources[split][source], split, lambda _: None)):
            if number not in without:
                yield record

    def _checked(self, source: Source, split: Split, on_skip: Callable[[str], None]) -> Iterator[Record]:
        try:
            yield from read_records(source, self.schema, self._reading(split), on_skip)
        except UserError:
            self._files.check_unchanged(source)  # which is the better explanation of a record cut in two
            raise
        self._files.check_unchanged(source)

    def _key(self, split: Split, source: int) -> list[object]:
        origin = self._origin(split)
        if origin != "train":
            return self._scan_key(split, source)
        sampling = split == "train" and self._quotas[source] < self._available[source]
        side = [split, len(self._held_out[source]), sampling and [self._quotas[source], self._seed]]
        return [*self._scan_key(origin, source), *side]

    def _scan_key(self, split: Split, source: int) -> list[object]:
        reading = self._reading(split).model_dump(mode="json", include=set(ReadingSettings.model_fields))
        content = self.digests[split][source]
        return [_READER_VERSION, cache.VERSION, content, reading, self._columns, self._fraction(split)]

    def _scanned(self, split: Split) -> list[SourceScan]:
        if split not in self._scans:
            self._scans[split] = [self._scan(split, each) for each in range(len(self._sources[split]))]
        return self._scans[split]

    def _scan(self, split: Split, source: int) -> SourceScan:
        found = self._sources[split][source]

        def read(on_skip: Callable[[str], None]) -> Iterator[Record]:
            return track(self._checked(found, split, on_skip), f"Reading {found.name}")

        build = partial(scan_source, read=read, fraction=self._fraction(split))
        return SourceScan(
            cached_folder(self._settings.cache, "surveys", self._scan_key(split, source), found.name, build)
        )


def find_corpus(settings: Settings) -> Corpus:
    """Returns the run's data, which is the built-in sample in a demo that names none."""
    require_secrets(settings, DATA_KEYS)
    data, task = settings.data, TASKS[settings.task.name]
    try:
        data.cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"data.cache_dir={data.cache} cannot be made: {error.strerror}. Give another folder.") from None
    if not data.train:
        if not settings.demo:
            raise UserError("data.train is not given. Add data.train=PATH, or demo=true for the built-in sample.")
        data = data.model_copy(update={"train": [str(sample_folder(data.cache) / task.sample)]})
    return Corpus(data, task.schema, settings.seed)


def find_held_out(settings: Settings) -> Corpus:
    """Returns the corpus for scoring the records that training held out. It does without test data that has gone.

    Test data that is still there counts, since its files were left out of the training folders.
    """
    has_folders = settings.data.test and not all(search(entry, "data.train").is_named for entry in settings.data.train)
    return find_corpus(
        settings.replacing(data={"test": list(filter(_is_there, settings.data.test)) if has_folders else []})
    )


def _is_there(entry: str) -> bool:
    try:
        return bool(search(entry, "data.test").files)
    except UserError:
        return False

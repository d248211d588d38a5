"""The records of a run, split into training, validation and test."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from accel_train.config.data import DataSettings
from accel_train.config.reading import ReadingSettings
from accel_train.console import track, warn
from accel_train.data.hashing import key_of, sample
from accel_train.data.records import read_records
from accel_train.data.schema import Record, Schema
from accel_train.data.sources import Source, digest, find_source
from accel_train.errors import UserError
from accel_train.files import built_once, fingerprint, read_json, write_json

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")

MOST_HELD_OUT = 10_000
_SKIPS_SHOWN = 5
_READER_VERSION = 1
"""Part of every cache key. Raise it when the same bytes come to give other records."""


@dataclass
class Survey:
    """What one pass over the sources of a split found."""

    records: int = 0
    held_out: int = 0
    threshold: int = 0
    """Records whose hash is below this are held out."""
    skipped: int = 0
    first_skips: list[str] = field(default_factory=list)

    def skip(self, message: str) -> None:
        self.skipped += 1
        if len(self.first_skips) < _SKIPS_SHOWN:
            self.first_skips.append(message)


class Corpus:
    def __init__(self, settings: DataSettings, schema: Schema, seed: int) -> None:
        """Finds the sources, and reads nothing yet."""
        self._settings, self.schema, self._seed = settings, schema, seed
        self._sources: dict[Split, list[Source]] = {split: [] for split in SPLITS}
        self._surveys: dict[Split, Survey] = {}
        problems: list[str] = []
        for split in SPLITS:
            for entry in getattr(settings, split):
                try:
                    self._sources[split].append(find_source(entry, f"data.{split}"))
                except UserError as error:
                    problems += error.problems
        if problems:
            raise UserError(*problems)

    @cached_property
    def digests(self) -> dict[Split, list[str]]:
        return {split: [digest(each, self._settings.cache) for each in self._sources[split]] for split in SPLITS}

    def count(self, split: Split) -> int:
        if split == "train":
            available = self.survey("train").records - self.survey("train").held_out
            return min(available, self._settings.max_records or available)
        return self.survey("train").held_out if self._is_held_out(split) else self.survey(split).records

    def records(self, split: Split) -> Iterator[Record]:
        if split != "train" and not self._is_held_out(split):
            return self._read(split)
        survey, records = self.survey("train"), self._read("train")
        if survey.held_out or split == "validation":
            records = (each for each in records if (_hash(each) < survey.threshold) == (split == "validation"))
        if split == "train":
            records = self.sampled(records, survey.records - survey.held_out, self._settings.max_records)
        return records

    def sampled(self, records: Iterator[Record], total: int, most: int | None) -> Iterator[Record]:
        """A seeded sample of `most` of these `total` records, in their order."""
        if most is None or most >= total:
            return records
        chosen = np.zeros(total, bool)
        chosen[sample(total, most, key_of(self._seed, total))] = True
        return (record for record, wanted in zip(records, chosen, strict=True) if wanted)

    def key(self, split: Split) -> str:
        """Changes whenever `records(split)` could."""
        most = self._settings.max_records if split == "train" else None
        origin = "train" if self._is_held_out(split) else split
        return fingerprint([self._survey_key(origin), split == "train", most and (most, self._seed)])

    def survey(self, split: Split) -> Survey:
        if split not in self._surveys:
            path = self._settings.cache / "surveys" / self._survey_key(split)
            folder = built_once(path, lambda draft: self._take_survey(split, draft))
            self._surveys[split] = Survey(**read_json(folder / "survey.json"))
        return self._surveys[split]

    def names(self, split: Split) -> list[str]:
        return [source.name for source in self._sources[split]]

    def report_skips(self, splits: Iterable[Split]) -> None:
        for split in splits:
            if (survey := self.survey(split)).skipped:
                listed = "".join(f"\n  {message}" for message in survey.first_skips)
                warn(f"Bad records skipped in data.{split}: {survey.skipped:,}, starting with{listed}")

    def _is_held_out(self, split: Split) -> bool:
        return split == "validation" and not self._sources["validation"]

    def _fraction(self, split: Split) -> float:
        return self._settings.validation_fraction if split == "train" and self._is_held_out("validation") else 0.0

    def _survey_key(self, split: Split) -> str:
        reading = self._settings.model_dump(mode="json", include=set(ReadingSettings.model_fields))
        schema = [column.key for column in self.schema]
        return fingerprint([_READER_VERSION, self.digests[split], reading, schema, self._fraction(split)])

    def _take_survey(self, split: Split, folder: Path) -> None:
        survey, hashes = Survey(threshold=int(self._fraction(split) * 2**64)), array("Q")
        for record in track(self._read(split, survey.skip), f"Reading data.{split}"):
            survey.records += 1
            if survey.threshold and (value := _hash(record)) < survey.threshold:
                hashes.append(value)
        if len(hashes) > MOST_HELD_OUT:
            survey.threshold = int(np.partition(np.asarray(hashes), MOST_HELD_OUT)[MOST_HELD_OUT])
        survey.held_out = sum(value < survey.threshold for value in hashes)
        write_json(folder / "survey.json", asdict(survey))

    def _read(self, split: Split, on_skip: Callable[[str], None] = lambda _: None) -> Iterator[Record]:
        for source in self._sources[split]:
            yield from read_records(source, self.schema, self._settings, on_skip)


def _hash(record: Record) -> int:
    """By content, so that copies of a record land on one side, and a record stays there as the data grows."""
    parts = record.values.values() if record.group is None else [record.group]
    text = "\0".join(part if isinstance(part, str) else json.dumps(part) for part in parts)
    return int.from_bytes(hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest()[:8])

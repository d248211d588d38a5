"""Reads a run's sources whole, before anything is held out or dropped: their records, shards and surveys."""

from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path

from accel_train.config.settings import DataSettings, ReadingSettings
from accel_train.data.cache_folder import note_parts
from accel_train.data.data_files import SPLITS, DataFiles, Split
from accel_train.data.file_choice import Budget, choose_files
from accel_train.data.reading.id_files import ID_BYTES
from accel_train.data.reading.reader import read_records
from accel_train.data.reading.sources import Source
from accel_train.data.records import Record, Schema
from accel_train.data.shards import Reading, Shard, ShardJob, shards_of
from accel_train.data.survey import Survey, SurveyWriter
from accel_train.data.tokens.cache import VERSION
from accel_train.data.workers import Workers
from accel_train.errors import UserError
from accel_train.files import fingerprint

_READER_VERSION = 4
"""This is part of every cache key. Raise it when the same bytes come to give other records."""


class SourceReader:
    """A method's `source` is an index into the sources that `data.<split>` names."""

    def __init__(
        self, settings: DataSettings, schema: Schema, files: DataFiles, workers: Workers, budget: Budget | None
    ) -> None:
        self._settings, self._schema, self._files, self._workers = settings, schema, files, workers
        self._budget = budget
        self._columns = [column.key for column in schema]  # once, since a plugin may be edited while the run starts
        self._surveys: dict[tuple[Split, int], Survey] = {}
        self._shards: dict[tuple[Split, int], list[Shard]] = {}

    @cached_property
    def sources(self) -> dict[Split, list[Source]]:
        """Gives them with only the files that the budget needs."""
        found = dict(self._files.sources)
        if self._budget:
            found["train"] = choose_files(
                found["train"], self._budget, lambda part: self._surveyed(part, "train").stats.characters
            )
        return {split: list(map(self._files.readable, sources)) for split, sources in found.items()}

    @cached_property
    def digests(self) -> dict[Split, list[str]]:
        return {split: list(map(self._files.digest, self.sources[split])) for split in SPLITS}

    def shards(self, split: Split, source: int) -> list[Shard]:
        """Returns the shards of a source that `data.<split>` names. Token files need none."""
        if (split, source) not in self._shards:
            self._shards[split, source] = self._shards_of(self.sources[split][source], split)
        return self._shards[split, source]

    def held_out_fraction(self, split: Split) -> float:
        return self._settings.validation_fraction if split == "train" and not self._files.sources["validation"] else 0.0

    def records(self, split: Split, source: int) -> Iterator[Record]:
        found = self.sources[split][source]
        try:
            yield from read_records(found, self._schema, self._reading(found, split).settings, lambda _: None)
        except UserError:
            self._files.check_unchanged(found)  # which is the better explanation of a record cut in two
            raise
        self._files.check_unchanged(found)

    def survey_key(self, split: Split, source: int) -> list[object]:
        return self._reading(self.sources[split][source], split).survey_key(self.digests[split][source])

    def survey(self, split: Split, source: int) -> Survey:
        if (split, source) not in self._surveys:
            found = self.sources[split][source]
            own = self._surveyed(found, split)
            if not (own.stats.records or found.holds_ids):
                next(self.records(split, source))  # which says why
            self._surveys[split, source] = own
        return self._surveys[split, source]

    def _reading(self, source: Source, split: Split) -> Reading:
        values = self._settings.model_dump(mode="json", include=set(ReadingSettings.model_fields))
        if split != "train":  # only training records are held out, so only they need a group
            values["group_field"] = None
        if values["format"] in ID_BYTES and not source.holds_ids:  # it is there for others of the run's files
            values["format"] = "auto"
        settings, key = ReadingSettings(**values), fingerprint([_READER_VERSION, VERSION, values, self._columns])
        fraction, deduplicates = self.held_out_fraction(split), self._settings.deduplicate
        return Reading(source.name, self._settings.cache, self._schema, settings, key, fraction, deduplicates)

    def _shards_of(self, source: Source, split: Split) -> list[Shard]:
        files = () if source.holds_ids else self._files.readable(source).files
        return shards_of(files, self._files.digested(source), self._reading(source, split))

    def _surveyed(self, source: Source, split: Split) -> Survey:
        reading, jobs = self._reading(source, split), cache(lambda: list(map(ShardJob, self._shards_of(source, split))))

        def merge(draft: Path) -> None:
            merged = SurveyWriter(draft, reading.fraction)
            for job in jobs():
                merged.add(Survey(job.shard.survey_folder))
            merged.finish()
            note_parts(draft, (job.shard.survey_folder for job in jobs()), needed=False)

        key = reading.survey_key(self._files.digest(source))
        return Survey(
            self._workers.entry(
                self._settings.cache, "surveys", key, source.name, merge, jobs, f"Reading {source.name}"
            )
        )

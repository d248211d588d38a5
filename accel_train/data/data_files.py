"""Settles which files each of a run's three splits has, and digests them."""

import os
from functools import cached_property
from typing import Literal

from accel_train.config.settings import DataSettings
from accel_train.data.reading.digests import Digest, combined, file_digests, first_changed
from accel_train.data.reading.fields import FieldMap
from accel_train.data.reading.formats.parallel import paired
from accel_train.data.reading.selection import SkipReason
from accel_train.data.reading.sources import Source, search
from accel_train.data.reading.stores import LOCAL, File, uncompressed
from accel_train.data.records import Schema
from accel_train.errors import UserError

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")


class DataFiles:
    """Holds each split's sources. If `filtered`, a training folder or glob loses the files that are also scored."""

    def __init__(self, settings: DataSettings, schema: Schema, *, filtered: bool = True) -> None:
        self._cache = settings.cache
        self._digests: dict[File, Digest] = {}
        found = _search_all(settings, filtered)
        self.sources = {split: paired(found[split], FieldMap(schema, settings)) for split in SPLITS}
        if settings.weights and len(self.sources["train"]) < len(found["train"]):
            raise UserError("Parallel files are one source, with one of data.weights. Name only one of the two.")
        if filtered:
            self.sources["train"] = [self._unscored(source) for source in self.sources["train"]]
            for split in SPLITS:
                for source in self.sources[split]:
                    source.report(f"data.{split}")

    @cached_property
    def digests(self) -> dict[Split, list[str]]:
        return {split: [combined(each, self._digested(each)) for each in self.sources[split]] for split in SPLITS}

    def also_trained_on(self, split: Split) -> list[str]:
        trained = {_real_location(file) for source in self.sources["train"] for file in source.sides}
        return [file.name for source in self.sources[split] for file in source.sides if _real_location(file) in trained]

    def check_unchanged(self, source: Source) -> None:
        """Refuses a source that has changed. Call it after reading, before what was read is cached under its digest."""
        if file := first_changed(source.sides, self._digested(source)):
            raise UserError(f"{file.name} changed while it was read. Start again once nothing writes to it.")

    def _digested(self, source: Source) -> dict[File, Digest]:
        """Returns the digests so far, the source's among them. Each file keeps the digest that it had first."""
        if any(file not in self._digests for file in source.sides):
            self._digests = file_digests(source, self._cache) | self._digests
        return self._digests

    def _unscored(self, source: Source) -> Source:
        scored = [*self.sources["validation"], *self.sources["test"]]
        if source.is_named or not scored:
            return source
        marks = {mark for each in scored for marks in self._identifiers(each).values() for mark in marks}
        return source.without(
            (file for file, own in self._identifiers(source).items() if own & marks), SkipReason.SCORED
        )

    def _identifiers(self, source: Source) -> dict[File, set[str]]:
        """Returns what each file shares with a link to it, a copy of it, or its compressed twin."""
        digests = self._digested(source)
        return {
            file: {mark for side in file.sides for mark in (digests[side].sha256, uncompressed(_real_location(side)))}
            for file in source.files
        }


def _search_all(settings: DataSettings, filtered: bool) -> dict[Split, list[Source]]:
    """Finds the sources of all splits, and reports every entry that fails at once."""
    found: dict[Split, list[Source]] = {split: [] for split in SPLITS}
    problems: list[str] = []
    for split in SPLITS:
        for entry in getattr(settings, split):
            try:
                found[split].append(search(entry, f"data.{split}", filtered=filtered))
            except UserError as error:
                problems += error.problems
    if problems:
        raise UserError(*problems)
    return found


def _real_location(file: File) -> str:
    return os.path.realpath(file.path) if file.fs is LOCAL else file.key

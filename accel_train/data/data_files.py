"""Settles which files each of a run's three splits has, and digests them."""

import os
from collections import ChainMap
from dataclasses import replace
from typing import Literal

from accel_train.config.settings import DataSettings
from accel_train.data.reading.digests import Digest, combined, file_digests, readable, refuse_changed
from accel_train.data.reading.fields import FieldMap
from accel_train.data.reading.formats.parallel import paired
from accel_train.data.reading.id_files import with_ids_marked
from accel_train.data.reading.selection import SkipReason
from accel_train.data.reading.sources import Source, search
from accel_train.data.reading.stores import File, uncompressed
from accel_train.data.records import Schema
from accel_train.data.workers import Workers
from accel_train.errors import UserError

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = ("train", "validation", "test")


class DataFiles:
    """Holds each split's sources. If `filtered`, a training folder or glob loses the files that are also scored."""

    def __init__(self, settings: DataSettings, schema: Schema, workers: Workers, *, filtered: bool = True) -> None:
        self._cache, self._workers = settings.cache, workers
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

    def digest(self, source: Source) -> str:
        return combined(source, self.digested(source))

    def digested(self, source: Source) -> dict[File, Digest]:
        """Returns the digests so far, the source's among them. Each file keeps the digest that it had first."""
        if any(file not in self._digests for file in source.sides):
            self._digests = file_digests(source, self._cache, self._workers) | self._digests
        return self._digests

    def readable(self, source: Source) -> Source:
        """Returns the source with its remote files set to be read from their copies in the cache."""
        digests = self.digested(source)
        return replace(source, files=tuple(readable(file, digests, self._cache, source.name) for file in source.files))

    def also_trained_on(self, split: Split) -> list[str]:
        trained = {_real_location(file) for source in self.sources["train"] for file in source.sides}
        return [file.name for source in self.sources[split] for file in source.sides if _real_location(file) in trained]

    def check_unchanged(self, source: Source) -> None:
        """Refuses a source that has changed. Call it after reading, before what was read is cached under its digest."""
        refuse_changed(source.sides, self.digested(source))

    def _unscored(self, source: Source) -> Source:
        """Leaves out each scored file, with its links, its copies and its compressed twin."""
        scored = [*self.sources["validation"], *self.sources["test"]]
        if source.is_named or not scored:
            return source
        digests = ChainMap(*map(self.digested, scored))
        theirs = {side: digests[side] for each in scored for file in each.files for side in _data(file)}
        sizes = {None, *(digest.size for digest in theirs.values())}  # only a file of such a size is read to compare
        alike = replace(source, files=tuple(file for file in source.files if any(e.size in sizes for e in _data(file))))
        ours = self.digested(alike)
        marks = {mark for side, digest in theirs.items() for mark in (digest.sha256, _twins_location(side))}

        def is_scored(side: File) -> bool:
            return _twins_location(side) in marks or (side in ours and ours[side].sha256 in marks)

        return source.without((file for file in source.files if any(map(is_scored, _data(file)))), SkipReason.SCORED)


def _search_all(settings: DataSettings, filtered: bool) -> dict[Split, list[Source]]:
    """Finds the sources of all splits, and reports every entry that fails at once."""
    found: dict[Split, list[Source]] = {split: [] for split in SPLITS}
    problems: list[str] = []
    for split in SPLITS:
        for entry in getattr(settings, split):
            try:
                found[split].append(with_ids_marked(search(entry, f"data.{split}", filtered=filtered), settings.format))
            except UserError as error:
                problems += error.problems
    if problems:
        raise UserError(*problems)
    return found


def _data(file: File) -> tuple[File, ...]:
    """Returns its sides, but for an index, which different files of ids may have in common."""
    return (file,) if file.holds_ids else file.sides


def _twins_location(file: File) -> str:
    return uncompressed(_real_location(file))


def _real_location(file: File) -> str:
    return os.path.realpath(file.path) if file.is_local else file.key

"""Divides a source into shards, and reads each once: to check it, to survey it and to tokenise it."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import compress
from pathlib import Path

import numpy as np

from accel_train.config.settings import ReadingSettings
from accel_train.data.cache_folder import cached_folder, entry_folder
from accel_train.data.progress import Meter
from accel_train.data.reading import stores
from accel_train.data.reading.digests import Digest, refuse_changed
from accel_train.data.reading.reader import file_records, pieces
from accel_train.data.reading.stores import File, Piece
from accel_train.data.records import BadRecord, Chunk, Record, Schema, chunks
from accel_train.data.survey import SurveyWriter
from accel_train.data.tokens.building import Encoding, write_shard
from accel_train.errors import UserError
from accel_train.files import read_json, write_json

MANY_FILES = 256
"""In a source with more files, the small ones share shards, since an entry of the cache costs more than they do."""
_SMALL_BYTES, _GROUP_BYTES = 1 << 20, 8 << 20


@dataclass(frozen=True)
class Reading:
    """This says how one source's records are read and surveyed."""

    origin: str
    cache: Path
    schema: Schema
    settings: ReadingSettings
    key: object
    """This changes whenever the same bytes could give other records."""
    fraction: float
    """This share of the records is held out."""
    keep_contents: bool
    """If it is true, a survey keeps every record's hash."""

    def survey_key(self, content: object) -> list[object]:
        return [self.key, content, self.fraction, self.keep_contents]


@dataclass(frozen=True)
class Shard:
    """A shard is a file, a piece of a large one, or some small ones. It follows from the files alone."""

    reading: Reading
    files: tuple[File, ...]
    digests: Mapping[File, Digest]
    piece: Piece | None = None

    @property
    def size(self) -> int:
        return self.piece.size if self.piece else sum(digest.size for digest in self.digests.values())

    @cached_property
    def content(self) -> object:
        """Describes what it holds, wherever that lies. A piece of text stays the same as its file grows."""
        if self.piece:
            return [self.files[0].suffix, self.piece.start, self.piece.end, self.piece.sha256]
        return [[side.suffix, self.digests[side].sha256] for file in self.files for side in file.sides]

    @cached_property
    def survey_folder(self) -> Path:
        return entry_folder(self.reading.cache, "surveys", self.reading.survey_key(self.content))

    def records(
        self, on_skip: Callable[[str, BadRecord], None], on_read: Callable[[int], object] = bool
    ) -> Iterator[Record]:
        schema, settings = self.reading.schema, self.reading.settings
        try:
            for file in self.files:
                target = file.target and replace(file.target, on_read=on_read)
                metered = replace(file, on_read=on_read, target=target)
                yield from file_records(metered, schema, settings, on_skip, self.piece)
        except UserError:
            refuse_changed(self.digests, self.digests)  # which is the better explanation of a record cut in two
            raise
        refuse_changed(self.digests, self.digests)


@dataclass(frozen=True)
class ShardJob:
    """Makes a shard's survey and, given an `Encoding`, its tokens. Where both are missing, one pass makes them."""

    shard: Shard
    encoding_key: object = None
    only: bytes | None = None
    """If just a sample of the records is trained on, this has a bit for each record."""

    @property
    def size(self) -> int:
        return self.shard.size

    @cached_property
    def folders(self) -> list[Path]:
        tokens = [entry_folder(self.shard.reading.cache, "shards", self._key)] if self.encoding_key else []
        return [*tokens, self.shard.survey_folder]

    def run(self, tool: Encoding | None, meter: Meter) -> None:
        reading = self.shard.reading
        if tool:
            origin = f"{reading.origin} ({tool.purpose})"
            cached_folder(reading.cache, "shards", self._key, origin, partial(self._tokenise, tool, meter))
        self._survey(lambda passing: sum(1 for _ in passing), meter)

    @property
    def _key(self) -> object:
        sample = self.only and hashlib.sha256(self.only).hexdigest()
        return [self.shard.reading.key, self.shard.content, self.encoding_key, sample]

    def _tokenise(self, encoding: Encoding, meter: Meter, draft: Path) -> None:
        write = partial(write_shard, draft, encoding=encoding, meter=meter)
        if self.only is None and self._survey(write, meter):
            return
        records = self.shard.records(lambda *_: None, meter.add_bytes)
        if self.only is not None:
            records = compress(records, np.unpackbits(np.frombuffer(self.only, np.uint8)).data)
        write(chunks(records))

    def _survey(self, consume: Callable[[Iterable[Chunk]], object], meter: Meter) -> bool:
        """Makes the survey unless it is there, and tells whether it did. `consume` is then given the records too."""
        reading, made = self.shard.reading, []

        def build(draft: Path) -> None:
            survey = SurveyWriter(draft, reading.fraction)
            records = self.shard.records(survey.stats.skip, meter.add_bytes)
            consume(survey.passing(chunks(records), keep_contents=reading.keep_contents))
            survey.finish()
            made.append(draft)

        cached_folder(reading.cache, "surveys", reading.survey_key(self.shard.content), reading.origin, build)
        return bool(made)


def shards_of(files: Iterable[File], digests: Mapping[File, Digest], reading: Reading) -> list[Shard]:
    shards = []
    for group in _groups(list(files), digests):
        own = {side: digests[side] for file in group for side in file.sides}
        parts = _pieces(group[0], own[group[0]], reading) if len(group) == 1 else []
        own = {side: digest._replace(cuts=[]) for side, digest in own.items()}  # each job would carry them all
        shards += [Shard(reading, tuple(group), own, piece) for piece in parts] or [Shard(reading, tuple(group), own)]
    return shards


def _groups(files: list[File], digests: Mapping[File, Digest]) -> Iterator[list[File]]:
    """A file's own digest says whether a group ends with it, so a new file changes no other group."""
    group: list[File] = []
    for file in files:
        digest = digests[file]
        is_alone = len(files) <= MANY_FILES or digest.size >= _SMALL_BYTES
        if is_alone and group:
            yield group
            group = []
        group.append(file)
        if is_alone or int(digest.sha256[:8], 16) / 2**32 < max(digest.size / _GROUP_BYTES, 1 / MANY_FILES):
            yield group
            group = []
    if group:
        yield group


def _pieces(file: File, digest: Digest, reading: Reading) -> list[Piece]:
    """They are cached, since a remote file would have to be fetched to find them."""
    if digest.size <= stores.PIECE_BYTES:
        return []

    def find(draft: Path) -> None:
        write_json(draft / "pieces.json", pieces(file, reading.schema, reading.settings, digest.cuts, digest.sha256))

    key = ["pieces", reading.key, file.suffix, digest.sha256, bool(file.target)]
    folder = cached_folder(reading.cache, "surveys", key, reading.origin, find)
    return [Piece(*each) for each in read_json(folder / "pieces.json")]

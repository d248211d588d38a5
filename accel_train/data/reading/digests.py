"""Takes the SHA-256 of data files, and remembers it for as long as they stay as they are.

A remote file is fetched into the cache as its digest is taken, and is read from there afterwards.
"""

import hashlib
import io
import posixpath
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from accel_train.console import track
from accel_train.data.cache_folder import Kind, cached_folder, entry_folder, is_built, sampled_bytes
from accel_train.data.progress import Meter
from accel_train.data.reading import stores
from accel_train.data.reading.sources import Source
from accel_train.data.reading.stores import File, Piece, info_of, reading
from accel_train.data.workers import Workers
from accel_train.errors import UserError
from accel_train.files import Unwritable, fingerprint, read_json, write_json

SETTLING_SECONDS = 1
"""File times are coarse: a file changed this recently could change again and keep them."""
LARGE_BYTES = 8 << 20
"""The digest of a smaller file on a disk is quicker to take than to share out."""

_BLOCK_BYTES = 1 << 20
_SAMPLES, _SAMPLE_BYTES = 16, 4096
_COPY, _DIGEST = "content", "digest.json"


class Digest(NamedTuple):
    """A digest is a file's hash, with what shows whether it is still current."""

    sha256: str
    """Of a large file of token ids, this covers only the size and a sample."""
    stamp: str | None
    """This is something cheap that changes with the content, as it was just before the file was read."""
    is_settled: bool
    """This tells whether the stamp alone can be trusted."""
    size: int
    cuts: list[Piece]
    """These divide a large file's bytes at line ends."""

    @classmethod
    def from_json(cls, values: Sequence[Any]) -> Self:
        sha256, stamp, is_settled, size, cuts = values
        return cls(sha256, stamp, is_settled, size, [Piece(*each) for each in cuts])


def digest(source: Source, cache_dir: Path) -> str:
    """Returns a digest of a source's content, wherever that lies."""
    return combined(source, file_digests(source, cache_dir, Workers()))


def combined(source: Source, digests: Mapping[File, Digest]) -> str:
    return fingerprint([(file.suffix, digests[file].sha256) for file in source.sides])


def file_digests(source: Source, cache_dir: Path, workers: Workers) -> dict[File, Digest]:
    """Returns the digest of each of a source's files. A file is read only when its stamp is new."""
    files, memo, known = source.sides, None, {}
    with suppress(Unwritable, OSError, ValueError, TypeError):  # a memo that is missing or damaged is written again
        common = posixpath.commonpath([file.place for file in files])
        memo = cached_folder(cache_dir, "digests", common, source.name, lambda _: None) / "digests.json"
        known = {key: Digest.from_json(values) for key, values in read_json(memo).items()}
    found = {file: each for file in files if _is_current(file, each := known.get(_memo_key(file)))}
    with suppress(Unwritable):
        found |= _shared_out([file for file in files if file not in found], source.name, cache_dir, workers)
    rest = [file for file in files if file not in found]
    found |= {file: _digest(file) for file in track(rest, f"Checking {source.name}", len(rest))}
    digests = {file: each for file, each in found.items() if each}
    updated = known | {_memo_key(file): each for file, each in digests.items()}
    if memo and updated != known:
        with suppress(OSError):  # the cache is read-only, or was cleared meanwhile
            write_json(memo, updated)
    return digests


def readable(file: File, digests: Mapping[File, Digest], cache_dir: Path, origin: str) -> File:
    """Returns the file with its size and, if it is remote, with the way to its copy in the cache."""
    own = digests[file]
    return replace(
        file,
        target=file.target and readable(file.target, digests, cache_dir, origin),
        companions=tuple(readable(each, digests, cache_dir, origin) for each in file.companions),
        listed_size=own.size,
        fetch=None if file.is_local else partial(_copy_of, replace(file, fetch=None), own.sha256, cache_dir, origin),
    )


def refuse_changed(files: Iterable[File], digests: Mapping[File, Digest]) -> None:
    """Call it after reading, before what was read is cached under its digest. A remote file's copy cannot change."""
    for file in files:
        known = digests[file]
        if file.is_local and not _is_current(file, known) and _digest(file).sha256 != known.sha256:
            raise _changed(file)


@dataclass(frozen=True)
class _DigestJob:
    """Takes one file's digest into an entry of the cache, which for a remote file also holds its content."""

    file: File
    version: str | None
    cache: Path
    origin: str

    @property
    def size(self) -> int:
        return self.file.size or 0

    @property
    def folders(self) -> list[Path]:
        return [entry_folder(self.cache, self._kind, self._key)]

    def run(self, tool: object, meter: Meter) -> None:
        self.folder(meter)

    def folder(self, meter: Meter | None = None) -> Path:
        file = replace(self.file, on_read=meter.add_bytes if meter else bool)
        return cached_folder(self.cache, self._kind, self._key, self.origin, partial(_write_digest, file))

    def result(self) -> Digest:
        return Digest.from_json(read_json(self.folder() / _DIGEST))

    @property
    def _kind(self) -> Kind:
        return "digests" if self.file.is_local else "downloads"

    @property
    def _key(self) -> object:
        return [_memo_key(self.file), self.version]


def _shared_out(files: Sequence[File], origin: str, cache: Path, workers: Workers) -> dict[File, Digest]:
    """Has the workers take the digests of the files that are remote or large."""
    large = [file for file in files if file.is_local and not file.holds_ids and (file.size or 0) >= LARGE_BYTES]
    if not all(_stamp(file)[1] for file in large):
        time.sleep(SETTLING_SECONDS)  # or each piece would have to check the whole file
    stamps = {file: _stamp(file) for file in [*large, *(file for file in files if not file.is_local)]}
    jobs = [_DigestJob(file, stamp, cache, origin) for file, (stamp, _) in stamps.items()]
    # Without a stamp to trust, only a copy that is made now is known to be current.
    jobs = [job for job in jobs if stamps[job.file][1] or not (job.file.is_local or is_built(job.folders[0]))]
    if not jobs:
        return {}

    def collect(draft: Path) -> None:
        write_json(draft / _DIGEST, [job.result() for job in jobs])

    key = [[job.folders[0].name, job.version or time.time_ns()] for job in jobs]
    folder = workers.entry(cache, "digests", key, origin, collect, lambda: jobs, f"Checking {origin}", is_light=True)
    return {job.file: Digest.from_json(each) for job, each in zip(jobs, read_json(folder / _DIGEST), strict=True)}


def _write_digest(file: File, draft: Path) -> None:
    if file.is_local:
        write_json(draft / _DIGEST, _digest(file))
        return
    with (draft / _COPY).open("wb") as copy:
        for block in _blocks(file):
            copy.write(block)
    if file.version is not None and _version_now(file) != file.version:
        raise _changed(file)
    taken = _digest(File(stores.LOCAL, str(draft / _COPY), id_bytes=file.id_bytes))
    write_json(draft / _DIGEST, taken._replace(stamp=file.version, is_settled=file.version is not None))


def _copy_of(file: File, sha256: str, cache: Path, origin: str) -> Path:
    """Returns a remote file's copy. It is fetched again if it was cleared, or if a file without a version changed."""
    for version in (file.version, sha256):
        folder = _DigestJob(file, version, cache, origin).folder()
        if read_json(folder / _DIGEST)[0] == sha256:
            return folder / _COPY
    shutil.rmtree(folder, ignore_errors=True)
    raise _changed(file)


def _changed(file: File) -> UserError:
    return UserError(f"{file.name} changed while it was read. Start again once nothing writes to it.")


def _version_now(file: File) -> str | None:
    with reading(file.name, file.path):
        file.fs.invalidate_cache(file.path)
        return File.described(file.fs, file.path, info_of(file.fs, file.path)).version


def _memo_key(file: File) -> str:
    return f"{file.key} as ids" if file.holds_ids else file.key


def _is_current(file: File, known: Digest | None) -> bool:
    return known is not None and known.is_settled and known.stamp == _stamp(file)[0]


def _digest(file: File) -> Digest:
    stamp, is_settled = _stamp(file)
    if file.holds_ids and file.is_local:
        with reading(file.name, file.path):
            size = Path(file.path).stat().st_size
            if size >= LARGE_BYTES:  # terabytes would take an hour at each change
                sample = sampled_bytes(Path(file.path), size, _SAMPLES, _SAMPLE_BYTES)
                return Digest(hashlib.sha256(b"%d %b" % (size, sample)).hexdigest(), stamp, is_settled, size, [])
    running, cuts = hashlib.sha256(), []
    size, start, first_line, line = 0, 0, 1, 1
    for block in _blocks(file):
        line += int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        end = block.rfind(b"\n") + 1
        running.update(memoryview(block)[:end])
        if end and size + len(block) - start >= stores.PIECE_BYTES:
            cuts.append(Piece(start, size + end, first_line, size + end - start, running.hexdigest()))
            start, first_line = size + end, line
        running.update(memoryview(block)[end:])
        size += len(block)
    if cuts and start < size:
        cuts.append(Piece(start, size, first_line, size - start, running.hexdigest()))
    return Digest(running.hexdigest(), stamp, is_settled, size, cuts)


def _blocks(file: File) -> Iterable[bytes]:
    with file.open() as opened:
        stream = opened if file.is_local else io.BufferedReader(opened)
        for block in iter(partial(stream.read, min(_BLOCK_BYTES, stores.PIECE_BYTES)), b""):
            file.on_read(len(block))
            yield block


def _stamp(file: File) -> tuple[str | None, bool]:
    if not file.is_local:
        return file.version, file.version is not None
    with reading(file.name, file.path):
        stat = Path(file.path).stat()
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}", time.time() - stat.st_ctime > SETTLING_SECONDS

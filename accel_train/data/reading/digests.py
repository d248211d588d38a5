"""Takes the SHA-256 of data files, and remembers it for as long as they stay as they are."""

import hashlib
import posixpath
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from accel_train.console import track
from accel_train.data.cache_folder import cached_folder
from accel_train.data.reading.sources import Source
from accel_train.data.reading.stores import LOCAL, File, info_of, reading
from accel_train.files import Unwritable, fingerprint, read_json, write_json

SETTLING_SECONDS = 1
"""File times are coarse: a file changed this recently could change again and keep them."""


class Digest(NamedTuple):
    """A digest is a file's hash, with what shows whether it is still current."""

    sha256: str
    stamp: str | None
    """This is something cheap that changes with the content, as it was just before the file was read."""
    is_settled: bool
    """This tells whether the stamp alone can be trusted."""


def digest(source: Source, cache_dir: Path) -> str:
    """Returns a digest of a source's content, wherever that lies."""
    return combined(source, file_digests(source, cache_dir))


def combined(source: Source, digests: Mapping[File, Digest]) -> str:
    return fingerprint([(file.suffix, digests[file].sha256) for file in source.sides])


def file_digests(source: Source, cache_dir: Path) -> dict[File, Digest]:
    """Returns the digest of each of a source's files. A file is read only when its stamp is new."""
    files, memo, known = source.sides, None, {}
    with suppress(Unwritable, OSError, ValueError, TypeError):  # a memo that is missing or damaged is written again
        common = posixpath.commonpath([file.place for file in files])
        memo = cached_folder(cache_dir, "digests", common, source.name, lambda _: None) / "digests.json"
        known = {key: Digest(*values) for key, values in read_json(memo).items()}
    found = {file: _digest(file, known.get(file.key)) for file in track(files, f"Checking {source.name}", len(files))}
    updated = known | {file.key: each for file, each in found.items()}
    if memo and updated != known:
        with suppress(OSError):  # the cache is read-only, or was cleared meanwhile
            write_json(memo, updated)
    return found


def first_changed(files: Iterable[File], digests: Mapping[File, Digest]) -> File | None:
    """Returns the first file that is no longer what was digested."""
    return next(
        (file for file in files if _digest(_refreshed(file), digests[file]).sha256 != digests[file].sha256), None
    )


def _refreshed(file: File) -> File:
    """Returns the file with the version that its store gives now."""
    if file.fs is LOCAL:
        return file
    with reading(file.name, file.path):
        file.fs.invalidate_cache(file.path)
        return File.described(file.fs, file.path, info_of(file.fs, file.path))


def _digest(file: File, known: Digest | None) -> Digest:
    stamp, is_settled = _local_stamp(file) if file.fs is LOCAL else (file.version, file.version is not None)
    if known and known.is_settled and known.stamp == stamp:
        return known
    with file.open() as stream:
        return Digest(hashlib.file_digest(stream, "sha256").hexdigest(), stamp, is_settled)


def _local_stamp(file: File) -> tuple[str, bool]:
    with reading(file.name, file.path):
        stat = Path(file.path).stat()
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}", time.time() - stat.st_ctime > SETTLING_SECONDS

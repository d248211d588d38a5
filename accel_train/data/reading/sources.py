"""From an entry of `data.train` to the files that it stands for, and the digest of their content."""

import glob
import hashlib
import json
import os
import posixpath
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import fsspec
from fsspec import AbstractFileSystem

from accel_train.console import track
from accel_train.data.cache_folder import stored
from accel_train.data.reading import hub
from accel_train.errors import UserError, explained, suggest
from accel_train.files import Unwritable, fingerprint, read_json, write_json
from accel_train.urls import HUB_DATA, bare

BLOCK_BYTES = 8 << 20
SETTLING_SECONDS = 1
"""File times are coarse: a file changed this recently could change again and keep them."""

_LOCAL = fsspec.filesystem("file")
_VERSION_KEYS = ("ETag", "etag", "LastModified", "Last-Modified", "blob_id", "mtime")


@dataclass(frozen=True)
class File:
    fs: AbstractFileSystem
    path: str
    version: str | None = None
    """What a remote store changes along with the content."""

    @property
    def name(self) -> str:
        return self.path if self.fs is _LOCAL else self.place

    @property
    def place(self) -> str:
        """Its whole URL, however it was named."""
        return self.fs.unstrip_protocol(self.path)

    @property
    def suffix(self) -> str:
        """The only part of the name that bears on how the file is read: `.csv` for `A.CSV.gz`."""
        name = PurePosixPath(bare(self.path).lower())
        return name.with_suffix("").suffix if name.suffix in (".gz", ".bz2", ".xz", ".zst") else name.suffix

    @contextmanager
    def open(self) -> Iterator[Any]:
        with _reading(self.name), self.fs.open(self.path, "rb", block_size=BLOCK_BYTES) as stream:
            yield stream


@dataclass(frozen=True)
class Source:
    name: str
    """The entry as typed."""
    files: tuple[File, ...]


def find_source(entry: str, key: str) -> Source:
    """The files of one entry of the setting `key`, in order. A Hub data set is downloaded."""
    split = key.rpartition(".")[2]
    with _reading(f"{key}={entry}"):
        if HUB_DATA.fullmatch(entry):
            files = [File(_LOCAL, path) for path in hub.download(entry, split)]
        else:
            fs, path = fsspec.url_to_fs(entry) if "://" in entry else (_LOCAL, os.path.expanduser(entry))  # noqa: PTH111
            fs.invalidate_cache()
            matches = _matches(fs, path, folders_only=entry.endswith("/"))
            files = [file for match, info in matches for file in _walk(fs, match, info, split)]
    if not files:
        raise UserError(f"{key}={entry} matches no file. Check the path; hidden files in a folder do not count.")
    return Source(entry, tuple(dict.fromkeys(files)))  # `**` matches a folder, and then its files again.


def digest(source: Source, cache_dir: Path) -> str:
    """Changes with the content, wherever it lies. A file is read only when its stamp is new."""
    places = [file.place for file in source.files]
    memo = None
    with suppress(Unwritable):
        memo = stored(cache_dir, "digests", posixpath.commonpath(places), source.name, lambda _: None) / "digests.json"
    known = {}
    with suppress(OSError, ValueError):
        known = read_json(memo) if memo else {}
    before = dict(known)
    for file, place in track(zip(source.files, places, strict=True), f"Checking {source.name}", len(places)):
        stamp = _stamp(file)
        if stamp is None or known.get(place, {}).get("stamp") != stamp:
            with file.open() as stream:
                known[place] = {"stamp": stamp, "sha256": hashlib.file_digest(stream, "sha256").hexdigest()}
    if memo and known != before:
        with suppress(OSError):  # the cache is read-only, or was cleared meanwhile
            write_json(memo, known)
    return fingerprint(
        [(file.suffix, known[place]["sha256"]) for file, place in zip(source.files, places, strict=True)]
    )


def _stamp(file: File) -> str | None:
    """Something cheap that changes whenever the content does, if there is any such thing."""
    if file.fs is not _LOCAL:
        return file.version
    with _reading(file.name):
        stat = Path(file.path).stat()
    settled = time.time() - stat.st_ctime > SETTLING_SECONDS
    return f"{stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}" if settled else None


def _matches(fs: AbstractFileSystem, pattern: str, folders_only: bool) -> list[tuple[str, dict[str, Any]]]:
    """The path itself if it exists, or else what it matches as a glob."""
    if fs is _LOCAL:  # fsspec's glob follows no links, and takes the working directory for part of the pattern.
        paths = [pattern] if os.path.lexists(pattern) else glob.glob(pattern, recursive=True)  # noqa: PTH207
        return [(path, fs.info(path)) for path in sorted(paths)]
    try:
        return [(pattern, fs.info(pattern))]
    except FileNotFoundError:
        found = fs.glob(pattern, detail=True) if glob.has_magic(pattern) else {}
    visible = (path for path in sorted(found) if path.count("/.") <= pattern.count("/."))
    return [(path, found[path]) for path in visible if found[path]["type"] == "directory" or not folders_only]


def _walk(fs: AbstractFileSystem, path: str, info: dict[str, Any], split: str) -> Iterator[File]:
    if info.get("islink"):
        info = fs.info(path)
    if info["type"] == "file":
        marks = [str(info[key]) for key in _VERSION_KEYS if info.get(key)]
        yield File(fs, path, " ".join([str(info["size"]), *marks]) if marks else None)
        return
    if info["type"] != "directory":
        raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save the data to a file.")
    # S3 consoles mark a folder with an empty key that ends in a slash, and so has no base name.
    children = {posixpath.basename(child["name"]): child for child in fs.ls(path, detail=True)}
    for name in _data_in(fs, path, sorted(name for name in children if name and name[0] != "."), split):
        child = posixpath.join(path, name)
        yield from _walk(fs, child, children.get(name) or fs.info(child), split)


def _data_in(fs: AbstractFileSystem, folder: str, names: list[str], split: str) -> list[str]:
    """All of `names`, unless `datasets` saved the folder and listed its data."""
    if "dataset_dict.json" in names:
        splits = json.loads(fs.cat_file(posixpath.join(folder, "dataset_dict.json")))["splits"]
        if split not in splits:
            paths = [posixpath.join(folder, each) for each in splits]
            raise UserError(f"{folder} has no split named {split}. {suggest(split, paths)}")
        return [split]
    if "state.json" in names and "dataset_info.json" in names:
        state = json.loads(fs.cat_file(posixpath.join(folder, "state.json")))
        return [shard["filename"] for shard in state["_data_files"]]
    return names


def _reading(name: str) -> AbstractContextManager[None]:
    access = "the address, the connection, your credentials" if "://" in name else "the path, its permissions"
    return explained(f"{name} cannot be read", f"Check {access}, and that the data is whole.")

"""The cache folder holds entries that are built once, found by key, checked, listed and cleared."""

import hashlib
import inspect
import json
import os
import re
import shutil
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

from filelock import FileLock, Timeout

from accel_train.console import say
from accel_train.files import Unwritable, built_once, fingerprint, read_json, write_json
from accel_train.urls import redacted

Kind = Literal["tokens", "tokenizers", "surveys", "facts", "digests", "synthetic", "compiled"]
"""These are the cache's subfolders. `surveys` holds the scans of sources."""
SAMPLES, SAMPLE_BYTES = 32, 1 << 14

_FORMAT = 2
"""This is part of every entry's name. Raise it when the label changes its layout."""
_LABEL = "entry.json"
_NAME = re.compile(r"[0-9a-f]{32}|\.([0-9a-f]{32})\.draft")
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


def cached_folder(cache: Path, kind: Kind, key: object, origin: str, build: Callable[[Path], object]) -> Path:
    """Returns an entry's folder, which `build` fills unless it is intact. Open its files at once: it may be cleared."""
    folder = verified_folder(cache / kind / fingerprint([_FORMAT, key]), redacted(origin), build)
    with suppress(OSError):  # a cache that is shared read-only still serves
        os.utime(folder)
    return folder


def cached_json(cache: Path, key: object, origin: str, find: Callable[[], object]) -> Any:
    """Returns what `find` gives, through JSON. It is called once or, where the cache cannot be written, each time."""
    try:
        folder = cached_folder(cache, "facts", key, origin, lambda draft: write_json(draft / "facts.json", find()))
    except Unwritable:
        return json.loads(json.dumps(find()))
    return read_json(folder / "facts.json")


def verified_folder(folder: Path, origin: str, build: Callable[[Path], object]) -> Path:
    """Returns `folder`, which is built if it is missing, and again if its files are not as `build` wrote them."""

    def labelled(draft: Path) -> None:
        write_json(draft / _LABEL, {"origin": origin})
        build(draft)
        paths = [path for path in draft.rglob("*") if path.is_file() and path != draft / _LABEL]
        checksums = {str(path.relative_to(draft)): Checksum.of(path) for path in paths}
        write_json(draft / _LABEL, {"origin": origin, "files": checksums})

    if os.path.isdir(folder) and not _is_intact(folder):  # noqa: PTH112 (`Path.is_dir` raises where access is denied)
        _discard(folder)
    return built_once(folder, labelled)


def code_key(thing: object) -> object:
    """Describes a class or a function for a cache's key, by its name and its source files outside this package."""
    if isinstance(thing, partial):
        keywords = {name: code_key(value) for name, value in thing.keywords.items()}
        return [*map(code_key, (thing.func, *thing.args)), keywords]
    if not callable(thing):
        return repr(thing)
    if not hasattr(thing, "__qualname__"):  # an object that can be called
        return [code_key(type(thing)), repr(getattr(thing, "__dict__", thing))]
    return [thing.__qualname__, *filter(None, map(_source_digest, getattr(thing, "__mro__", [thing])))]


@dataclass(frozen=True)
class CacheEntry:
    """This is one folder of the cache, as `accel-train cache` lists it."""

    folder: Path
    key: str
    origin: str
    size: int
    last_use: float

    @property
    def kind(self) -> str:
        return self.folder.parent.name

    @property
    def is_whole(self) -> bool:
        """Tells whether it is finished. If not, it is being built, or its builder was killed."""
        return self.folder.name == self.key

    def remove(self) -> bool:
        """Removes the entry unless it is being built, and tells whether it did."""
        try:
            with FileLock(self.folder.with_name(f".{self.key}.lock"), blocking=False), suppress(FileNotFoundError):
                if self.is_whole:
                    _remove(self.folder)
                else:
                    shutil.rmtree(self.folder)
        except Timeout:
            return False
        return True


def list_entries(cache: Path) -> Iterator[CacheEntry]:
    """Yields only the entries that `cached_folder` made, as the folder may hold other things too."""
    for kind in get_args(Kind):
        for label in (cache / kind).glob(f"*/{_LABEL}"):
            folder = label.parent
            if (name := _NAME.fullmatch(folder.name)) and not folder.is_symlink():
                with suppress(FileNotFoundError):  # a builder or another cleaner got there first
                    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                    yield CacheEntry(folder, name[1] or name[0], _origin(label), size, folder.stat().st_mtime)


class Checksum(NamedTuple):
    """A checksum shows whether a file of the cache is still as it was written."""

    size: int
    mtime_ns: int
    sampled: int
    """This CRC of a few blocks is read at every use. It finds what a crash zeroes, which leaves mtime as it was."""
    whole: int
    """This CRC of the whole file is read only once the file has another mtime, as a copy has too."""

    @classmethod
    def of(cls, path: Path) -> Self:
        """Dates the file back to a whole second: a write within the same tick then shows, and `tar` keeps the time."""
        second = int(path.stat().st_mtime) - 2
        with suppress(OSError):  # some mounts have no times to set
            os.utime(path, (second, second))
        stat = path.stat()
        return cls(stat.st_size, stat.st_mtime_ns, _sampled_crc(path, stat.st_size), _crc(path))

    def confirmed(self, path: Path, *, in_full: bool) -> Self | None:
        """Returns this checksum with the file's present mtime, or None if the file differs."""
        stat = path.stat()
        if stat.st_size != self.size or _sampled_crc(path, self.size) != self.sampled:
            return None
        if stat.st_mtime_ns == self.mtime_ns or not in_full:
            return self
        return self._replace(mtime_ns=stat.st_mtime_ns) if _crc(path) == self.whole else None


def _is_intact(folder: Path) -> bool:
    # Where the result of a full read cannot be noted, it would be repeated at every start.
    in_full = os.access(folder, os.W_OK)
    try:
        label = read_json(folder / _LABEL)
        noted = {name: Checksum(*values) for name, values in label["files"].items()}
        found = {name: checksum.confirmed(folder / name, in_full=in_full) for name, checksum in noted.items()}
    except _UNREADABLE:
        return False
    if None in found.values():
        return False
    if found != noted:
        with suppress(OSError):
            write_json(folder / _LABEL, label | {"files": found})
    return True


def _discard(folder: Path) -> None:
    try:
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if folder.is_dir() and not _is_intact(folder):  # another process may have rebuilt it meanwhile
                _remove(folder)
                say(f"The cache entry {folder} is damaged, so it is built again.")
    except OSError as error:
        raise Unwritable(
            f"The cache entry {folder} is damaged, and cannot be replaced: {error.strerror}. {Unwritable.REMEDY}"
        ) from None


def _remove(folder: Path) -> None:
    """Renames a folder before deleting it, so that a kill leaves no half of it under its own name."""
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(folder.rename(draft))


def _origin(label: Path) -> str:
    try:
        return redacted(read_json(label)["origin"])
    except _UNREADABLE:
        return "unknown, damaged"


def _sampled_crc(path: Path, size: int) -> int:
    """Returns the CRC of evenly spread blocks, the first and the last among them. They cover all of a small file."""
    last = max(0, size - SAMPLE_BYTES)
    starts = sorted({last * number // (SAMPLES - 1) for number in range(SAMPLES)})
    with path.open("rb") as file:
        return zlib.crc32(b"".join(os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts))


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, 1 << 20), b""):
            crc = zlib.crc32(block, crc)
    return crc


def _source_digest(thing: type) -> str | None:
    module = getattr(thing, "__module__", None) or "builtins"
    if module.partition(".")[0] in {"accel_train", *sys.stdlib_module_names}:
        return None
    with suppress(OSError, TypeError):  # a notebook keeps the source of its functions, but not of its classes
        file = getattr(sys.modules.get(module), "__file__", None)
        return hashlib.sha256(Path(file).read_bytes() if file else inspect.getsource(thing).encode()).hexdigest()
    return None

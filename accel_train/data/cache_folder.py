"""The cache folder holds entries that are built once, found by key, checked, listed and cleared."""

import fcntl
import hashlib
import inspect
import json
import os
import re
import shutil
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

from filelock import FileLock, Timeout

from accel_train.console import say
from accel_train.files import Unwritable, built_once, fingerprint, read_json, write_json
from accel_train.urls import redacted

Kind = Literal["tokens", "shards", "tokenizers", "surveys", "facts", "digests", "downloads", "synthetic", "compiled"]
"""These are the cache's subfolders. An entry of `tokens` is an index into `shards`."""
SAMPLES, SAMPLE_BYTES = 32, 1 << 14
SAMPLED_ENTRIES = 32
"""Of many entries that are checked together, this many are read in part. The others' sizes and times have to do."""

_FORMAT = 2
"""This is part of every entry's name. Raise it when the label changes its layout."""
_LABEL = "entry.json"
_PARTS = "parts.json"
_NAME = re.compile(r"[0-9a-f]{32}|\.([0-9a-f]{32})\.draft")
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


def entry_folder(cache: Path, kind: Kind, key: object) -> Path:
    """Returns where an entry is, or will be."""
    return cache / kind / fingerprint([_FORMAT, key])


def cached_folder(cache: Path, kind: Kind, key: object, origin: str, build: Callable[[Path], object]) -> Path:
    """Returns an entry's folder, which `build` fills unless it is intact. Open its files at once: it may be cleared."""
    folder = verified_folder(entry_folder(cache, kind, key), redacted(origin), build)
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

    absent([folder])
    return built_once(folder, labelled)


def absent(folders: Sequence[Path]) -> set[Path]:
    """Returns the entries that have to be built. Those that are damaged are removed."""
    stride, found = 1 + len(folders) // SAMPLED_ENTRIES, set()
    for number, folder in enumerate(folders):
        if not is_built(folder):
            found.add(folder)
        elif not _is_intact(folder, sampled=number % stride == 0):
            _discard(folder)
            found.add(folder)
    return found


def is_built(folder: Path) -> bool:
    return os.path.isdir(folder)  # noqa: PTH112 (`Path.is_dir` raises where access is denied)


def is_being_built(folder: Path) -> bool:
    try:
        with FileLock(folder.with_name(f".{folder.name}.lock"), blocking=False):
            return False
    except OSError as error:  # any other than a timeout is for the build to explain
        return isinstance(error, Timeout)


def note_parts(draft: Path, parts: Iterable[Path], *, needed: bool) -> None:
    """Notes the entries that one is made of, which count as used whenever it is. It may be whole only with them."""
    write_json(draft / _PARTS, {"needed": needed, "parts": [f"{part.parent.name}/{part.name}" for part in parts]})


def hold(folder: Path, user: object) -> None:
    """Keeps `cache clear` from an entry and its parts for as long as `user` lives."""
    descriptor = os.open(folder / _PARTS, os.O_RDONLY)
    weakref.finalize(user, os.close, descriptor)
    with suppress(OSError):  # a disk without locks
        fcntl.flock(descriptor, fcntl.LOCK_SH)


def sampled_bytes(path: Path, size: int, blocks: int, block_bytes: int) -> bytes:
    """Returns evenly spread blocks, the first and the last among them. They cover all of a small file."""
    last = max(0, size - block_bytes)
    starts = sorted({last * number // (blocks - 1) for number in range(blocks)})
    with path.open("rb") as file:
        return b"".join(os.pread(file.fileno(), block_bytes, start) for start in starts)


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
    is_held: bool = False
    """This tells whether a run is reading it."""

    @property
    def kind(self) -> str:
        return self.folder.parent.name

    @property
    def is_whole(self) -> bool:
        """Tells whether it is finished. If not, it is being built, or its builder was killed."""
        return self.folder.name == self.key

    def remove(self) -> bool:
        """Removes the entry unless it is being built or read, and tells whether it did."""
        if self.is_held:
            return False
        try:
            with FileLock(self.folder.with_name(f".{self.key}.lock"), blocking=False), suppress(FileNotFoundError):
                if self.is_whole:
                    _remove(self.folder)
                else:
                    shutil.rmtree(self.folder)
        except Timeout:
            return False
        return True


def list_entries(cache: Path) -> list[CacheEntry]:
    """Returns only the entries that `cached_folder` made, as the folder may hold other things too."""
    entries = {entry.folder: entry for entry in _entries(cache)}
    for whole in list(entries.values()):
        with suppress(*_UNREADABLE):
            parts, is_held = _parts(whole.folder)[0], _is_held(whole.folder)
            for part in filter(None, map(entries.get, [whole.folder, *parts])):
                last_use = max(part.last_use, whole.last_use)
                entries[part.folder] = replace(part, last_use=last_use, is_held=part.is_held or is_held)
    return list(entries.values())


def _entries(cache: Path) -> Iterator[CacheEntry]:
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

    def confirmed(self, path: Path, *, sampled: bool, in_full: bool) -> Self | None:
        """Returns this checksum with the file's present mtime, or None if the file differs."""
        stat = path.stat()
        if stat.st_size != self.size or (sampled and _sampled_crc(path, self.size) != self.sampled):
            return None
        if stat.st_mtime_ns == self.mtime_ns or not in_full:
            return self
        return self._replace(mtime_ns=stat.st_mtime_ns) if _crc(path) == self.whole else None


def _is_intact(folder: Path, *, sampled: bool = True) -> bool:
    # Where the result of a full read cannot be noted, it would be repeated at every start.
    in_full = os.access(folder, os.W_OK)
    try:
        label = read_json(folder / _LABEL)
        noted = {name: Checksum(*values) for name, values in label["files"].items()}
        found = {name: each.confirmed(folder / name, sampled=sampled, in_full=in_full) for name, each in noted.items()}
        parts, are_needed = _parts(folder) if _PARTS in noted else ([], False)
    except _UNREADABLE:
        return False
    if None in found.values() or (are_needed and absent(parts)):
        return False
    if found != noted:
        with suppress(OSError):
            write_json(folder / _LABEL, label | {"files": found})
    return True


def _parts(folder: Path) -> tuple[list[Path], bool]:
    noted, cache = read_json(folder / _PARTS), folder.parent.parent
    return [cache / name for name in noted["parts"]], noted["needed"]


def _is_held(folder: Path) -> bool:
    with (folder / _PARTS).open("r+b") as file:  # NFS locks only what is open for writing
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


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
    return zlib.crc32(sampled_bytes(path, size, SAMPLES, SAMPLE_BYTES))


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

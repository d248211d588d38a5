"""The cache folder: entries that are built once, found by key, listed and cleared."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from filelock import FileLock, Timeout

from accel_train.console import say
from accel_train.data.checksums import Checksum
from accel_train.files import Unwritable, built_once, fingerprint, read_json, write_json
from accel_train.urls import redacted

Kind = Literal["tokens", "tokenizers", "surveys", "facts", "digests", "synthetic"]

_FORMAT = 2
"""Part of every entry's name. Raise it when the label changes its layout."""
_LABEL = "entry.json"
_NAME = re.compile(r"[0-9a-f]{32}|\.([0-9a-f]{32})\.draft")
_UNREADABLE = (OSError, ValueError, LookupError, TypeError)


def stored(cache: Path, kind: Kind, key: object, origin: str, build: Callable[[Path], object]) -> Path:
    """The entry's folder, filled by `build` unless it is intact. Open its files at once: it may be cleared later."""
    folder = kept_intact(cache / kind / fingerprint([_FORMAT, key]), redacted(origin), build)
    with suppress(OSError):  # a cache that is shared read-only still serves
        os.utime(folder)
    return folder


def kept_intact(folder: Path, origin: str, build: Callable[[Path], object]) -> Path:
    """`folder`, built if it is missing, and again if its files are no longer as `build` wrote them."""

    def labelled(draft: Path) -> None:
        write_json(draft / _LABEL, {"origin": origin})
        build(draft)
        paths = [path for path in draft.rglob("*") if path.is_file() and path != draft / _LABEL]
        checksums = {str(path.relative_to(draft)): Checksum.of(path) for path in paths}
        write_json(draft / _LABEL, {"origin": origin, "files": checksums})

    if os.path.isdir(folder) and not _is_intact(folder):  # noqa: PTH112 (`Path.is_dir` raises where access is denied)
        _discard(folder)
    return built_once(folder, labelled)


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
            f"The cache entry {folder} is damaged, and cannot be replaced: {error.strerror}. "
            "Give another data.cache_dir, or have its owner run `accel-train prepare` with these settings."
        ) from None


def _remove(folder: Path) -> None:
    """It is renamed first, so that a kill leaves no half of it under its own name."""
    draft = folder.with_name(f".{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.rmtree(folder.rename(draft))


@dataclass(frozen=True)
class Entry:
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
        """If not, it is being built, or its builder was killed."""
        return self.folder.name == self.key

    def remove(self) -> bool:
        """Unless it is being built."""
        try:
            with FileLock(self.folder.with_name(f".{self.key}.lock"), blocking=False), suppress(FileNotFoundError):
                if self.is_whole:
                    _remove(self.folder)
                else:
                    shutil.rmtree(self.folder)
        except Timeout:
            return False
        return True


def entries(cache: Path) -> Iterator[Entry]:
    """Only what `stored` made, as the folder may hold other things too."""
    for kind in get_args(Kind):
        for label in (cache / kind).glob(f"*/{_LABEL}"):
            folder = label.parent
            if (name := _NAME.fullmatch(folder.name)) and not folder.is_symlink():
                with suppress(FileNotFoundError):  # a builder or another cleaner got there first
                    size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
                    yield Entry(folder, name[1] or name[0], _origin(label), size, folder.stat().st_mtime)


def _origin(label: Path) -> str:
    try:
        return redacted(read_json(label)["origin"])
    except _UNREADABLE:
        return "unknown, damaged"


def remembered(cache: Path, key: object, origin: str, find: Callable[[], object]) -> Any:
    """What `find` gives, through JSON. It is called once or, where the cache cannot be written, each time."""
    try:
        folder = stored(cache, "facts", key, origin, lambda draft: write_json(draft / "facts.json", find()))
    except Unwritable:
        return json.loads(json.dumps(find()))
    return read_json(folder / "facts.json")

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

from accel_train.files import Unwritable, built_once, fingerprint, read_json, write_json

Kind = Literal["tokens", "tokenizers", "surveys", "facts", "digests", "synthetic"]

_LABEL = "entry.json"
_NAME = re.compile(r"[0-9a-f]{32}|\.([0-9a-f]{32})\.draft")


def stored(cache: Path, kind: Kind, key: object, origin: str, build: Callable[[Path], object]) -> Path:
    """The entry's folder, filled by `build` unless it exists. Open its files at once: it may be cleared later."""

    def labelled(draft: Path) -> None:
        write_json(draft / _LABEL, {"origin": origin})
        build(draft)

    folder = built_once(cache / kind / fingerprint(key), labelled)
    with suppress(OSError):  # a cache that is shared read-only still serves
        os.utime(folder)
    return folder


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
        draft = self.folder.with_name(f".{self.key}.draft")
        try:
            with FileLock(self.folder.with_name(f".{self.key}.lock"), blocking=False), suppress(FileNotFoundError):
                if self.is_whole:  # renamed first, so that a kill leaves no half of it under its own name
                    shutil.rmtree(draft, ignore_errors=True)
                    self.folder.rename(draft)
                shutil.rmtree(draft)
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
                    yield Entry(folder, name[1] or name[0], read_json(label)["origin"], size, folder.stat().st_mtime)


def remembered(cache: Path, key: object, origin: str, find: Callable[[], object]) -> Any:
    """What `find` gives, through JSON. It is called once or, where the cache cannot be written, each time."""
    try:
        folder = stored(cache, "facts", key, origin, lambda draft: write_json(draft / "facts.json", find()))
    except Unwritable:
        return json.loads(json.dumps(find()))
    return read_json(folder / "facts.json")

"""From an entry of `data.train` to the files that it stands for, and their digest."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from accel_train.errors import UserError
from accel_train.files import fingerprint


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]


def find_source(entry: str, key: str) -> Source:
    path = Path(entry).expanduser()
    files = tuple(each for each in (path, *sorted(path.rglob("[!.]*"))) if each.is_file())
    if not files:
        raise UserError(f"{key}={entry} matches no file. Check the path.")
    return Source(entry, files)


def digest(source: Source, cache_dir: Path) -> str:
    return fingerprint([hashlib.sha256(file.read_bytes()).hexdigest() for file in source.files])

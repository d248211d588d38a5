"""Writes that a kill cannot leave half done, and the files that ship with the package."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

_PACKAGE = Path(__file__).parent


def shipped(folder: str) -> dict[str, Path]:
    """The YAML files of a top-level folder by name: inside the package in a wheel, beside it in a checkout."""
    root = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent
    return {path.stem: path for path in sorted((root / folder).glob("*.yaml"))}


def fingerprint(value: Any) -> str:
    """A digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    """Replaces `path` at one stroke."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(text, "utf-8")
    sync(draft)
    draft.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a draft folder that becomes `path` once it is whole and on disk. The caller is the only writer."""
    draft = path.with_name(f".{path.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for each in [*draft.rglob("*"), draft]:
            sync(each)
        draft.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def built_once(path: Path, build: Callable[[Path], object]) -> Path:
    """The folder `path`, filled by `build` unless it exists. Of several processes, one builds and the rest wait."""
    if not path.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.is_dir():
                with new_folder(path) as draft:
                    build(draft)
    return path


def unused(path: Path) -> Path:
    """The first of `<path>-1`, `<path>-2`, … that does not exist."""
    return next(each for number in count(1) if not (each := path.with_name(f"{path.name}-{number}")).exists())


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

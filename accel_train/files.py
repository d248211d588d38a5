"""Writes files so that a kill cannot leave them half done, and finds those that ship with the package."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from accel_train.errors import UserError

_PACKAGE = Path(__file__).parent


class Unwritable(UserError):
    """The cache cannot take a new entry. What is quick to find again can do without one."""

    REMEDY = "Give another data.cache_dir, or have its owner run `accel-train prepare` with these settings."


def shipped(folder: str) -> dict[str, Path]:
    """Returns a top-level folder's YAML files by name. It is inside the package in a wheel, beside it in a checkout."""
    root = _PACKAGE / "_shipped" if (_PACKAGE / "_shipped").is_dir() else _PACKAGE.parent
    return {path.stem: path for path in sorted((root / folder).glob("*.yaml"))}


def expanded(path: str | os.PathLike[str]) -> Path:
    """Replaces `~` with the home folder. `Path.expanduser` would raise for a `~name` that is nobody's."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def fingerprint(value: Any) -> str:
    """Returns a digest of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_bytes(path: Path, content: bytes) -> None:
    """Replaces `path` atomically."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(content)
        with suppress(OSError):  # a file that its owner has made private stays so
            shutil.copymode(path, draft)
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_output(path: Path, text: str) -> None:
    """Writes a file that the user has named. A link is followed, and a pipe or a device is written into."""
    if is_stream(path):
        with path.open("a", encoding="utf-8") as stream:
            stream.write(text)
    else:
        write_text(path.resolve(), text)


def is_stream(path: Path) -> bool:
    """Tells whether a path is a pipe or a device. `/dev/stdout` is one even when the shell has sent it to a file."""
    return path.is_fifo() or path.is_char_device() or path.parent in (Path("/dev"), Path("/dev/fd"))


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a draft folder that becomes `path` once it is whole and on disk. The caller is the only writer."""
    draft = path.with_name(f".{path.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    usual = draft.stat().st_mode
    try:
        yield draft
        follow_umask(draft, usual)
        for each in [*draft.rglob("*"), draft]:
            sync(each)
        draft.rename(path)
        sync(path.parent)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def follow_umask(folder: Path, usual: int) -> None:
    """Gives all in `folder` the permissions that follow from `usual`, the mode that a new folder gets there.

    Safetensors writes through a temporary file, which only its owner can read, and a copy keeps its source's mode.
    """
    for path in [folder, *folder.rglob("*")]:
        if not path.is_symlink():
            with suppress(OSError):  # some mounts have no permissions to set
                path.chmod(usual if path.is_dir() else usual & 0o666)


def built_once(path: Path, build: Callable[[Path], object]) -> Path:
    """Returns the folder `path`, which `build` fills if it is missing. One process builds, and any others wait."""
    with ExitStack() as held:
        try:
            if not path.is_dir():
                path.parent.mkdir(parents=True, exist_ok=True)
                held.enter_context(FileLock(path.with_name(f".{path.name}.lock")))
            if path.is_dir():
                return path
            draft = held.enter_context(new_folder(path))
        except OSError as error:
            raise Unwritable(
                f"The cache lacks an entry, and {path.parent} cannot be written: {error.strerror}. {Unwritable.REMEDY}"
            ) from None
        build(draft)
    return path


def unused(path: Path) -> Path:
    """Returns the first of `<path>-1`, `<path>-2`, … that does not exist."""
    return next(each for number in count(1) if not (each := path.with_name(f"{path.name}-{number}")).exists())


def sync(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

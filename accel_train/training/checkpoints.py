"""The checkpoints of a run, as folders: found, verified, sealed and pruned. What is in them is the saver's."""

import hashlib
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from accel_train.console import warn
from accel_train.errors import UserError
from accel_train.files import new_folder, read_json, unused, write_json

FORMAT = 1
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)")


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        """By number, since `step-1000000` sorts before `step-999000` as text."""
        return sorted(int(match[1]) for path in self.folder.glob("step-*") if (match := _NAME.fullmatch(path.name)))

    def newest_whole(self) -> Path | None:
        """Damaged ones that are newer are moved to `damaged/`, so that their steps can be saved again."""
        for path in map(self.path, reversed(self.steps())):
            if (fault := damage(path)) is None:
                return path
            (self.folder / "damaged").mkdir(exist_ok=True)
            aside = path.rename(unused(self.folder / "damaged" / path.name))
            warn(f"The checkpoint {path.name} is passed over, and kept as {aside}: {fault}.")
        return None

    @contextmanager
    def writing(self, step: int, state: dict[str, Any]) -> Iterator[Path]:
        """Yields a folder to fill. It gets a manifest, and its name, only once it is whole."""
        with new_folder(self.path(step)) as draft:
            yield draft
            files = {path.relative_to(draft).as_posix(): _digest(path) for path in draft.rglob("*") if path.is_file()}
            write_json(draft / MANIFEST, {"format": FORMAT, "files": files, "state": state})

    def prune(self, keep: int | None, protected: Collection[int | None]) -> None:
        steps = self.steps()
        for step in steps[: 0 if keep is None else max(0, len(steps) - keep)]:
            if step not in protected:
                self.discard(step)
        for leftover in self.folder.glob(".step-*"):  # of a run that was killed while it saved or pruned
            shutil.rmtree(leftover)

    def discard(self, step: int) -> None:
        """Renames it first, so that a kill leaves no half checkpoint."""
        shutil.rmtree(self.path(step).rename(unused(self.folder / f".step-{step}")))


def saved_state(checkpoint: Path) -> dict[str, Any]:
    return read_json(checkpoint / MANIFEST)["state"]


def damage(checkpoint: Path) -> str | None:
    """What is wrong with it, if anything."""
    try:
        manifest = read_json(checkpoint / MANIFEST)
        if manifest["format"] > FORMAT:
            raise UserError(f"{checkpoint} was written by a newer accel-train. Upgrade to open it.")
        changed = [name for name, digest in manifest["files"].items() if _digest(checkpoint / name) != digest]
    except FileNotFoundError as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError):
        return f"its {MANIFEST} cannot be read"
    return f"{changed[0]} is not as it was written" if changed else None


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

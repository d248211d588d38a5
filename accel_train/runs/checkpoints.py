"""Finds, verifies, commits and prunes a run's checkpoints, and defines the state that each holds besides tensors."""

import re
import shlex
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from accel_train.config.identity import Identity
from accel_train.console import warn
from accel_train.errors import UserError
from accel_train.files import file_digest, follow_umask, read_json, sync, unused, write_json

FORMAT = 1
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)")


class Totals(BaseModel):
    """These are sums over consecutive steps and all ranks."""

    steps: int = 0
    loss: float = 0.0
    weight: float = 0.0
    tokens: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0
    """This part of `seconds` was spent waiting for data."""
    counts: dict[str, Any] = {}
    """Each of the task's counts is a number, or nested lists of them."""


class Best(BaseModel):
    """This validation has been the best so far."""

    step: int
    value: float


class LossScale(BaseModel):
    """In fp16 all backends follow this one rule, so each skips the same steps and resumes another's checkpoint."""

    value: float = 2.0**16
    steps_since_overflow: int = 0

    def update(self, overflowed: bool) -> None:
        self.steps_since_overflow = 0 if overflowed else self.steps_since_overflow + 1
        if overflowed:
            self.value /= 2
        elif self.steps_since_overflow % 2000 == 0:
            self.value *= 2


class TrainState(BaseModel):
    """A run must remember this besides its tensors. It is saved with each checkpoint, as JSON."""

    identity: Identity
    step: int = 0
    stage: str = ""
    unvalidated: bool = False
    """A validation was due at this step and was interrupted, so a resumed run begins with it."""
    warmup_horizon: int | None = None
    """`schedule.warmup` is a share of this many steps. An extended run keeps its parent's."""
    cooldown_after: int | None = None
    """The run's rate begins its final fall after this step, if its schedule holds the rate until then."""
    extends_from: int | None = None
    """This is the last step that a longer run would share with this one."""
    tokens: int = 0
    unlogged: Totals = Totals()
    """It sums the steps since the last line of metrics, so that resuming changes no line."""
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    best: Best | None = None
    unimproved: int = 0
    """This many validations in a row have not improved on `best`."""
    loss_scale: LossScale = LossScale()
    precision: str | None = None
    onednn: bool = False
    """It is measured at the start and kept, since the two libraries round differently."""
    router_loss: tuple[float, int] | None = None
    """A mixture of experts keeps the `RouterLoss` that it began with. One that began in release 0.1 has none."""


class Checkpoints:
    """Manages the folders of a run's checkpoints, without reading their tensors."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.damaged = folder, folder / "damaged"

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        """Sorts them by number, since `step-1000000` sorts before `step-999000` as text."""
        return sorted(int(match[1]) for path in self.folder.glob("step-*") if (match := _NAME.fullmatch(path.name)))

    def newest_whole(self) -> Path | None:
        """Returns it, if any, and then moves damaged newer ones aside, so that their steps can be saved again."""
        faults = dict[Path, str]()
        for path in map(self.path, reversed(self.steps())):
            if (fault := find_damage(path)) is None:
                self._pass_over(faults)
                return path
            faults[path] = fault
        return None

    def _pass_over(self, faults: dict[Path, str]) -> None:
        for path, fault in faults.items():
            self.damaged.mkdir(exist_ok=True)
            aside = path.rename(unused(self.damaged / path.name))
            warn(f"The checkpoint {path.name} is passed over, and kept as {aside}: {fault}.")

    def draft(self, step: int) -> Path:
        """Returns where a checkpoint is written, until it is committed."""
        return self.folder / f".step-{step}.draft"

    @contextmanager
    def committing(self, step: int, state: dict[str, Any]) -> Iterator[dict[str, str]]:
        """Yields a dict for the digests that are known. Then the draft gets its manifest and, last, its name."""
        draft, digests = self.draft(step), dict[str, str]()
        try:
            yield digests
            files = {path.relative_to(draft).as_posix(): path for path in draft.rglob("*") if path.is_file()}
            digests |= {name: synced_digest(path) for name, path in files.items() if name not in digests}
            write_json(draft / MANIFEST, {"format": FORMAT, "files": digests, "state": state})
            follow_umask(draft, draft.stat().st_mode)
            sync(draft)
            draft.rename(self.path(step))
            sync(self.folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def restate(self, state: TrainState) -> None:
        """Replaces the state in its step's checkpoint, after a validation. The tensors are the same."""
        manifest = self.path(state.step) / MANIFEST
        write_json(manifest, read_json(manifest) | {"state": state.model_dump()})

    def prune(self, keep: int | None, protected: Collection[int | None]) -> None:
        steps = self.steps()
        for step in steps[: 0 if keep is None else max(0, len(steps) - keep)]:
            if step not in protected:
                self.discard(step)

    def clear_leftovers(self) -> None:
        """Removes those of a run that ended while it saved or pruned."""
        for leftover in self.folder.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)

    def discard(self, step: int) -> None:
        """Renames it first, so that a kill leaves no half checkpoint."""
        shutil.rmtree(self.path(step).rename(unused(self.folder / f".step-{step}")))


def saved_state(checkpoint: Path) -> TrainState:
    return TrainState(**read_json(checkpoint / MANIFEST)["state"])


def find_damage(checkpoint: Path) -> str | None:
    """Says what is wrong with it, if anything is."""
    try:
        manifest = read_json(checkpoint / MANIFEST)
        if manifest["format"] > FORMAT:
            raise UserError(f"{checkpoint} was written by a newer accel-train. Upgrade to open it.")
        TrainState(**manifest["state"])
        changed = [name for name, digest in manifest["files"].items() if file_digest(checkpoint / name) != digest]
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError) as error:
        return f"{Path(error.filename).name} is missing"
    except (ValueError, KeyError, TypeError):
        return f"its {MANIFEST} cannot be read"
    return f"{changed[0]} is not as it was written" if changed else None


def require_best(checkpoints: Checkpoints, step: int) -> Path:
    """Returns the best checkpoint. No other may stand in for it unasked."""
    path, run = checkpoints.path(step), shlex.quote(str(checkpoints.folder.parent))
    if fault := find_damage(path) if path.exists() else "it is gone":
        raise UserError(
            f"The best checkpoint, {path}, cannot become the final model: {fault}. Restore it, and run the same "
            f"command. Or take the last weights with `accel-train export {run} FOLDER --checkpoint last`, "
            "or add resume=restart to train again."
        )
    return path


def synced_digest(path: Path) -> str:
    sync(path)
    return file_digest(path)

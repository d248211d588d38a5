"""A run's folder: what is in it, who may write to it, and whether a run may go on in it."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from accel_train.config.identity import Identity, differences
from accel_train.console import say
from accel_train.errors import UserError
from accel_train.files import read_json, unused, write_json
from accel_train.storage.checkpoints import Checkpoints
from accel_train.storage.journal import Journal

FORMAT = 1
SETTINGS_FILE = "accel_train.yaml"
"""Beside all saved weights, so that their folder alone is enough for `generate` and `eval`."""
_CONTENTS = ("checkpoints", "model", "adapter", "metrics.jsonl", "samples.jsonl", "config.yaml", "run.json")
_OF_TRACKERS = ("tensorboard", "wandb")


class _Foreign(UserError):
    pass


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.model, self.adapter = path / "config.yaml", path / "model", path / "adapter"
        self.metrics, self.samples = Journal(path / "metrics.jsonl"), Journal(path / "samples.jsonl")
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._facts = path / "run.json"

    def exists(self) -> bool:
        """Whether a run has begun here. Other programs leave a `run.json` beside their models too."""
        try:
            return bool(self.facts())
        except _Foreign:
            return False

    def facts(self) -> dict[str, Any]:
        """`run.json`; empty if no run has begun here."""
        try:
            facts = read_json(self._facts) if self._facts.is_file() else {}
        except ValueError as error:
            raise UserError(f"{self._facts} is damaged ({error}). Restore it, or add resume=restart.") from None
        if not isinstance(facts, dict) or (facts and not isinstance(facts.get("format"), int)):
            raise _Foreign(f"{self._facts} was not written by accel-train. Give another folder.")
        if facts.get("format", FORMAT) > FORMAT:
            raise UserError(f"{self.path} was written by a newer accel-train. Upgrade to open it.")
        return facts

    def record(self, **facts: Any) -> None:
        write_json(self._facts, {"format": FORMAT, **self.facts(), **facts})

    def owns(self, path: Path) -> bool:
        """Whether `path` is one of the run's own files, or would lie among them."""
        return any(path.is_relative_to(self.path / name) for name in (*_CONTENTS, *_OF_TRACKERS)) and self.exists()

    def scores_at(self, step: int) -> dict[str, float]:
        """Of that step's weights. Test scores are left out: they are logged at the last step, whichever they are of."""
        rows = (row for row in self.metrics if row["step"] == step)
        return {key: value for row in rows for key, value in row.items() if key.startswith("eval/")}

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the folder against other runs. The system lets go of the lock if the process dies."""
        is_new, lock = not self.path.exists(), FileLock(self.path / ".lock", timeout=1)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another run is using {self.path}. Stop it and let it finish saving, or give another output_dir."
            ) from None
        except OSError as error:
            raise UserError(f"output_dir={self.path} cannot be written: {error.strerror}. Give another.") from None
        try:
            yield
        finally:
            if is_new and not self._contents():  # a refused run leaves nothing behind
                with suppress(OSError):
                    Path(lock.lock_file).unlink()
                    self.path.rmdir()
            lock.release()

    def is_claimed(self) -> bool:
        """Whether a live process holds the folder."""
        try:
            with FileLock(self.path / ".lock", blocking=False):
                return False
        except OSError:  # a timeout is one
            return True

    def check_belongs_to(self, identity: Identity, branches_from: Path | None) -> None:
        remedy = "Give another output_dir or name, or add resume=restart to move it aside."
        if not (facts := self.facts()):
            if found := self._contents():
                raise UserError(f"{self.path} is not a run folder, yet holds {found[0].name}. {remedy}")
        elif branches_from and facts.get("branched_from") != str(branches_from):
            raise UserError(
                f"resume={branches_from} starts a branch, and {self.path} holds a run. Give a new output_dir."
            )
        elif changed := differences(facts["identity"], identity):
            raise UserError(f"{self.path} holds another run: {'; '.join(changed)}. {remedy}")

    def move_aside(self) -> None:
        """Moves the run's own files, and leaves the folder: it is locked, and may be a mount or hold other things."""
        if contents := self._contents():
            resolved = self.path.resolve()
            # Beside a mount there is another disk, which may be a container's own.
            is_apart = os.path.ismount(resolved) or not os.access(resolved.parent, os.W_OK)
            aside = unused(resolved / "old" if is_apart else resolved.with_name(f"{resolved.name}.old"))
            aside.mkdir()
            for path in [*contents, *filter(Path.exists, map(self.path.joinpath, _OF_TRACKERS))]:
                shutil.move(path, aside)
            say(f"The earlier run is now in {aside}.")

    def rewind(self, step: int, *, unvalidated: bool) -> None:
        """Drops what going on from `step` will write again."""
        again = ("test/", "eval/", "output") if unvalidated else ("test/",)
        for journal in (self.metrics, self.samples):
            journal.keep(
                lambda row: (
                    row["step"] < step or (row["step"] == step and not any(key.startswith(again) for key in row))
                )
            )

    def _contents(self) -> list[Path]:
        return [self.path / name for name in _CONTENTS if (self.path / name).exists()]

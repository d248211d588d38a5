"""A run's folder holds its metadata, logs, checkpoints and final model. One process at a time may write to it."""

import json
import math
import mmap
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from itertools import chain, starmap, takewhile
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from accel_train.config.identity import Identity, differences
from accel_train.console import counted, say, warn
from accel_train.errors import DISK_FULL, UserError
from accel_train.files import read_json, unused, write_json, write_text
from accel_train.runs.checkpoints import Checkpoints
from accel_train.urls import redacted

FORMAT = 1
SETTINGS_FILE = "accel_train.yaml"
"""This file lies beside all saved weights, so that their folder alone is enough for `generate` and `eval`."""
_CONTENTS = (
    "checkpoints",
    "model",
    "adapter",
    "metrics.jsonl",
    "samples.jsonl",
    "config.yaml",
    "run.json",
    "reference.npz",
    "scores.json",
    "prior.npz",
)
_TRACKER_FOLDERS = ("tensorboard", "wandb")


class RunFolder:
    """Reads and writes the files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.model, self.adapter = path / "config.yaml", path / "model", path / "adapter"
        self.metrics, self.samples = JsonLinesLog(path / "metrics.jsonl"), JsonLinesLog(path / "samples.jsonl")
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.reference = path / "reference.npz"
        """This holds what the starting model made of each example, for a loss that compares with it."""
        self.scores, self.prior = path / "scores.json", path / "prior.npz"
        self._metadata_file = path / "run.json"

    def exists(self) -> bool:
        """Returns whether a run has begun here. Other programs leave a `run.json` beside their models too."""
        try:
            return bool(self.metadata())
        except _NotARunError:
            return False

    def metadata(self) -> dict[str, Any]:
        """Returns the content of `run.json`, which is empty if no run has begun here."""
        try:
            metadata = read_json(self._metadata_file) if self._metadata_file.is_file() else {}
        except ValueError as error:
            raise UserError(f"{self._metadata_file} is damaged ({error}). Restore it, or add resume=restart.") from None
        if not isinstance(metadata, dict) or (metadata and not isinstance(metadata.get("format"), int)):
            raise _NotARunError(f"{self._metadata_file} was not written by accel-train. Give another folder.")
        if metadata.get("format", FORMAT) > FORMAT:
            raise UserError(f"{self.path} was written by a newer accel-train. Upgrade to open it.")
        return metadata

    def record(self, **metadata: Any) -> None:
        """Adds or replaces keys of `run.json`."""
        write_json(self._metadata_file, {"format": FORMAT, **self.metadata(), **metadata})

    def annotate(self, notes: str | None) -> None:
        """Replaces the run's notes. Empty ones remove them."""
        self.record(notes=redacted(notes) if notes else None)

    def started(self) -> str | None:
        """Returns when the run began. Release 0.1 noted no time, but wrote the settings each time that it started."""
        if (noted := self.metadata().get("started")) or not self.config.is_file():
            return noted
        return timestamp(self.config.stat().st_mtime)

    def owns(self, path: Path) -> bool:
        """Returns whether `path` is one of the run's own files, or would lie among them."""
        return any(path.is_relative_to(self.path / name) for name in (*_CONTENTS, *_TRACKER_FOLDERS)) and self.exists()

    def checkpoint_to_extend(self) -> Path | None:
        """Returns the one from before the cool-down that a longer run would share with this one, if it is there."""
        step = self.metadata().get("extends_from")
        return self.checkpoints.path(step) if step in self.checkpoints.steps() else None

    def results(self, *, has_adapter: bool) -> list[Path]:
        """Returns the folders that a finished run has written."""
        return [self.model, self.adapter] if has_adapter else [self.model]

    def awaits_verdict(self) -> bool:
        """Returns whether the run has finished, and was stopped before it had scored its baselines."""
        metadata = self.metadata()
        return metadata.get("status") == "finished" and metadata.get("judged") is False

    def scores_at(self, step: int) -> dict[str, float]:
        """Returns a step's validation scores. Test scores are left out, as they may be of an earlier step's weights."""
        rows = (row for row in self.metrics if row["step"] == step)
        return {key: value for row in rows for key, value in row.items() if key.startswith("eval/")}

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Locks the folder against other runs. The system releases the lock if the process dies."""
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

    def is_locked(self) -> bool:
        """Returns whether a live process holds the lock."""
        try:
            with FileLock(self.path / ".lock", blocking=False):
                return False
        except OSError:  # a timeout is one
            return True

    def check_belongs_to(self, identity: Identity, branches_from: Path | None) -> None:
        """Refuses a folder that holds another run, or files that this run would overwrite."""
        remedy = "Give another output_dir or name, or add resume=restart to move it aside."
        if not (metadata := self.metadata()):
            if found := self._contents():
                raise UserError(f"{self.path} is not a run folder, yet holds {found[0].name}. {remedy}")
        elif branches_from and metadata.get("branched_from") != str(branches_from):
            raise UserError(
                f"resume={branches_from} starts a branch, and {self.path} holds a run. Give a new output_dir."
            )
        elif changed := differences(metadata["identity"], identity):
            raise UserError(f"{self.path} holds another run: {'; '.join(changed)}. {remedy}")

    def move_aside(self) -> None:
        """Moves the run's own files, and leaves the folder: it is locked, and may be a mount or hold other things."""
        if contents := self._contents():
            resolved = self.path.resolve()
            # Beside a mount there is another disk, which may be a container's own.
            is_apart = os.path.ismount(resolved) or not os.access(resolved.parent, os.W_OK)
            aside = unused(resolved / "old" if is_apart else resolved.with_name(f"{resolved.name}.old"))
            aside.mkdir()
            for path in [*contents, *filter(Path.exists, map(self.path.joinpath, _TRACKER_FOLDERS))]:
                shutil.move(path, aside)
            say(f"The earlier run is now in {aside}.")

    def rewind(self, step: int, *, unvalidated: bool) -> None:
        """Drops the logged lines that resuming from `step` will write again."""
        again = ("test/", "eval/", "output") if unvalidated else ("test/",)
        for log in (self.metrics, self.samples):
            log.keep(
                lambda row: (
                    row["step"] < step or (row["step"] == step and not any(key.startswith(again) for key in row))
                )
            )

    def _contents(self) -> list[Path]:
        return [self.path / name for name in _CONTENTS if (self.path / name).exists()]


def timestamp(seconds: float) -> str:
    """Formats a time since the epoch in ISO 8601, with this machine's offset."""
    return datetime.fromtimestamp(seconds).astimezone().isoformat(timespec="seconds")


def finite_or_null(values: Mapping[str, Any]) -> dict[str, Any]:
    """JSON has no NaN, and a strict reader would refuse the whole file."""
    return {key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in values.items()}


def run_of(weights: Path) -> RunFolder:
    """Returns the run of a checkpoint or a final model. If that was copied out of it, the run has no files."""
    parent = weights.resolve().parent
    return RunFolder(parent if weights.resolve().name == "model" else parent.parent)


class JsonLinesLog:
    """Appends rows to a JSON Lines file, and reads them back. It survives a kill and a full disk."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: list[bytes] = []
        self._partial_write_at: int | None = None

    def append(self, step: int, values: Mapping[str, Any]) -> None:
        """Writes a row. While the disk is full the rows wait in memory, so that a log never ends the training."""
        self._unwritten.append(json.dumps({"step": step, **finite_or_null(values)}).encode() + b"\n")
        if not self._flush() and len(self._unwritten) == 1:
            warn(f"The disk under {self._path} is full. The run goes on, and writes its lines when there is room.")

    def close(self) -> None:
        """Tries a last time to write the lines that are waiting."""
        if self._unwritten and not self._flush():
            warn(f"The disk is still full, so {self._path} lacks its last {counted(len(self._unwritten), 'line')}.")

    def _flush(self) -> bool:
        """Writes all the lines that are waiting, or none. Returns whether there was room."""
        try:
            self._truncate_partial_write()
            with self._path.open("ab") as file:
                self._partial_write_at = file.tell() if self._path.is_file() else None
                file.writelines(self._unwritten)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            with suppress(OSError):  # where even that takes room, it is done before the next write
                self._truncate_partial_write()
            return False
        self._unwritten, self._partial_write_at = [], None
        return True

    def _truncate_partial_write(self) -> None:
        if self._partial_write_at is not None:
            os.truncate(self._path, self._partial_write_at)
            self._partial_write_at = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return chain(starmap(self._row, self._lines()), map(json.loads, self._unwritten))

    def last_step(self) -> int:
        """Returns the step of the last row, or 0 if there is none."""
        last = deque(self._lines(), maxlen=1)
        return self._row(*last[0])["step"] if last else 0

    def last(self, containing: str = "\n") -> dict[str, Any]:
        """Returns the last row whose line has this text, or an empty one. It reads the file from its end."""
        if not (self._path.is_file() and self._path.stat().st_size):
            return {}
        with self._path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as lines:
            if (found := lines.rfind(containing.encode(), 0, lines.rfind(b"\n") + 1)) < 0:
                return {}
            start = lines.rfind(b"\n", 0, found) + 1
            line = lines[start : lines.find(b"\n", found)]
            with suppress(ValueError):
                return json.loads(line)
            return self._row(lines[:start].count(b"\n") + 1, line)  # which names the fault

    def size(self) -> int:
        return self._path.stat().st_size if self._path.is_file() else 0

    def rows(self) -> list[dict[str, Any]]:
        return list(self)

    def keep(self, wanted: Callable[[dict[str, Any]], bool]) -> None:
        if self._path.is_file():
            write_text(self._path, "".join(json.dumps(row) + "\n" for row in self if wanted(row)))

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Yields whole lines with their numbers. The last line may be half written, or cut short by a kill."""
        if self._path.is_file():
            with self._path.open("rb") as file:
                yield from enumerate(takewhile(lambda line: line.endswith(b"\n"), file), 1)

    def _row(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            return json.loads(line.decode())
        except ValueError:
            raise UserError(f"{self._path}:{number} is not a line of JSON. Remove that line.") from None


class _NotARunError(UserError):
    pass

"""Decides when to save, and writes each checkpoint. One opens with `from_pretrained`, unless it is LoRA's."""

import math
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor

from accel_train.config.settings import Settings
from accel_train.console import warn
from accel_train.distributed import launcher
from accel_train.distributed.backend import Backend
from accel_train.distributed.hardware import host_memory
from accel_train.files import write_json
from accel_train.models.structure import Tensors
from accel_train.plan.memory import checkpoint_bytes
from accel_train.runs.checkpoints import Checkpoints, TrainState, synced_digest
from accel_train.runs.folder import RunFolder
from accel_train.training.loop import StepInfo
from accel_train.training.metrics import Meter
from accel_train.training.saving import reporting_failure, save_description

_FILE_BYTES = 2**31
"""Where memory is short, this much is all that a rank holds of a checkpoint at once."""
_USUAL_BYTES_PER_SECOND = 5e8


class Checkpointer:
    """Saves a run's state, and prunes its older checkpoints. All ranks call each method together."""

    def __init__(
        self,
        folder: RunFolder,
        settings: Settings,
        backend: Backend,
        state: TrainState,
        meter: Meter,
        stage_ends: Sequence[int],
    ) -> None:
        self._folder, self._settings, self._world = folder, settings.checkpoint, backend.world
        self._state, self._meter = state, meter
        self._milestones = {*stage_ends, state.cooldown_after, state.extends_from}
        """These steps are saved, and never pruned."""
        self._writer = CheckpointWriter(folder.checkpoints, settings, backend)
        self._begun_at, self._grace = time.monotonic(), launcher.grace_seconds()
        self._quickest_step, self._steps = math.inf, 0

    @property
    def is_overdue(self) -> bool:
        """Tells whether `checkpoint.minutes` have passed on this rank's clock."""
        return self._settings.minutes is not None and time.monotonic() - self._begun_at > 60 * self._settings.minutes

    @property
    def is_writing(self) -> bool:
        return self._writer.is_writing

    def is_due(self, info: StepInfo, *, anyway: bool) -> bool:
        settings, best = self._settings, self._state.best
        if best and best.step == info.step.number:  # even where none is to be kept, it has to last until the end
            return True
        return settings.keep != 0 and (anyway or info.falls_on(settings.every) or info.step.number in self._milestones)

    def save(self, *, wait: bool = True) -> None:
        """Saves the current step. If that has its checkpoint already, only the state is written again."""
        self._meter.flush()
        self.commit()
        self._begun_at = time.monotonic()
        if self._writer.restate(self._state):
            self._record(self._state)
        else:
            self._writer.begin(self._state)
            if wait or not self._world.any(self.is_writing):
                self.commit()

    def commit(self) -> None:
        """Waits for the checkpoint that is being written, if there is one, and completes it."""
        if saved := self._writer.commit():
            self._record(saved)

    def watch_grace(self, info: StepInfo) -> None:
        """Warns once if the launcher would kill the run before it could end a step and save."""
        self._quickest_step = min(self._quickest_step, info.seconds)  # the first ones include warming up
        self._steps += 1
        seconds = self._quickest_step + self._writer.seconds
        if self._grace is not None and self._steps >= 3 and seconds > self._grace:
            warn(
                f"A step and a save take at least {seconds:.1f} s, and the launcher kills the run {self._grace:.0f} s "
                "after SIGTERM or Ctrl-C, so the steps since the last checkpoint would be lost. "
                + launcher.how_to_wait_longer()
            )
            self._grace = None

    def _record(self, saved: TrainState) -> None:
        """Prunes older checkpoints only now that the new one is whole."""
        if self._world.is_main:
            best = saved.best
            self._folder.record(step=saved.step, last_checkpoint=saved.step, best=best and best.model_dump())
            protected = [saved.step, best.step if best else None, *self._milestones]
            self._folder.checkpoints.prune(self._settings.keep, protected)


class _Pending(NamedTuple):
    """This checkpoint is being written. The digests are those of this rank's files."""

    state: TrainState
    digests: dict[str, Future[str]]


class CheckpointWriter:
    """Shares the tensors by size among the ranks that see the run folder. Each writes its own files on a thread."""

    def __init__(self, checkpoints: Checkpoints, settings: Settings, backend: Backend) -> None:
        self._checkpoints, self._settings, self._backend, self._world = checkpoints, settings, backend, backend.world
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._pending: _Pending | None = None
        self._bytes = checkpoint_bytes(backend.spec, settings)
        sharers = self._world.size if backend.shards_weights else 1
        self._file_bytes = min(_FILE_BYTES, math.ceil(self._bytes / sharers))
        self.seconds = self._bytes / _USUAL_BYTES_PER_SECOND / self._world.size
        """The last one took this long on this rank. Until there is one, it is a guess."""

    def begin(self, state: TrainState) -> None:
        """Returns once training can go on. The previous checkpoint must have been committed."""
        started = time.monotonic()
        draft = self._checkpoints.draft(state.step)
        writers = self._ranks_that_see(draft)
        digests = dict[str, Future[str]]()
        in_background = self._has_room_for_a_copy(writers)
        homes: dict[str, str] = {}
        backend, base = self._backend, self._backend.spec.base
        # Not Transformers' name for adapters, or it would open them as a model with every weight missing.
        weights = ("model.lora" if base else "model", backend.saved_weights())
        for part, tensors in (weights, ("optimizer", backend.optimizer_state())):
            for name, content in self._own_files(tensors, part, writers, homes if part == "model" else {}):
                digests[name] = self._thread.submit(_write_file, draft / name, content)
                if not in_background:
                    digests[name].exception()

        def describe() -> None:
            with reporting_failure(self._checkpoints.path(state.step)):
                save_description(draft, backend.spec, self._settings, state.stage)
                if base:
                    base.write(draft)
                elif "model.safetensors" not in homes.values():
                    write_json(draft / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})

        self._world.on_main(describe)
        self._thread.submit(lambda: setattr(self, "seconds", time.monotonic() - started))
        self._pending = _Pending(state.model_copy(deep=True), digests)

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not all(each.done() for each in self._pending.digests.values())

    def commit(self) -> TrainState | None:
        """Completes the checkpoint that was begun, once every rank has written its part, and returns its state."""
        if self._pending is None:
            return None
        state, own = self._pending
        self._pending = None
        failure = next((OSError(str(error)) for each in own.values() if (error := each.exception())), None)
        outcomes = self._world.gather(failure or {name: each.result() for name, each in own.items()})

        def commit() -> None:
            with (
                reporting_failure(self._checkpoints.path(state.step)),
                self._checkpoints.committing(state.step, state.model_dump()) as digests,
            ):
                for outcome in outcomes:
                    if isinstance(outcome, OSError):
                        raise outcome
                    digests |= outcome

        self._world.on_main(commit)
        return state

    def restate(self, state: TrainState) -> bool:
        """Brings the checkpoint of this step up to date, and returns whether there is one."""

        def restate() -> bool:
            if exists := (path := self._checkpoints.path(state.step)).exists():
                with reporting_failure(path):
                    self._checkpoints.restate(state)
            return exists

        return self._world.on_main(restate)

    def _ranks_that_see(self, draft: Path) -> list[int]:
        """Finds them by a marker, since nodes may share no disk. Then the first rank's node writes everything."""

        def mark() -> str:
            with reporting_failure(draft):
                draft.mkdir(parents=True, exist_ok=True)
                (draft / (name := f".{uuid.uuid4().hex}")).touch()
            return name

        marker = draft / self._world.on_main(mark)
        seen = self._world.gather(marker.exists())
        if self._world.is_main:
            marker.unlink()
        return [rank for rank, sees in enumerate(seen) if sees]

    def _has_room_for_a_copy(self, writers: list[int]) -> bool:
        """Writing while the steps go on takes one. Of a sharded model, no rank may copy more than its share."""
        if self._backend.shards_weights and len(writers) < self._world.size:
            return False
        on_this_node = self._bytes * min(1, launcher.processes_on_node() / len(writers))
        return not self._world.any(host_memory().available < 2 * on_this_node)

    def _own_files(
        self, tensors: Tensors, part: str, writers: list[int], homes: dict[str, str]
    ) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Yields each of this rank's files as it fills, with host copies of its tensors. Notes every tensor's file."""
        one_file = len(writers) == 1 and self._bytes <= self._file_bytes
        loads = dict.fromkeys(writers, 0)
        name = ""
        content = dict[str, Tensor]()
        for key, tensor in tensors:
            writer = min(writers, key=loads.__getitem__)
            homes[key] = f"{part}{'' if one_file else f'-{writer}-{loads[writer] // self._file_bytes}'}.safetensors"
            loads[writer] += tensor.nbytes
            if writer == self._world.rank:
                if content and homes[key] != name:
                    yield name, content
                    content = {}
                name = homes[key]
                content[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if content:
            yield name, content


def _write_file(path: Path, tensors: dict[str, Tensor]) -> str:
    save_file(tensors, path, {"format": "pt"})
    tensors.clear()
    return synced_digest(path)

"""Writes a checkpoint's tensors, and reads them back. It opens with `from_pretrained`, unless it is LoRA's."""

import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from accel_train.distributed.backend import Tensors
from accel_train.distributed.hardware import host_memory
from accel_train.files import write_json
from accel_train.optim.optimizers import optimizer_of
from accel_train.runs.checkpoints import Checkpoints, TrainState, synced_digest
from accel_train.training.engine import Engine
from accel_train.training.saving import reporting_failure, save_description

_FILE_BYTES = 2**31
"""Where memory is short, this much is all that a rank holds of a checkpoint at once."""
_USUAL_BYTES_PER_SECOND = 5e8


class _Unsealed(NamedTuple):
    state: TrainState
    digests: dict[str, Future[str]]
    """Of this rank's files."""


class CheckpointWriter:
    """Tensors are dealt by size to the ranks that see the run folder, and each writes its own files on a thread.

    All ranks call each method together.
    """

    def __init__(self, checkpoints: Checkpoints, engine: Engine) -> None:
        self._checkpoints, self._engine, self._world = checkpoints, engine, engine.world
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._unsealed: _Unsealed | None = None
        costs, floats = engine.blueprint.costs, optimizer_of(engine.blueprint.settings).state_floats
        self._bytes = 4 * ((costs.trained if engine.outline.base else costs.parameters) + costs.trained * floats)
        self.seconds = self._bytes / _USUAL_BYTES_PER_SECOND / self._world.size
        """How long the last one took on this rank; until there is one, a guess."""

    def begin(self, state: TrainState) -> None:
        """Returns once training can go on. The previous checkpoint must have been sealed."""
        started = time.monotonic()
        draft = self._checkpoints.draft(state.step)
        backend = self._engine.backend
        writers = self._ranks_that_see(draft)
        digests = dict[str, Future[str]]()
        # Writing while the steps go on takes a copy of everything. Without the memory for it, they wait.
        in_background = not self._world.any(host_memory().available < 2 * self._bytes)
        homes: dict[str, str] = {}
        base = self._engine.outline.base
        # Not Transformers' name for adapters, or it would open them as a model with every weight missing.
        weights = ("model.lora", backend.trained_weights()) if base else ("model", self._engine.weights())
        for part, tensors in (weights, ("optimizer", backend.optimizer_state())):
            for name, content in self._deal(tensors, part, writers, homes if part == "model" else {}):
                digests[name] = self._thread.submit(_write_file, draft / name, content)
                if not in_background:
                    digests[name].exception()

        def describe() -> None:
            with reporting_failure(self._checkpoints.path(state.step)):
                save_description(self._engine, draft, state.stage)
                if base:
                    base.write(draft)
                elif "model.safetensors" not in homes.values():
                    write_json(draft / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})

        self._world.on_main(describe)
        self._thread.submit(lambda: setattr(self, "seconds", time.monotonic() - started))
        self._unsealed = _Unsealed(state.model_copy(deep=True), digests)

    def seal(self, *, wait: bool) -> TrainState | None:
        """Completes the checkpoint that was begun, if every rank has written its part, and returns its state."""
        if self._unsealed is None:
            return None
        state, own = self._unsealed
        if not wait and self._world.any(not all(each.done() for each in own.values())):
            return None
        self._unsealed = None
        failure = next((OSError(str(error)) for each in own.values() if (error := each.exception())), None)
        outcomes = self._world.gather(failure or {name: each.result() for name, each in own.items()})

        def seal() -> None:
            with (
                reporting_failure(self._checkpoints.path(state.step)),
                self._checkpoints.committing(state.step, state.model_dump()) as digests,
            ):
                for outcome in outcomes:
                    if isinstance(outcome, OSError):
                        raise outcome
                    digests |= outcome

        self._world.on_main(seal)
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
        """Nodes may share no disk. Then the first rank's node writes everything."""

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

    def _deal(
        self, tensors: Tensors, part: str, writers: list[int], homes: dict[str, str]
    ) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Yields each of this rank's files as it fills, with host copies of its tensors. Notes every tensor's file."""
        one_file = len(writers) == 1 and self._bytes <= _FILE_BYTES
        loads = dict.fromkeys(writers, 0)
        name = ""
        content = dict[str, Tensor]()
        for key, tensor in tensors:
            writer = min(writers, key=loads.__getitem__)
            homes[key] = f"{part}{'' if one_file else f'-{writer}-{loads[writer] // _FILE_BYTES}'}.safetensors"
            loads[writer] += tensor.nbytes
            if writer == self._world.rank:
                if content and homes[key] != name:
                    yield name, content
                    content = {}
                name = homes[key]
                content[key] = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if content:
            yield name, content


def read_tensors(checkpoint: Path, part: str) -> Tensors:
    """The `model` or the `optimizer` of a checkpoint, a tensor at a time."""
    for path in sorted(checkpoint.glob(f"{part}*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)


def _write_file(path: Path, tensors: dict[str, Tensor]) -> str:
    save_file(tensors, path, {"format": "pt"})
    tensors.clear()
    return synced_digest(path)

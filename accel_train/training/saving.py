"""Writes checkpoints and the final model, and reads their tensors back. Both open with `from_pretrained`."""

import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from accel_train.config.identity import as_recipe
from accel_train.errors import RunError
from accel_train.files import new_folder, unused, write_json
from accel_train.optim.optimizers import optimizer_of
from accel_train.training.backends.base import Tensors
from accel_train.training.card import model_card
from accel_train.training.checkpoints import Checkpoints, synced_digest
from accel_train.training.engine import Engine
from accel_train.training.run_folder import SETTINGS_FILE
from accel_train.training.state import State


class _Unsealed(NamedTuple):
    state: State
    digests: Future[dict[str, str]]


class CheckpointWriter:
    """Tensors are dealt by size to the ranks that see the run folder, and each writes its own files on a thread.

    All ranks call each method together.
    """

    def __init__(self, checkpoints: Checkpoints, engine: Engine) -> None:
        self._checkpoints, self._engine, self._cluster = checkpoints, engine, engine.cluster
        self._thread = ThreadPoolExecutor(1, "checkpoints")
        self._unsealed: _Unsealed | None = None
        self.seconds = 0.0
        """How long the last one took on this rank."""

    def begin(self, state: State) -> None:
        """Returns once training can go on. The previous checkpoint must have been sealed."""
        started = time.monotonic()
        draft, backend = self._checkpoints.draft(state.step), self._engine.backend
        writers = self._ranks_that_see(draft)
        # A copy is needed to write while the steps go on. Without the memory for it, they wait.
        blueprint = self._engine.blueprint
        size = 4 * blueprint.costs.parameters * (1 + optimizer_of(blueprint.settings).state_floats)
        in_background = not self._cluster.any(psutil.virtual_memory().available < 2 * size)
        weights, homes = self._deal(backend.weights(), "model", writers, copy=in_background)
        optimizer_state, _ = self._deal(backend.optimizer_state(), "optimizer", writers, copy=in_background)

        def describe() -> None:
            with _reporting(self._checkpoints.path(state.step)):
                _save_description(self._engine, draft, state.stage)
                if len(writers) > 1:
                    write_json(draft / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})

        self._cluster.on_main(describe)
        digests = self._thread.submit(_write_files, draft, weights | optimizer_state)
        digests.add_done_callback(lambda _: setattr(self, "seconds", time.monotonic() - started))
        self._unsealed = _Unsealed(state.model_copy(deep=True), digests)
        if not in_background:
            digests.exception()

    def seal(self, *, wait: bool) -> State | None:
        """Completes the checkpoint that was begun, if every rank has written its part, and returns its state."""
        if self._unsealed is None or (not wait and self._cluster.any(not self._unsealed.digests.done())):
            return None
        (state, own), self._unsealed = self._unsealed, None
        outcomes = self._cluster.gather(OSError(str(own.exception())) if own.exception() else own.result())

        def seal() -> None:
            with (
                _reporting(self._checkpoints.path(state.step)),
                self._checkpoints.sealing(state.step, state.model_dump()) as digests,
            ):
                for outcome in outcomes:
                    if isinstance(outcome, OSError):
                        raise outcome
                    digests |= outcome

        self._cluster.on_main(seal)
        return state

    def _ranks_that_see(self, draft: Path) -> list[int]:
        """Nodes may share no disk. Then the first rank's node writes everything."""

        def mark() -> str:
            with _reporting(draft):
                draft.mkdir(parents=True, exist_ok=True)
                (draft / (name := f".{uuid.uuid4().hex}")).touch()
            return name

        marker = draft / self._cluster.on_main(mark)
        seen = self._cluster.gather(marker.exists())
        if self._cluster.is_main:
            marker.unlink()
        return [rank for rank, sees in enumerate(seen) if sees]

    def _deal(
        self, tensors: Tensors, part: str, writers: list[int], *, copy: bool
    ) -> tuple[dict[str, dict[str, Tensor]], dict[str, str]]:
        """This rank's tensors on the host by file, and the file of every tensor."""
        loads, homes = dict.fromkeys(writers, 0), {}
        own: dict[str, dict[str, Tensor]] = {}
        for name, tensor in tensors:
            writer = min(writers, key=loads.__getitem__)
            loads[writer] += tensor.nbytes
            number = f"-{writers.index(writer) + 1:05d}-of-{len(writers):05d}" if len(writers) > 1 else ""
            homes[name] = f"{part}{number}.safetensors"
            if writer == self._cluster.rank:
                # A view of a flat shard is always copied, since safetensors takes it for a tied weight.
                is_view = tensor.nbytes != tensor.untyped_storage().nbytes() or tensor.ndim == 0
                own.setdefault(homes[name], {})[name] = tensor.to("cpu", copy=copy or is_view).contiguous()
        return own, homes


def read_tensors(checkpoint: Path, part: str) -> Tensors:
    """The `model` or the `optimizer` of a checkpoint, a tensor at a time."""
    for path in sorted(checkpoint.glob(f"{part}*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)


def export_model(folder: Path, engine: Engine, name: str, state: State, metrics: Mapping[str, float]) -> None:
    with engine.backend.whole_network(torch.device("cpu") if engine.cluster.is_main else None) as network:

        def write() -> None:
            assert network is not None
            if folder.exists():  # a run that was killed just before it could say that it had finished
                folder.rename(unused(folder.with_name(f"{folder.name}.old")))
            with _reporting(folder), new_folder(folder) as draft, network.stock() as model:
                model.save_pretrained(draft)
                _save_description(engine, draft, state.stage)
                (draft / "README.md").write_text(model_card(engine.blueprint, name, state.step, metrics), "utf-8")

        engine.cluster.on_main(write)


def _write_files(folder: Path, files: dict[str, dict[str, Tensor]]) -> dict[str, str]:
    for name, tensors in files.items():
        save_file(tensors, folder / name, {"format": "pt"})
        tensors.clear()
    return {name: synced_digest(folder / name) for name in files}


def _save_description(engine: Engine, folder: Path, stage: str) -> None:
    """All that `from_pretrained` needs besides the weights."""
    outline, blueprint = engine.outline, engine.blueprint
    outline.config.architectures = [type(blueprint.skeleton).__name__]
    outline.config.save_pretrained(folder)
    if outline.generation_config:
        outline.generation_config.save_pretrained(folder)
    blueprint.tokenizer.save_pretrained(folder)
    (folder / SETTINGS_FILE).write_text(as_recipe(blueprint.settings, saved_in_stage=stage), "utf-8")


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"{path} could not be written: {error}. The earlier checkpoints are intact; "
            "make room on the disk, then run the same command again."
        ) from error

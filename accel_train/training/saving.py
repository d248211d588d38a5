"""Writes checkpoints and the final model, and reads them back. Both open with `from_pretrained`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from accel_train.config.identity import as_recipe
from accel_train.errors import RunError
from accel_train.files import new_folder, unused
from accel_train.training.backend import Backend
from accel_train.training.card import model_card
from accel_train.training.checkpoints import Checkpoints
from accel_train.training.engine import Engine
from accel_train.training.run_folder import SETTINGS_FILE
from accel_train.training.state import State


def save_checkpoint(checkpoints: Checkpoints, engine: Engine, backend: Backend, state: State) -> None:
    state.scaler = backend.scaler_state()

    def write() -> None:
        with _reporting(checkpoints.path(state.step)), checkpoints.writing(state.step, state.model_dump()) as folder:
            _save_tensors(backend.weights(), folder / "model.safetensors")
            _save_tensors(backend.optimizer_state(), folder / "optimizer.safetensors")
            _save_description(engine, folder)

    engine.cluster.on_main(write)


def load_tensors(checkpoint: Path, part: str) -> dict[str, Tensor]:
    """The `model` or the `optimizer` of a checkpoint, however many files hold it."""
    return {name: each for path in checkpoint.glob(f"{part}*.safetensors") for name, each in load_file(path).items()}


def export_model(folder: Path, engine: Engine, name: str, step: int, metrics: Mapping[str, float]) -> None:
    def write() -> None:
        if folder.exists():  # a run that was killed just before it could say that it had finished
            folder.rename(unused(folder.with_name(f"{folder.name}.old")))
        with _reporting(folder), new_folder(folder) as draft, engine.network.stock() as model:
            model.save_pretrained(draft)
            _save_description(engine, draft)
            (draft / "README.md").write_text(model_card(engine.blueprint, name, step, metrics), "utf-8")

    engine.cluster.on_main(write)


def _save_description(engine: Engine, folder: Path) -> None:
    """All that `from_pretrained` needs besides the weights."""
    model, blueprint = engine.network.model, engine.blueprint
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)
    blueprint.tokenizer.save_pretrained(folder)
    (folder / SETTINGS_FILE).write_text(as_recipe(blueprint.settings), "utf-8")


def _save_tensors(tensors: Iterable[tuple[str, Tensor]], path: Path) -> None:
    save_file({name: tensor.contiguous() for name, tensor in tensors}, path, {"format": "pt"})


@contextmanager
def _reporting(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"{path} could not be written: {error}. The earlier checkpoints are intact; "
            "make room on the disk, then run the same command again."
        ) from error

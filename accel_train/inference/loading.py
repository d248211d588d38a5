"""Puts a trained model on this process's device."""

from accel_train.config.settings import Settings
from accel_train.distributed.backend import Backend
from accel_train.distributed.ddp import DDP
from accel_train.distributed.hardware import Hardware, tune_process
from accel_train.distributed.parallelize import parallelize
from accel_train.distributed.world import World
from accel_train.errors import UserError
from accel_train.inference.saved_model import SavedModel
from accel_train.models.spec import ModelSpec
from accel_train.models.transformers_log import relay_warnings
from accel_train.plan.model import new_spec
from accel_train.registry import TASKS


def load_model(saved: SavedModel) -> Backend:
    relay_warnings()
    settings, world = saved.settings, World()
    task = TASKS[settings.task.name]
    saved.warn_of(tuple(f"task.{option}" for option in task.training_options), "on a model that is already trained")
    if saved.folder:
        spec = ModelSpec.saved(saved.folder, task.kind, settings.model)
        _apply_typed_options(spec, settings, saved.request.typed)
    else:
        spec = new_spec(settings, None)
    hardware = Hardware.choose(world.device, settings, spec.config)
    tune_process(world.device)
    hardware.choose_kernels(onednn=hardware.prefers_onednn(settings.data.cache))
    return parallelize(spec, settings, world, hardware, DDP)


def _apply_typed_options(spec: ModelSpec, settings: Settings, typed: frozenset[str]) -> None:
    """Applies typed task options to the tokenizer and the config, which were saved with the old values."""
    size = len(spec.tokenizer)
    if keys := sorted(key for key in settings.task.whole_run_keys("task") if key in typed):
        TASKS[settings.task.name](settings, spec.tokenizer, spec.config).customise(None)
        if len(spec.tokenizer) > size:
            raise UserError(f"{' or '.join(keys)} names a token that this model never learned. Remove it.")

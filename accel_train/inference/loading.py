"""Puts a trained model on this process's device."""

from accel_train.distributed.ddp import DDP
from accel_train.distributed.hardware import Hardware, tune_process
from accel_train.distributed.world import World
from accel_train.errors import UserError
from accel_train.inference.saved_model import SavedModel
from accel_train.models.transformers_log import relay_warnings
from accel_train.plan.model import Blueprint
from accel_train.registry import TASKS
from accel_train.training.engine import Engine


def load_engine(trained: SavedModel) -> Engine:
    relay_warnings()
    settings, world = trained.settings, World()
    if trained.folder:
        blueprint = Blueprint.saved(settings, trained.folder)
        _apply_typed_options(blueprint, trained.request.typed)
    else:
        blueprint = Blueprint.new(settings, None)
    hardware = Hardware.choose(world.device, settings, blueprint.config)
    tune_process(world.device)
    hardware.choose_kernels(onednn=hardware.prefers_onednn(settings.data.cache))
    return Engine(blueprint, hardware, world, DDP)


def _apply_typed_options(blueprint: Blueprint, typed: frozenset[str]) -> None:
    """Some of a task's options act only on the tokenizer and the config, and those were saved with the old values."""
    settings, size = blueprint.settings, len(blueprint.tokenizer)
    if keys := sorted(key for key in settings.task.whole_run_keys("task") if key in typed):
        TASKS[settings.task.name](settings, blueprint.tokenizer, blueprint.config).customise(None)
        if len(blueprint.tokenizer) > size:
            raise UserError(f"{' or '.join(keys)} names a token that this model never learned. Remove it.")

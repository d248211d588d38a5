"""A plugin may import these names, besides `accel_train`'s own names. Importing it loads no torch."""

from importlib import import_module
from typing import TYPE_CHECKING

from accel_train.config.settings import INCIDENTAL, WHOLE_RUN, TaskOptions
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus
from accel_train.data.examples import Blocks, WholeRecords
from accel_train.data.ragged import Ragged
from accel_train.data.records import BadRecord, Column, Record
from accel_train.data.tokens.cache import TokenCache
from accel_train.generation.prompt import Prompt
from accel_train.metrics.scorers import LOWER_IS_BETTER
from accel_train.models.kinds import ModelKind, Role
from accel_train.optim.optimizers import OptimizerChoice, role_of
from accel_train.optim.schedules import Schedule
from accel_train.registry import CALLBACKS, METRICS, OPTIMIZERS, RECIPES, SCHEDULES, TASKS
from accel_train.tasks.base import Task
from accel_train.tasks.outputs import Output, Span, ToolCall
from accel_train.tracking.callbacks import Callback, RunInfo

__all__ = [
    "CALLBACKS",
    "INCIDENTAL",
    "LOWER_IS_BETTER",
    "METRICS",
    "OPTIMIZERS",
    "RECIPES",
    "SCHEDULES",
    "TASKS",
    "WHOLE_RUN",
    "BadRecord",
    "Batch",
    "Blocks",
    "Callback",
    "Column",
    "Corpus",
    "Inputs",
    "ModelKind",
    "Network",
    "OptimizerChoice",
    "Output",
    "Predictor",
    "Prompt",
    "Ragged",
    "Record",
    "Role",
    "RunInfo",
    "Schedule",
    "Span",
    "Task",
    "TaskOptions",
    "TokenCache",
    "ToolCall",
    "WholeRecords",
    "role_of",
]

if TYPE_CHECKING:
    from accel_train.generation.predictor import Predictor
    from accel_train.models.networks.base import Inputs, Network
else:
    _NEED_TORCH = {
        "Predictor": "generation.predictor",
        "Inputs": "models.networks.base",
        "Network": "models.networks.base",
    }

    def __getattr__(name: str) -> object:
        if name not in _NEED_TORCH:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"accel_train.{_NEED_TORCH[name]}"), name)

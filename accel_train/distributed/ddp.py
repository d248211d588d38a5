"""Every process holds the whole model: one process, or DDP."""

import warnings
from contextlib import nullcontext

from accelerate import DistributedDataParallelKwargs
from torch import Tensor

from accel_train.distributed.backend import Setup, SteppingBackend
from accel_train.distributed.hardware import ShardFractions
from accel_train.models.fast_path import has_idle_parameters
from accel_train.models.networks.base import Inputs
from accel_train.models.spec import saved_tensors
from accel_train.tasks.base import Task


class DDP(SteppingBackend):
    shards_tensors = False

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.name = "single" if setup.world.size == 1 else "ddp"
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate knows no other name yet
        options = DistributedDataParallelKwargs(
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=setup.world.size > 1
            and has_idle_parameters(setup.network.model, setup.outline.kind),
        )
        self._accelerator = setup.world.accelerator(kwargs_handlers=[options])
        self._objective = self._accelerator.prepare(self._objective)  # DDP copies the first rank's weights
        self._tensors = dict(saved_tensors(setup.network.model))
        self._optimizer = self._new_optimizer()

    @property
    def shares(self) -> ShardFractions:
        return ShardFractions()

    def _accumulate(self, task: Task, inputs: Inputs, factor: float, last: bool) -> Tensor:
        with nullcontext() if last else self._accelerator.no_sync(self._objective):
            loss, _ = self._objective(task, inputs)
            self._accelerator.backward(loss * factor)
        return loss

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _overwrite(self, tensor: Tensor, whole: Tensor) -> None:
        tensor.copy_(whole)

"""Every process holds the whole model, whether there is one of them or many."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property

import torch
from accelerate import DistributedDataParallelKwargs
from torch.nn.parallel import DistributedDataParallel

from accel_train.config.settings import Settings
from accel_train.distributed.backend import TorchBackend
from accel_train.distributed.cluster import Cluster, Payload, Traffic
from accel_train.distributed.hardware import ShardFractions
from accel_train.models.fast_path import has_idle_parameters
from accel_train.models.weights import allocate


class DDP(TorchBackend):
    """Averages the gradients once a step. A single process is not wrapped at all."""

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Takes any config."""

    @classmethod
    def check_optimizer(cls, settings: Settings) -> None:
        """Takes any optimizer, since each tensor is whole."""

    @classmethod
    def shares(cls, cluster: Cluster) -> ShardFractions:
        return ShardFractions()

    @classmethod
    def traffic(cls, cluster: Cluster, payload: Payload) -> Traffic:
        return cluster.ring(2 * payload.gradients)

    @property
    def fractions(self) -> ShardFractions:
        return ShardFractions(gradients=2 if self.world.size > 1 and self._may_idle else 1)

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        module = self._module
        return module.no_sync() if isinstance(module, DistributedDataParallel) and not last else nullcontext()

    def _wrap(self) -> None:
        allocate(self._module, self.hardware.device)
        self.name = "single" if self.world.size == 1 else "ddp"
        if self.world.size == 1:
            return
        warnings.filterwarnings("ignore", "`broadcast_buffers` is deprecated")  # Accelerate knows no other name yet
        options = DistributedDataParallelKwargs(
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=self._may_idle,
        )
        if not self._may_idle:  # DDP makes them views of its buckets
            for parameter in self._trained.values():
                parameter.grad = torch.zeros_like(parameter)
        self._module = self.world.accelerator(kwargs_handlers=[options]).prepare(self._module)

    def _clear_gradients(self) -> None:
        """Leaves them in DDP's buckets, or accumulating would hold a second set. An idle parameter has to have none."""
        if self.world.size == 1 or self._may_idle:
            super()._clear_gradients()
        else:
            torch._foreach_zero_([each.grad for each in self._trained.values() if each.grad is not None])

    @cached_property
    def _may_idle(self) -> bool:
        return self._custom_loss or has_idle_parameters(self.network.model, self.spec.kind)

"""FSDP2. Accelerate's preparation of it splits tied weights between groups and ignores CPUs, so it is applied here."""

import os

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.distributed import launcher
from accel_train.distributed.backend import Setup, SteppingBackend
from accel_train.distributed.hardware import ShardFractions
from accel_train.errors import UserError
from accel_train.models.networks.base import Inputs
from accel_train.models.spec import saved_tensors
from accel_train.tasks.base import Counts, Task


class FSDP2(SteppingBackend):
    name = "fsdp2"
    _shards_weights = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        loaded = {name: tensor.detach() for name, tensor in self._tensors.items()}
        mesh = init_device_mesh(setup.hardware.device.type, (setup.world.size,))
        # Gradients are summed in fp32, and a batch's weights are not rounded.
        policy = MixedPrecisionPolicy(setup.hardware.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"
        for block in setup.network.blocks:
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
        fully_shard(self._objective, mesh=mesh, mp_policy=policy)  # what is left: the embeddings and the head

        self._tensors = dict(saved_tensors(setup.network.model))
        self.set_weights(setup.world.spread(loaded.items))
        self._optimizer = self._new_optimizer()

    @classmethod
    def check(cls, settings: Settings) -> None:
        super().check(settings)
        if launcher.asks("FSDP_OFFLOAD_PARAMS"):
            raise UserError(
                "fsdp_offload_params is not supported. Turn it off, or launch with the zero3_offload config."
            )
        if launcher.asks("FSDP_ACTIVATION_CHECKPOINTING") and not settings.train.gradient_checkpointing:
            raise UserError("fsdp_activation_checkpointing is not read. Add train.gradient_checkpointing=true.")
        if os.environ.get("FSDP_VERSION") != "2":
            say("The launcher's config asks for the first FSDP. The run uses FSDP2, and shards each layer.")

    @property
    def shares(self) -> ShardFractions:
        return ShardFractions(*[1 / self._setup.world.size] * 3)

    def score(self, task: Task, inputs: Inputs) -> tuple[Tensor, Counts]:
        result = super().score(task, inputs)
        for module in self._objective.modules():  # with no backward pass, they would keep weights that go stale
            if isinstance(module, FSDPModule):
                module.reshard()
        return result

    def _accumulate(self, task: Task, inputs: Inputs, factor: float, last: bool) -> Tensor:
        """Reduces after every micro-batch: waiting for the last would keep whole gradients on each rank."""
        loss, _ = self._objective(task, inputs)
        (loss * factor).backward()
        return loss

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    def _overwrite(self, tensor: Tensor, whole: Tensor) -> None:
        if isinstance(tensor, DTensor):
            whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.copy_(whole)

"""FSDP2 is applied here, since Accelerate's preparation of it splits tied weights between groups and ignores CPUs."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import cast

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.distributed import launcher
from accel_train.distributed.backend import T, TorchBackend, refuse_wrong_on_shards
from accel_train.distributed.cluster import Cluster, Payload, Traffic
from accel_train.distributed.hardware import ShardFractions
from accel_train.errors import UserError
from accel_train.models.costs import ModelCosts
from accel_train.models.networks.base import Inputs, Network
from accel_train.models.weights import allocate


class FSDP2(TorchBackend):
    """Shards each block. It reduces after every micro-batch, since waiting would keep whole gradients on each rank."""

    name = "fsdp2"
    shards_weights = True

    @classmethod
    def check_optimizer(cls, settings: Settings) -> None:
        refuse_wrong_on_shards(settings, as_dtensors=True)

    @classmethod
    def check(cls, settings: Settings) -> None:
        cls.check_optimizer(settings)
        if launcher.asks("FSDP_OFFLOAD_PARAMS"):
            raise UserError(
                "fsdp_offload_params is not supported. Turn it off, or launch with the zero3_offload config."
            )
        if launcher.asks("FSDP_ACTIVATION_CHECKPOINTING") and not settings.train.gradient_checkpointing:
            raise UserError("fsdp_activation_checkpointing is not read. Add train.gradient_checkpointing=true.")
        if os.environ.get("FSDP_VERSION") != "2":
            say("The launcher's config asks for the first FSDP. The run uses FSDP2, and shards each layer.")

    @classmethod
    def shares(cls, cluster: Cluster) -> ShardFractions:
        return ShardFractions(*[1 / cluster.devices] * 3)

    @classmethod
    def traffic(cls, cluster: Cluster, payload: Payload) -> Traffic:
        return cluster.ring(payload.micro_batches * (2 * payload.weights + payload.gradients))

    @classmethod
    def buffers(cls, cluster: Cluster, costs: ModelCosts, itemsize: int) -> int:
        """What is outside the blocks stays gathered. So do a block and the next, while a gradient is reduced."""
        trained = costs.trained / costs.parameters
        return int(itemsize * costs.outside_blocks + costs.largest_block * (3 * itemsize + trained * (itemsize + 8)))

    def forward(self, function: Callable[[Network, Inputs], T], inputs: Inputs) -> T:
        result = super().forward(function, inputs)
        if not torch.is_grad_enabled():  # with no backward pass, the modules would keep weights that go stale
            for module in self._module.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()
        return result

    def _mesh(self) -> DeviceMesh:
        return init_device_mesh(self.hardware.device.type, (self.world.size,))

    def _wrap(self) -> None:
        mesh = self._mesh()
        # Gradients are summed in fp32, and a batch's weights are not rounded.
        policy = MixedPrecisionPolicy(self.hardware.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        reshard = os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true").lower() != "false"
        for block in [*self.network.shared_layers, *self.network.blocks]:
            fully_shard(block, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)
        fully_shard(self._module, mesh=mesh, mp_policy=policy)  # what is left: the embeddings and the head
        allocate(self._module, self.hardware.device)

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    @contextmanager
    def _gathered(self, block: nn.Module) -> Iterator[None]:
        assert isinstance(block, FSDPModule)
        block.unshard()
        try:
            yield
        finally:
            block.reshard()

    def _overwrite(self, tensor: Tensor, whole: Tensor) -> None:
        if isinstance(tensor, DTensor):
            whole = distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None)
        tensor.copy_(whole)


class HSDP(FSDP2):
    """Shards within each node, and replicates across them. Only gradients leave a node, and only once a step."""

    name = "hsdp"

    @classmethod
    def shares(cls, cluster: Cluster) -> ShardFractions:
        return super().shares(cluster.node)

    @classmethod
    def traffic(cls, cluster: Cluster, payload: Payload) -> Traffic:
        within = super().traffic(cluster.node, payload).per_device
        across = Cluster(cluster.nodes, 1).ring(2 * payload.gradients).between_nodes
        return Traffic(within + across / cluster.node.devices, across)

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        cast(FSDPModule, self._module).set_requires_all_reduce(last)
        yield

    def _mesh(self) -> DeviceMesh:
        if len(sizes := set(self.world.gather(self._cluster.per_node))) > 1:
            raise UserError(
                f"The hsdp config needs as many processes on each node, and these have from {min(sizes)} to "
                f"{max(sizes)}. Give each the same number, or launch with the fsdp2 config."
            )
        shape = self._cluster.nodes, self._cluster.per_node
        return init_device_mesh(self.hardware.device.type, shape, mesh_dim_names=("replicate", "shard"))


def launched() -> type[FSDP2]:
    """The first FSDP's configs name their strategy under either key."""
    keys = "FSDP_SHARDING_STRATEGY", "FSDP_RESHARD_AFTER_FORWARD"
    return HSDP if any("HYBRID" in os.environ.get(key, "").upper() for key in keys) else FSDP2

"""DeepSpeed ZeRO runs at any stage.

DeepSpeed is run in fp32, with autocast inside the model and our loss scale, as the other backends are. Its own half
precision would round the weights before it takes their master copy. It is imported only by a launch, since a plan asks
these classes for their figures where it may not be installed.
"""

import logging
import math
import warnings
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module
from typing import Any

import torch
from accelerate import DeepSpeedPlugin
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.distributed.backend import Backend, refuse_wrong_on_shards
from accel_train.distributed.cluster import Cluster, Payload, Traffic
from accel_train.distributed.hardware import ShardFractions
from accel_train.errors import UserError
from accel_train.models.costs import ModelCosts
from accel_train.models.networks.base import Network
from accel_train.models.structure import Tensors
from accel_train.models.weights import allocate, allocate_each
from accel_train.optim.optimizers import set_lr

_OURS = {
    "train_batch_size": "train.batch_size",
    "train_micro_batch_size_per_gpu": "train.micro_batch_size",
    "gradient_clipping": "optimizer.max_grad_norm",
    "optimizer": "optimizer.*",
    "scheduler": "schedule.*",
    **dict.fromkeys(["fp16", "bf16", "amp", "torch_autocast"], "train.precision"),
}
"""The recipe decides these keys of a DeepSpeed config, through these settings."""
_WITH_MASTER = 1.5
"""A shard of the optimizer has a copy of its weights, beside Adam's two floats for each."""
_BUFFERS = {
    "reduce_bucket_size": (1, 500_000_000),
    "stage3_prefetch_bucket_size": (1, 50_000_000),
    "stage3_max_reuse_distance": (2, 1_000_000_000),
    "stage3_max_live_parameters": (4, 1_000_000_000),
}
"""Unless the config gives it, each is the size of so many blocks, and at most DeepSpeed's default."""


class ZeRO(Backend):
    """Holds what the stages have in common."""

    _options: dict[str, Any]
    """This is the config's `zero_optimization`."""

    @classmethod
    def check_optimizer(cls, settings: Settings) -> None:
        refuse_wrong_on_shards(settings, as_dtensors=False)

    @classmethod
    def check(cls, settings: Settings) -> None:
        cls.check_optimizer(settings)
        plugin = DeepSpeedPlugin(zero3_init_flag=False)
        config = plugin.deepspeed_config
        if plugin.zero_stage not in (1, 2, 3):
            raise UserError(f"ZeRO stage {plugin.zero_stage} shards nothing. Give 1, 2 or 3, or use the ddp config.")
        if (steps := config["gradient_accumulation_steps"]) not in (1, "auto"):
            raise UserError(
                f"The launcher's gradient_accumulation_steps={steps} would change the batch. Remove it: "
                "train.batch_size is the whole step, and train.micro_batch_size sets what one pass holds."
            )
        for key, setting in _OURS.items():
            value = config.get(key, "auto")
            if (value.get("enabled", True) if isinstance(value, dict) else value) not in ("auto", False):
                say(f"The DeepSpeed config's {key} is set aside: {setting} holds.")

    @classmethod
    def buffers(cls, cluster: Cluster, costs: ModelCosts, itemsize: int) -> int:
        return 4 * _buffer_sizes(costs)["reduce_bucket_size"]

    @property
    def fractions(self) -> ShardFractions:
        keys = {"weights": "offload_param", "optimizer": "offload_optimizer"}
        on_host = [part for part, key in keys.items() if self._offloads(key) and self.hardware.device.type == "cuda"]
        return super().fractions._replace(**dict.fromkeys(on_host, 0))

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        self._engine.set_gradient_accumulation_boundary(last)
        yield

    def backward(self, loss: Tensor, factor: float, loss_scale: float | None) -> None:
        if loss_scale:
            self._zero.override_loss_scale(loss_scale)
        self._engine.backward(loss * (factor * self.world.size))  # the ranks' gradients are averaged

    def _step(self, lr: float, loss_scale: float | None) -> Tensor:
        set_lr(self._zero.optimizer, lr)
        self._engine.step()
        return torch.tensor(math.inf if self._zero.overflow else float(self._engine.get_global_grad_norm()))

    def optimizer_state(self) -> Tensors:
        whole = self._deepspeed.utils.safe_get_full_optimizer_state
        state: dict[str, Tensor] = next(iter(self._flat_states()), {})
        for name, parameter in self._trained.items():
            for key, flat in state.items():
                yield f"{name}/{key}", whole(parameter, key) if flat.ndim else flat

    def load_optimizer_state(self, tensors: Tensors) -> None:
        states = self._flat_states()
        for label, whole in self.world.broadcast(tensors):
            name, _, key = label.rpartition("/")
            if whole.ndim == 0:  # a count of steps, which a flat shard has once for all its parameters
                for state in states:
                    state[key].copy_(whole)
            else:
                self._overwrite_state(self._trained[name], key, whole)

    def _wrap(self) -> None:
        # It warns that our optimizer is not its own, and at every step PyTorch warns of the names that it calls.
        self._deepspeed.utils.logger.setLevel(logging.ERROR)
        warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
        plugin = DeepSpeedPlugin(zero3_init_flag=False)
        config = plugin.deepspeed_config
        for key in _OURS:
            config.pop(key, None)
        config |= {
            "train_batch_size": self.world.size,  # it only has to add up: each step says where it ends
            "train_micro_batch_size_per_gpu": 1,
            "gradient_accumulation_steps": 1,
            "gradient_clipping": self._choice.global_clip,  # 1.0 if absent
            "zero_force_ds_cpu_optimizer": False,  # or offloading would swap in its own Adam
        }
        self._options = config["zero_optimization"]
        for key, size in _buffer_sizes(self.spec.costs).items():
            self._options.setdefault(key, size)
        optimizer = self._lay_out()
        self._module.config = self.spec.config  # for a config's `auto` bucket sizes
        accelerator = self.world.accelerator(deepspeed_plugin=plugin)
        unset_hf_deepspeed_config()  # or Transformers would shard every model that is built from here on
        self._module, _ = accelerator.prepare(self._module, optimizer)
        self._engine: Any = self._module
        self._zero: Any = self._engine.optimizer

    @abstractmethod
    def _lay_out(self) -> torch.optim.Optimizer:
        """Gives the parameters their storage, and returns their optimizer."""

    @abstractmethod
    def _overwrite_state(self, parameter: Tensor, key: str, whole: Tensor) -> None: ...

    def _flat_states(self) -> list[dict[str, Tensor]]:
        return list(self._zero.optimizer.state.values())

    def _offloads(self, key: str) -> bool:
        return self._options.get(key, {}).get("device", "none") != "none"

    @cached_property
    def _deepspeed(self) -> Any:
        return import_module("deepspeed")


class ZeRO1(ZeRO):
    """Shards the optimizer's state. Each rank updates its part of the weights, and sends that to the others."""

    name = "zero1"

    @classmethod
    def shares(cls, cluster: Cluster) -> ShardFractions:
        return ShardFractions(optimizer=_WITH_MASTER / cluster.devices)

    @classmethod
    def traffic(cls, cluster: Cluster, payload: Payload) -> Traffic:
        return cluster.ring(3 * payload.gradients)

    def _lay_out(self) -> torch.optim.Optimizer:
        self._options.pop("offload_param", None)  # which DeepSpeed reads only at stage 3
        allocate(self._module, self.hardware.device)
        return self._optimizer

    def _flat_states(self) -> list[dict[str, Tensor]]:
        """DeepSpeed links each parameter to its state just once, when only the first group has taken a step."""
        for members, flat in zip(self._zero.bit16_groups, self._zero.single_partition_of_fp32_groups, strict=True):
            self._deepspeed.utils.lazy_init_hp_params_optimizer_state(members, flat, self._zero.optimizer.state)
        return super()._flat_states()

    def _overwrite(self, tensor: Tensor, whole: Tensor) -> None:
        if tensor.requires_grad:
            self._deepspeed.utils.safe_set_full_fp32_param(tensor, whole)  # which changes only the master copy
        tensor.copy_(whole)

    def _overwrite_state(self, parameter: Tensor, key: str, whole: Tensor) -> None:
        self._deepspeed.utils.safe_set_full_optimizer_state(parameter, whole, key)


class ZeRO2(ZeRO1):
    """Shards the gradients too, and so all-reduces them after every micro-batch."""

    name = "zero2"

    @classmethod
    def shares(cls, cluster: Cluster) -> ShardFractions:
        return super().shares(cluster)._replace(gradients=1 / cluster.devices)

    @classmethod
    def traffic(cls, cluster: Cluster, payload: Payload) -> Traffic:
        return cluster.ring((2 * payload.micro_batches + 1) * payload.gradients)


class ZeRO3(ZeRO):
    """Shards the weights too, and gathers each layer's for each pass."""

    name = "zero3"
    shards_weights = True
    compiles_by_default = False

    @classmethod
    def shares(cls, cluster: Cluster) -> ShardFractions:
        return ShardFractions(1 / cluster.devices, 1 / cluster.devices, _WITH_MASTER / cluster.devices)

    @classmethod
    def traffic(cls, cluster: Cluster, payload: Payload) -> Traffic:
        return cluster.ring(payload.micro_batches * (2 * payload.weights + payload.gradients))

    @classmethod
    def buffers(cls, cluster: Cluster, costs: ModelCosts, itemsize: int) -> int:
        gathered = costs.outside_blocks + max(costs.largest_block, _buffer_sizes(costs)["stage3_max_live_parameters"])
        return super().buffers(cluster, costs, itemsize) + itemsize * gathered

    def saved_weights(self) -> Tensors:
        self._zero.empty_partition_cache()  # what a pass has left gathered may be rounded
        return super().saved_weights()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        with super().evaluating():
            yield
        self._zero.empty_partition_cache()  # with no backward pass, the last layers would stay gathered

    @contextmanager
    def predicting(self) -> Iterator[Network]:
        self._zero.empty_partition_cache()  # DeepSpeed refuses to gather what it has gathered already
        with super().predicting() as network:
            yield network

    def _lay_out(self) -> torch.optim.Optimizer:
        optimizer = self._optimizer  # while the parameters have their shapes
        self._partition()
        return optimizer

    def _partition(self) -> None:
        """Shards each parameter before the next one gets storage."""
        zero, home = self._deepspeed.zero, "cpu" if self._offloads("offload_param") else None
        for parameter in self._module.parameters():
            allocate(alone := nn.ParameterList([parameter]), self.hardware.device)
            zero.Init(alone, remote_device=home, dtype=torch.float32)
        allocate_each(self._module.buffers(), self.hardware.device)
        # The loss reads the head's weights without calling it, and so does a PEFT wrapper those of the layer inside.
        model = self.network.model
        ends = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()])
        wrappers = [each for each in ends if list(each.children())]
        for layer in filter(None, [self.network.head, *wrappers]):
            for parameter in layer.parameters():
                zero.register_external_parameter(self._module, parameter)

    def _wrap(self) -> None:
        super()._wrap()
        # Without DeepSpeed's own autocast this changes only what is gathered, and gradients are still summed in fp32.
        # Small parameters stay gathered, from one of two paths, and a resumed run must not round them otherwise.
        parameters: Iterator[Any] = self.network.parameters()
        for each in parameters:
            if self.hardware.is_half and len(each.ds_shape) > 1 and not each.ds_persist:
                each.comm_dtype = self.hardware.dtype

    @contextmanager
    def _gathered(self, block: nn.Module) -> Iterator[None]:
        parameters: list[Any] = list(block.parameters())
        if parameters:
            parameters[0].all_gather_coalesced(parameters).wait()
        try:
            yield
        finally:
            for each in parameters:
                each.partition()

    def _whole(self, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            return self._deepspeed.utils.safe_get_full_fp32_param(tensor)
        with self._deepspeed.zero.GatheredParameters(tensor):  # a frozen one has no master copy
            return tensor.detach().clone()

    def _overwrite(self, tensor: Tensor, whole: Tensor) -> None:
        if tensor.requires_grad:  # this changes only the master copy
            self._deepspeed.utils.safe_set_local_fp32_param(tensor, self._own_part(tensor, whole))
        with self._deepspeed.zero.GatheredParameters(tensor, modifier_rank=0):  # which does nothing to a buffer
            tensor.copy_(whole)

    def _overwrite_state(self, parameter: Tensor, key: str, whole: Tensor) -> None:
        self._deepspeed.utils.safe_set_local_optimizer_state(parameter, self._own_part(parameter, whole), key)

    def _own_part(self, parameter: Any, whole: Tensor) -> Tensor:
        """Returns this rank's shard with its padding, which ZeRO-3's setter of whole tensors forgets."""
        world, size = self.world, parameter.ds_tensor.numel()
        return F.pad(whole.flatten(), (0, size * world.size - whole.numel())).view(world.size, size)[world.rank]


class OffloadedZeRO3(ZeRO3):
    """Gives a plan the figures of the `zero3_offload` config. A launch reads what is offloaded from its own."""

    @classmethod
    def shares(cls, cluster: Cluster) -> ShardFractions:
        return super().shares(cluster)._replace(weights=0, optimizer=0)


def _buffer_sizes(costs: ModelCosts) -> dict[str, int]:
    """DeepSpeed's own would take 2 GB for gradients, and keep all of a model of a billion parameters gathered."""
    return {key: min(blocks * max(1, costs.largest_block), usual) for key, (blocks, usual) in _BUFFERS.items()}


def launched() -> type[ZeRO]:
    """A stage that shards nothing is left for `check` to refuse."""
    stages: dict[int, type[ZeRO]] = {2: ZeRO2, 3: ZeRO3}
    return stages.get(DeepSpeedPlugin(zero3_init_flag=False).zero_stage, ZeRO1)

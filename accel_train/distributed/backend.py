"""A backend holds a network on its devices. It loads weights, runs passes and steps the optimizer, for any task."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor, nn

from accel_train.config.settings import Settings
from accel_train.distributed import launcher
from accel_train.distributed.cluster import Cluster, Payload, Traffic
from accel_train.distributed.gathering import BlockByBlock
from accel_train.distributed.hardware import Hardware, ShardFractions
from accel_train.distributed.world import World
from accel_train.errors import UserError
from accel_train.models.costs import ModelCosts
from accel_train.models.freezing import folded, unfolded
from accel_train.models.fused_modules import WorkingWeights
from accel_train.models.networks.base import Inputs, Network
from accel_train.models.quantization import without_quantized
from accel_train.models.spec import ModelSpec
from accel_train.models.structure import Tensors, parameter_traits, saved_tensors
from accel_train.optim.optimizers import OptimizerChoice, build_optimizer, optimizer_of, set_lr

T = TypeVar("T")

_PATIENCE_WITH_SHARDS = timedelta(minutes=2)
"""A rank that has failed waits this long for the others, which may be waiting for its shard of a layer."""


class Backend(ABC):
    """All ranks call each method together. Tensors go in and out whole, one at a time, under the model's own names."""

    name: str
    shards_weights = False
    compiles_by_default = True

    def __init__(
        self,
        spec: ModelSpec,
        network: Network,
        optimizer: OptimizerChoice,
        world: World,
        hardware: Hardware,
        *,
        custom_loss: bool = False,
    ) -> None:
        """Takes a network on `meta`, whose weights are blank until `load`. A `custom_loss` may leave parts unused."""
        self.spec, self.network, self.world, self.hardware = spec, network, world, hardware
        self._choice, self._custom_loss = optimizer, custom_loss
        self._cluster = Cluster(world.size, launcher.processes_on_node())
        self._traits = parameter_traits(network.model, spec.kind)
        self.working_weights: WorkingWeights | None = None
        self._module: nn.Module = _Root(network, hardware)
        self._wrap()

    @classmethod
    @abstractmethod
    def check(cls, settings: Settings) -> None:
        """Refuses, before any work, what cannot be right, and says where the launcher's config is overruled."""

    @classmethod
    @abstractmethod
    def check_optimizer(cls, settings: Settings) -> None:
        """Is the part of `check` that needs no launch."""

    @classmethod
    def buffers(cls, cluster: Cluster, costs: ModelCosts, itemsize: int) -> int:
        """Returns the most bytes that a device holds for its collectives, with weights of this `itemsize`."""
        return 0

    @classmethod
    @abstractmethod
    def shares(cls, cluster: Cluster) -> ShardFractions:
        """Returns what one of the cluster's devices would hold. Like `traffic`, it needs no launch."""

    @classmethod
    @abstractmethod
    def traffic(cls, cluster: Cluster, payload: Payload) -> Traffic:
        """Returns what a step would send, if its collectives ran on rings."""

    @property
    def fractions(self) -> ShardFractions:
        """Returns what this device holds."""
        return self.shares(self._cluster)

    @property
    def buffer_bytes(self) -> int:
        return self.buffers(self._cluster, self.spec.costs, self.hardware.dtype.itemsize)

    def forward(self, function: Callable[[Network, Inputs], T], inputs: Inputs) -> T:
        """Calls `function(network, inputs)` under autocast, where the weights that it reads are at hand."""
        self.network.begin_pass()
        return self._module(function, inputs)

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        """Surrounds a micro-batch's forward and backward passes."""
        return nullcontext()

    @abstractmethod
    def backward(self, loss: Tensor, factor: float, loss_scale: float | None) -> None:
        """Adds `factor` times the gradient of `loss`, summed over the ranks, to the step's."""

    def step(self, lr: float, loss_scale: float | None) -> Tensor:
        """Updates the weights, and returns the gradient's norm before clipping.

        With a `loss_scale`, a norm that is not finite means that the update was skipped.
        """
        norm = self._step(lr, loss_scale)
        if self.working_weights:
            self.working_weights.refresh()
        return norm

    def keep_working_weights(self) -> None:
        """Holds half-precision copies of the matrices from now on, unless they are sharded."""
        if not self.shards_weights:
            self.working_weights = WorkingWeights(self.network.model, self.hardware.dtype)

    @torch.no_grad()
    def load(self, tensors: Tensors, *, partial: bool = False) -> None:
        """Overwrites the weights with a stream that the first rank alone reads. It has them all, unless `partial`."""
        model, slots = self.network.model, dict(saved_tensors(self.network.model))
        for name, whole in unfolded(
            model, without_quantized(model, self.world.broadcast(tensors), self.hardware.device)
        ):
            slot = slots.pop(name)
            self._overwrite(slot, whole.to(slot.dtype))
        if slots and not partial:
            raise RuntimeError(f"No weights were given for {', '.join(slots)}.")
        if self.working_weights:
            self.working_weights.refresh(frozen_too=True)

    def saved_weights(self) -> Tensors:
        """Yields what a checkpoint holds: the stock model's tensors or, under LoRA, only those that are trained."""
        if self.spec.base:
            return ((name, self._whole(tensor).detach()) for name, tensor in self._trained.items())
        model = self.network.model
        return folded(model, ((name, self._whole(tensor).detach()) for name, tensor in saved_tensors(model)))

    @abstractmethod
    def optimizer_state(self) -> Tensors:
        """Yields each tensor as `<parameter>/<state>`."""

    @abstractmethod
    def load_optimizer_state(self, tensors: Tensors) -> None:
        """Overwrites the state that a step has laid out, with a stream that the first rank alone reads."""

    def on_failure(self, recover: Callable[[Exception], object]) -> AbstractContextManager[None]:
        """Is `World.on_failure`, for a block that runs the model."""
        return self.world.on_failure(recover, _PATIENCE_WITH_SHARDS if self.shards_weights else None)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Turns dropout and gradients off meanwhile."""
        self.network.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.network.train()

    @contextmanager
    def predicting(self) -> Iterator[Network]:
        """Yields a network that each rank may run as often as it likes. Sharded weights come a block at a time."""
        with self.evaluating(), ExitStack() as stack:
            network = self.network
            if self.shards_weights:
                copy = network.like(self.spec.build(self.hardware.dtype)).eval()
                blocks = BlockByBlock(network, copy, self.world, self._gathered)
                network = stack.enter_context(blocks.running(self._whole, self.hardware.device))
            with self.hardware.autocast(cache_weights=not self.shards_weights):
                yield network

    @abstractmethod
    def _wrap(self) -> None:
        """Shards or replicates `_module`, and gives it storage."""

    @abstractmethod
    def _step(self, lr: float, loss_scale: float | None) -> Tensor: ...

    def _whole(self, tensor: Tensor) -> Tensor:
        return tensor

    def _gathered(self, block: nn.Module) -> AbstractContextManager[object]:
        """Makes a block's parameters whole meanwhile, as they are for a pass."""
        return nullcontext()

    def _overwrite(self, tensor: Tensor, whole: Tensor) -> None:
        tensor.copy_(whole)

    @cached_property
    def _trained(self) -> dict[str, nn.Parameter]:
        return {name: each for name, each in self.network.model.named_parameters() if each.requires_grad}

    @cached_property
    def _optimizer(self) -> torch.optim.Optimizer:
        traits = {each: self._traits[name] for name, each in self._trained.items()}
        return build_optimizer(self._choice, traits, self.hardware.dtype)


class TorchBackend(Backend):
    """Under DDP and FSDP2, PyTorch's optimizer works on the model's own parameters."""

    def backward(self, loss: Tensor, factor: float, loss_scale: float | None) -> None:
        (loss * (factor * self.world.size * (loss_scale or 1))).backward()  # the ranks' gradients are averaged

    def _step(self, lr: float, loss_scale: float | None) -> Tensor:
        parameters = [each for each in self._trained.values() if each.grad is not None]
        gradients = [each.grad for each in parameters if each.grad is not None]
        if loss_scale:
            torch._foreach_mul_(gradients, 1 / loss_scale)
        norm = self._whole(nn.utils.get_total_norm(gradients))
        if not loss_scale or math.isfinite(norm):  # only fp16 waits for the device
            if self._choice.global_clip:
                nn.utils.clip_grads_with_norm_(parameters, self._choice.global_clip, norm)
            set_lr(self._optimizer, lr)
            self._optimizer.step()
        self._clear_gradients()
        return norm

    def _clear_gradients(self) -> None:
        self._optimizer.zero_grad()

    def optimizer_state(self) -> Tensors:
        return ((label, self._whole(tensor)) for label, tensor in self._slots().items())

    def load_optimizer_state(self, tensors: Tensors) -> None:
        slots = self._slots()
        for label, whole in self.world.broadcast(tensors):
            if label in slots:  # ZeRO also keeps state for parameters that never get a gradient
                self._overwrite(slots[label], whole)

    def _slots(self) -> dict[str, Tensor]:
        state = self._optimizer.state
        return {
            f"{name}/{key}": slot for name, each in self._trained.items() for key, slot in state.get(each, {}).items()
        }


def refuse_wrong_on_shards(settings: Settings, *, as_dtensors: bool) -> None:
    """Refuses an optimizer that would misread pieces of tensors. ZeRO's flat ones have lost their shapes."""
    choice = optimizer_of(settings)
    if choice.needs_whole_tensors and not (as_dtensors and choice.takes_dtensors):
        configs = "fsdp2 or the ddp" if choice.takes_dtensors else "ddp"
        raise UserError(
            f"optimizer.name={choice.name} reads the shape and norm of whole tensors, and would be wrong on this "
            f"launch's shards. Add optimizer.name=adamw, or launch with the {configs} config."
        )


class _Root(nn.Module):
    """This is the one module that is wrapped. The loss is made inside its `forward`, where a wrapper's hooks see it."""

    def __init__(self, network: Network, hardware: Hardware) -> None:
        super().__init__()
        self.network, self._hardware = network, hardware

    def forward(self, function: Callable[[Network, Inputs], T], inputs: Inputs) -> T:
        with self._hardware.autocast(cache_weights=False):  # each is used once, and a cache would hold them all
            return function(self.network, inputs)

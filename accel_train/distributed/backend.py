"""A backend holds a network on its devices: it loads weights, runs passes, and steps the optimizer."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from accel_train.config.settings import Settings
from accel_train.distributed import launcher
from accel_train.distributed.hardware import Hardware, ShardFractions
from accel_train.distributed.world import World
from accel_train.errors import UserError
from accel_train.models.networks.base import Inputs, Network
from accel_train.models.spec import ModelSpec, saved_tensors
from accel_train.optim.optimizers import build_optimizer, optimizer_of, set_rate
from accel_train.tasks.base import Counts, Task

Tensors = Iterable[tuple[str, Tensor]]


class Objective(nn.Module):
    """The one module that is wrapped. The loss is made inside its `forward`, where a wrapper's hooks see it."""

    def __init__(self, network: Network, hardware: Hardware) -> None:
        super().__init__()
        self.network, self._hardware = network, hardware

    def forward(self, task: Task, inputs: Inputs) -> tuple[Tensor, Counts]:
        with self._hardware.autocast(cache_weights=False):  # each is used once, and a cache would hold them all
            return task.loss(self.network, inputs)


@dataclass(frozen=True)
class Setup:
    """What a backend is made from. The network is on the CPU, and has real weights only on the first rank."""

    network: Network
    outline: ModelSpec
    settings: Settings
    world: World
    hardware: Hardware


class MicroBatch(NamedTuple):
    inputs: Inputs
    last: bool


class Backend(ABC):
    """All ranks call each method together."""

    name: str
    shards_tensors: ClassVar[bool] = True
    """Whether the optimizer sees pieces of tensors."""
    _shards_weights = False

    def __init__(self, setup: Setup) -> None:
        self._setup, self._choice = setup, optimizer_of(setup.settings)
        self._objective: nn.Module = Objective(setup.network, setup.hardware)
        self._tensors = dict(saved_tensors(setup.network.model))

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Refuses what cannot be right, and says where the launcher's config is overruled. Called before any work."""
        if cls.shards_tensors and optimizer_of(settings).needs_whole_tensors:
            raise UserError(
                f"optimizer.name={settings.optimizer.name} reads the shape and norm of whole tensors, and would be "
                "wrong on this launch's shards. Add optimizer.name=adamw, or launch with the ddp config."
            )

    @property
    @abstractmethod
    def shares(self) -> ShardFractions: ...

    @abstractmethod
    def step(
        self, task: Task, batches: Iterable[MicroBatch], total_weight: float, rate: float, loss_scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """One update. Returns this rank's summed loss, and the gradient's norm before clipping.

        With a `loss_scale`, a norm that is not finite means that the update was skipped.
        """

    @abstractmethod
    def optimizer_state(self) -> Tensors:
        """Each under `<parameter>/<state>`."""

    @abstractmethod
    def set_optimizer_state(self, tensors: Tensors) -> None:
        """Only after a step, which is what creates the state in each backend's own layout."""

    @abstractmethod
    def _whole(self, tensor: Tensor) -> Tensor: ...

    @abstractmethod
    def _overwrite(self, tensor: Tensor, whole: Tensor) -> None: ...

    def score(self, task: Task, inputs: Inputs) -> tuple[Tensor, Counts]:
        return self._objective(task, inputs)

    def weights(self) -> Tensors:
        """Under the model's own names."""
        return ((name, self._whole(tensor).detach()) for name, tensor in self._tensors.items())

    def trained_weights(self) -> Tensors:
        """Those that are not frozen, in fp32."""
        return ((name, self._whole(tensor).detach()) for name, tensor in self._trained.items())

    @torch.no_grad()
    def set_weights(self, tensors: Tensors) -> None:
        for name, whole in tensors:
            self._overwrite(self._tensors[name], whole)

    @contextmanager
    def whole_network(self, device: torch.device | None) -> Iterator[Network | None]:
        """The network with all its weights, for decoding and export. None on a rank that gives no `device`.

        Where weights are sharded it is a copy: gathering each layer again for every token would be far slower, and
        would tie the ranks to the same number of tokens.
        """
        setup = self._setup
        if not self._shards_weights:
            yield setup.network if device else None
            return
        model = setup.outline.blank().to(device).eval() if device else None
        slots = dict(saved_tensors(model)) if model else {}
        for name, whole in self.weights():
            if model:
                slots[name].detach().copy_(whole)
        yield type(setup.network)(model, fused=setup.settings.train.fast_path is not False) if model else None

    def _new_optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self._choice, list(self._trained.values()))

    @property
    def _trained(self) -> dict[str, nn.Parameter]:
        return {
            name: each for name, each in self._tensors.items() if isinstance(each, nn.Parameter) and each.requires_grad
        }


class SteppingBackend(Backend):
    _optimizer: torch.optim.Optimizer

    @abstractmethod
    def _accumulate(self, task: Task, inputs: Inputs, factor: float, last: bool) -> Tensor:
        """Adds the gradient of `factor` times the loss, averaged over the ranks, and returns the loss."""

    def step(
        self, task: Task, batches: Iterable[MicroBatch], total_weight: float, rate: float, loss_scale: float | None
    ) -> tuple[Tensor, Tensor]:
        factor = self._setup.world.size * (loss_scale or 1) / total_weight
        losses = [self._accumulate(task, inputs, factor, last).detach() for inputs, last in batches]

        parameters = [each for each in self._trained.values() if each.grad is not None]
        gradients = [each.grad for each in parameters if each.grad is not None]
        if loss_scale:
            torch._foreach_mul_(gradients, 1 / loss_scale)
        norm = self._whole(nn.utils.get_total_norm(gradients))
        if not loss_scale or math.isfinite(norm):  # only fp16 waits for the device
            if self._choice.global_clip:
                nn.utils.clip_grads_with_norm_(parameters, self._choice.global_clip, norm)
            set_rate(self._optimizer, rate)
            self._optimizer.step()
        self._optimizer.zero_grad()
        return torch.stack(losses).sum(), norm

    def optimizer_state(self) -> Tensors:
        return ((label, self._whole(tensor)) for label, tensor in self._slots().items())

    def set_optimizer_state(self, tensors: Tensors) -> None:
        slots = self._slots()
        for label, whole in tensors:
            if label in slots:  # ZeRO also keeps state for parameters that never get a gradient
                self._overwrite(slots[label], whole)

    def _slots(self) -> dict[str, Tensor]:
        state = self._optimizer.state
        return {
            f"{name}/{key}": slot for name, each in self._trained.items() for key, slot in state.get(each, {}).items()
        }


def launched_backend() -> type[Backend]:
    """Each sharding backend is imported only if it is used: they take seconds, and DeepSpeed is an extra."""
    if launcher.asks("ACCELERATE_USE_DEEPSPEED"):
        from accel_train.distributed.zero import ZeRO

        return ZeRO
    if launcher.asks("ACCELERATE_USE_FSDP"):
        from accel_train.distributed.fsdp import FSDP2

        return FSDP2
    from accel_train.distributed.ddp import DDP

    return DDP

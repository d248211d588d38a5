"""What every backend offers: a step, and each tensor of the model and the optimizer whole, one at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from accel_train.config.settings import Settings
from accel_train.engine.cluster import Cluster
from accel_train.engine.hardware import Hardware
from accel_train.engine.sizing import Shares
from accel_train.errors import UserError
from accel_train.models.choosing import build_network
from accel_train.models.networks.base import Inputs, Network
from accel_train.models.outline import Outline, saved_tensors
from accel_train.optim.optimizers import build_optimizer, optimizer_of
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
    outline: Outline
    settings: Settings
    cluster: Cluster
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
    def shares(self) -> Shares: ...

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
        yield build_network(type(setup.network), model, setup.settings.train.fast_path) if model else None

    def _new_optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self._choice, list(self._trained.values()))

    @property
    def _trained(self) -> dict[str, nn.Parameter]:
        return {
            name: each for name, each in self._tensors.items() if isinstance(each, nn.Parameter) and each.requires_grad
        }

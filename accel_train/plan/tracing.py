"""Finds what a micro-batch takes of memory, by running it both ways on tensors that have no storage."""

import copy
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.distributed.hardware import Hardware
from accel_train.models.fused_modules import WorkingWeights
from accel_train.models.networks.base import Network
from accel_train.models.spec import ModelSpec
from accel_train.tasks.base import Task, overrides

_MOST_TRACES = 6


@dataclass(frozen=True)
class Tracer:
    """Runs a copy of the network, which may itself be on `meta`."""

    spec: ModelSpec
    network: Network
    hardware: Hardware
    checkpointing: bool
    working_weights: bool

    @torch.enable_grad()  # an evaluation may be the first to ask
    def peak(self, task: Task, batch: Batch) -> int:
        """Returns the most that the batch adds to the model's state."""
        hardware, skeleton = self.hardware, self.spec.build()
        batch = replace(batch, shares_prefixes=False)  # the next batch may have none in common
        inputs = self.network.load(batch, hardware.device)  # pinning needs real storage
        with FakeTensorMode(allow_non_fake_inputs=True), torch.random.fork_rng(devices=[]):
            network = self.network.like(_copy_on(hardware.device, skeleton)).train()
            network.distillation = self.network.distillation
            if self.working_weights:
                WorkingWeights(network.model, hardware.dtype)
            if self.checkpointing:
                network.checkpoint_blocks(hardware.device)
            for parameter in filter(attrgetter("requires_grad"), network.parameters()):
                parameter.grad = torch.empty_like(parameter)  # as in a step's second micro-batch
            with PeakMemory() as memory:
                with hardware.autocast(cache_weights=False):
                    outputs = (task.first_pass if overrides(task, "first_pass") else task.loss)(network, inputs)
                torch.stack([each.sum() for each in _tensors(outputs) if each.requires_grad]).sum().backward()
        return memory.peak


def most_that_fit(peak: Callable[[int], int], room: int, most: int) -> float:
    """Returns a count whose `peak` was seen to fit, and nearly fills the room, or else the share of one that would."""
    high, high_peak = most, peak(most)
    if high_peak <= room:
        return most
    low, low_peak = 1, peak(1)
    if low_peak > room:
        return room / low_peak
    for _ in range(_MOST_TRACES - 2):  # the peak is no straight line, since the loss's chunk stops growing
        if high - low <= 1 or low_peak > 0.95 * room:
            break
        count = max(low + 1, low + int((high - low) * (0.98 * room - low_peak) / (high_peak - low_peak)))
        if (found := peak(count)) <= room:
            low, low_peak = count, found
        else:
            high, high_peak = count, found
    return low


def _copy_on(device: torch.device, skeleton: PreTrainedModel) -> PreTrainedModel:
    """`Module.to` cannot make fake tensors, so PEFT cannot build on them either."""

    def empty(like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=device)

    parameters = {id(each): torch.nn.Parameter(empty(each), each.requires_grad) for each in skeleton.parameters()}
    return copy.deepcopy(skeleton, parameters | {id(each): empty(each) for each in skeleton.buffers()})


class PeakMemory(TorchDispatchMode):
    """Adds up the storages that operations create, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self._bytes = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._known.update(_storages((args, kwargs)))
        result = operation(*args, **kwargs or {})
        for storage in _storages(result):
            if storage not in self._known:
                self._known.add(storage)
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self._bytes += size
        self.peak = max(self.peak, self._bytes)


def _storages(tree: Any) -> list[torch.UntypedStorage]:
    return [each.untyped_storage() for each in _tensors(tree)]


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

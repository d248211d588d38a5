"""How much a micro-batch may hold under `train.micro_batch_size=auto`.

Nothing is found by running out of memory, which would strand the other ranks of a sharded run in a collective. The
answer follows from the device's total memory, so it is the same each time on the same hardware.
"""

import copy
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from accel_train import __version__
from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.data.batch import Batch
from accel_train.data.cache_folder import remembered
from accel_train.data.hashing import sample
from accel_train.data.sampler import MicroBatchLimit
from accel_train.distributed.hardware import Hardware, ShardFractions
from accel_train.generation.rope import rope_switch
from accel_train.models.networks.base import Network
from accel_train.optim.optimizers import optimizer_of
from accel_train.plan.dataset import Dataset
from accel_train.plan.model import Blueprint
from accel_train.tasks.base import Task

_TOKENS_ON_CPU, _TOKENS_ON_GPU = 4096, 65_536
"""Larger micro-batches are no faster."""
USABLE = 0.8
"""The rest is for fragmentation, the libraries' workspaces and communication."""
_ESTIMATE_MARGIN = 3


def weight_bytes(blueprint: Blueprint, hardware: Hardware) -> int:
    """Of the whole model, as it is held."""
    costs = blueprint.costs
    return 4 * costs.trained + (2 if blueprint.halves_base(hardware.dtype) else 4) * (costs.parameters - costs.trained)


def estimated_bytes(
    blueprint: Blueprint, settings: Settings, hardware: Hardware, shares: ShardFractions, *, padded: bool
) -> tuple[int, int]:
    """From the model's shapes: for its state on one device, and for each token of a micro-batch."""
    costs, checkpointing = blueprint.costs, settings.train.gradient_checkpointing
    in_fp32 = costs.trained if blueprint.halves_base(hardware.dtype) else costs.parameters
    half_copy = 2 * in_fp32 if hardware.is_half else 0
    state = shares.weights * (weight_bytes(blueprint, hardware) + half_copy)
    state += 4 * costs.trained * (shares.gradients + shares.optimizer * optimizer_of(settings).state_floats)
    if blueprint.base and blueprint.base.added_tokens:  # PEFT puts their rows into a copy, which gets a whole gradient
        state += 8 * len(blueprint.tokenizer) * costs.width
    flash = hardware.device.type == "cuda" and hardware.is_half and not blueprint.config.is_encoder_decoder
    length = 0 if flash else settings.data.max_length
    per_token = costs.bytes_per_token(length, hardware.dtype.itemsize, checkpointing=checkpointing, padded=padded)
    return int(state), per_token


def capacity_for(
    settings: Settings, hardware: Hardware, state: int, per_token: int, *, padded: bool
) -> MicroBatchLimit:
    if settings.train.micro_batch_size != "auto":
        return MicroBatchLimit(examples=settings.train.micro_batch_size)
    most = _TOKENS_ON_GPU if hardware.device.type == "cuda" else _TOKENS_ON_CPU
    return MicroBatchLimit(
        tokens=max(1, min(most, int(USABLE * hardware.memory() - state) // per_token)), padded=padded
    )


def fitting_capacity(
    blueprint: Blueprint,
    settings: Settings,
    hardware: Hardware,
    shares: ShardFractions,
    network: Network,
    dataset: Dataset,
) -> MicroBatchLimit:
    state, estimate = estimated_bytes(blueprint, settings, hardware, shares, padded=network.pads)
    switch = rope_switch(blueprint.config)

    def capacity(per_token: int) -> MicroBatchLimit:
        fitting = capacity_for(settings, hardware, state, per_token, padded=network.pads)
        return replace(fitting, apart_above=switch.length if switch else None)

    if capacity(_ESTIMATE_MARGIN * estimate) == capacity(1):  # room to spare, so a trace is not worth its seconds
        return capacity(estimate)
    try:
        return capacity(_bytes_per_token(blueprint, hardware, network, dataset))
    except Exception as error:  # a forward pass that reads values cannot run without them
        say(f"This model's memory cannot be traced ({type(error).__name__}), so a cautious estimate is used.")
        return capacity(2 * estimate)


def _bytes_per_token(blueprint: Blueprint, hardware: Hardware, network: Network, dataset: Dataset) -> int:
    """Of the longest example. It is cached, since a trace takes seconds."""
    indices = sample(len(dataset.examples), 100_000, 0)
    longest, settings = indices[dataset.examples.lengths(indices).argmax()], blueprint.settings
    batches = [dataset.collate(np.full(copies, longest), 0) for copies in (2, 4)]
    key = [
        [__version__, torch.__version__, transformers.__version__, hardware.device.type, hardware.precision],
        [blueprint.config.to_json_string(), settings.model.model_dump(mode="json"), type(network).__name__],
        [settings.task.name, settings.train.fast_path, settings.train.gradient_checkpointing],
        [batches[0].tokens.lengths.tolist(), batches[0].token_count, len(batches[0].rows)],
    ]
    origin = f"the memory of {type(blueprint.skeleton).__name__}"
    trace = partial(_traced, blueprint, hardware, network, dataset.task, batches)
    return remembered(settings.data.cache, key, origin, trace)


def _traced(blueprint: Blueprint, hardware: Hardware, real: Network, task: Task, batches: Sequence[Batch]) -> int:
    """Runs a smaller and a larger batch both ways on tensors that have shapes and no storage, and counts them."""
    loaded = [real.load(batch, hardware.device) for batch in batches]  # pinning needs real storage
    skeleton, settings = blueprint.skeleton_as_trained, blueprint.settings
    with FakeTensorMode(allow_non_fake_inputs=True), torch.random.fork_rng(devices=[]):
        model = _copy_on(hardware.device, skeleton)
        network = type(real)(model, fused=settings.train.fast_path is not False).train()
        if settings.train.gradient_checkpointing:
            network.checkpoint_blocks()
        peaks = []
        for inputs in [loaded[0], *loaded]:  # the first pass makes the gradients, which count as state
            with _PeakMemory() as memory:
                with hardware.autocast(cache_weights=False):
                    loss, _ = task.loss(network, inputs)
                memory.note_activations()
                loss.backward()
            peaks.append(memory)
    _, small, large = peaks
    # The peak may at first be set by the weights' gradients, which do not grow with the batch as activations do.
    growth = max(large.peak - small.peak, large.activations - small.activations)
    return max(1, growth // (batches[1].token_count - batches[0].token_count))


def _copy_on(device: torch.device, skeleton: PreTrainedModel) -> PreTrainedModel:
    """`Module.to` cannot make fake tensors, so PEFT cannot build on them either."""

    def empty(like: torch.Tensor) -> torch.Tensor:
        return torch.empty(like.shape, dtype=like.dtype, device=device)

    parameters = {id(each): torch.nn.Parameter(empty(each), each.requires_grad) for each in skeleton.parameters()}
    return copy.deepcopy(skeleton, parameters | {id(each): empty(each) for each in skeleton.buffers()})


class _PeakMemory(TorchDispatchMode):
    """Adds up the storages that operations create, for as long as each lives."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = self.activations = self._bytes = 0
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def note_activations(self) -> None:
        self.activations = self._bytes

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
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]

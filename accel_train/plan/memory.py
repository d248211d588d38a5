"""Works out how much a micro-batch may hold under `train.micro_batch_size=auto`.

Nothing is found by running out of memory, which would strand the other ranks of a sharded run in a collective. The
answer follows from the device's memory, so it is the same each time on a device that nobody else uses.
"""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
import transformers

from accel_train import __version__
from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.data.batch import Batch
from accel_train.data.cache_folder import cached_json, code_key
from accel_train.data.sampler import MicroBatchLimit
from accel_train.distributed.backend import Backend
from accel_train.distributed.hardware import Hardware, ShardFractions
from accel_train.generation.rope import rope_switch
from accel_train.kernels.cross_entropy import workspace_bytes
from accel_train.kernels.switches import kernels_on
from accel_train.models.costs import ModelCosts
from accel_train.models.quantization import BYTES_PER_WEIGHT
from accel_train.models.spec import ModelSpec
from accel_train.optim.optimizers import optimizer_of
from accel_train.plan.dataset import Dataset
from accel_train.plan.tracing import Tracer, most_that_fit
from accel_train.tasks.base import Task

_TOKENS_ON_CPU, _TOKENS_ON_GPU = 4096, 65_536
"""Larger micro-batches are no faster."""
USABLE = 0.8
"""The rest is for fragmentation, the libraries' workspaces and communication."""
_ESTIMATE_MARGIN = 3


class MemoryPlanner:
    """Sizes the micro-batches for a backend. All ranks call each method together, and get the same answer."""

    def __init__(self, settings: Settings, backend: Backend) -> None:
        self._settings, self._backend = settings, backend
        self._spec, self._hardware, self._network = backend.spec, backend.hardware, backend.network
        self._limits: dict[tuple[int, int], MicroBatchLimit] = {}

    def limit(self, dataset: Dataset) -> MicroBatchLimit:
        lengths = dataset.task.data.max_length, dataset.task.data.max_target_length
        if lengths not in self._limits:
            least = min(self._backend.world.gather(self._own_limit(dataset)), key=lambda each: each.tokens or 0)
            switch = rope_switch(self._spec.config)
            self._limits[lengths] = replace(least, apart_above=switch.length if switch else None)
        return self._limits[lengths]

    def state_bytes(self) -> int:
        """Returns what the weights, their copies and gradients, and the optimizer take on this device."""
        return self._estimate(self._settings, self._backend.fractions)[0]

    def pass_bytes(self, task: Task, batch: Batch) -> int:
        """Returns the most that a micro-batch adds to that."""
        checkpointing, working = self._settings.train.gradient_checkpointing, bool(self._backend.working_weights)
        return Tracer(self._spec, self._network, self._hardware, checkpointing, working).peak(task, batch)

    def _own_limit(self, dataset: Dataset) -> MicroBatchLimit:
        settings, hardware = self._settings.model_copy(update={"data": dataset.task.data}), self._hardware
        costs, most = self._spec.costs, most_tokens(hardware)
        state, estimate = self._estimate(settings, self._backend.fractions)
        padded = self._network.pads_attention(hardware.device)
        for_loss = workspace_bytes(most, costs.vocabulary, costs.width, hardware.device)
        if distillation := self._network.distillation:
            for_loss, padded = 2 * for_loss, padded or distillation.teacher.pads_attention(hardware.device)
        limit = partial(limit_for, settings, hardware, state + for_loss, padded=padded)
        if (cautious := limit(_ESTIMATE_MARGIN * estimate)).tokens in (None, most):  # a trace is not worth its seconds
            return cautious
        try:
            return MicroBatchLimit(
                tokens=self._traced_tokens(dataset, int(USABLE * hardware.memory()) - state), padded=padded
            )
        except Exception as error:  # a forward pass that reads values cannot run without them
            say(f"This model's memory cannot be traced ({type(error).__name__}), so a cautious estimate is used.")
            return limit(2 * estimate)

    def _estimate(self, settings: Settings, fractions: ShardFractions) -> tuple[int, int]:
        """Returns `estimated_bytes`, with those of any teacher, which keeps as little as a checkpointed model."""
        state, per_token = estimated_bytes(self._spec, settings, self._hardware, fractions, padded=self._network.pads)
        if distillation := self._network.distillation:
            teacher, size = distillation.teacher, self._hardware.dtype.itemsize
            state += sum(each.nbytes for each in teacher.parameters())
            costs, padded = ModelCosts.of(teacher.model), teacher.head is None
            per_token += costs.bytes_per_token(settings.data.max_length, size, checkpointing=True, padded=padded)
        return state + self._backend.buffer_bytes, per_token

    def _traced_tokens(self, dataset: Dataset, room: int) -> int:
        """Finds how many copies of the longest example fit. The result is cached, since that takes seconds."""
        settings, hardware, (longest, length) = self._settings, self._hardware, dataset.longest()
        one = dataset.collate(np.full(1, longest), 0)
        key = [
            [__version__, torch.__version__, transformers.__version__, hardware.device.type, hardware.precision],
            [self._spec.config.to_json_string(), settings.model.model_dump(mode="json"), type(self._network).__name__],
            [settings.task.name, settings.train.fast_path, settings.train.gradient_checkpointing],
            [code_key(type(dataset.task)), one.tokens.lengths.tolist(), one.token_count, len(one.rows)],
            [room, kernels_on(hardware.device), bool(self._backend.working_weights), settings.distill.teacher],
        ]

        def peak(copies: int) -> int:
            return self.pass_bytes(dataset.task, dataset.collate(np.full(copies, longest), 0))

        def tokens() -> int:
            most = most_tokens(hardware)
            return max(1, min(most, int(length * most_that_fit(peak, room, -(-most // length)))))

        return cached_json(settings.data.cache, key, f"the memory of {type(self._network.model).__name__}", tokens)


def estimated_bytes(
    spec: ModelSpec, settings: Settings, hardware: Hardware, fractions: ShardFractions, *, padded: bool
) -> tuple[int, int]:
    """Returns, from the model's shapes, the bytes of its state on one device, and those of each token in a pass."""
    costs, checkpointing = spec.costs, settings.train.gradient_checkpointing
    in_fp32 = costs.trained if spec.halves_base(hardware.dtype) else costs.parameters - spec.quantized_weights
    half_copy = 2 * in_fp32 if hardware.is_half and fractions.weights == 1 else 0  # shards have none
    state = fractions.weights * (_weight_bytes(spec, hardware) + half_copy)
    state += (1 - fractions.weights) * BYTES_PER_WEIGHT * spec.quantized_weights  # which are never sharded
    state += 4 * costs.trained * (fractions.gradients + fractions.optimizer * optimizer_of(settings).state_floats)
    if spec.base and spec.base.added_tokens:  # PEFT puts their rows into a copy, which gets a whole gradient
        state += 8 * len(spec.tokenizer) * costs.width
    flash = hardware.device.type == "cuda" and hardware.is_half and not spec.config.is_encoder_decoder
    length = 0 if flash else settings.data.max_length
    per_token = costs.bytes_per_token(length, hardware.dtype.itemsize, checkpointing=checkpointing, padded=padded)
    return int(state), per_token


def checkpoint_bytes(spec: ModelSpec, settings: Settings) -> float:
    costs = spec.costs
    weights = costs.trained if spec.base else costs.parameters
    return 4 * (weights + costs.trained * optimizer_of(settings).state_floats)


def limit_for(settings: Settings, hardware: Hardware, state: int, per_token: int, *, padded: bool) -> MicroBatchLimit:
    if settings.train.micro_batch_size != "auto":
        return MicroBatchLimit(examples=settings.train.micro_batch_size)
    tokens = max(1, min(most_tokens(hardware), int(USABLE * hardware.memory() - state) // per_token))
    return MicroBatchLimit(tokens=tokens, padded=padded)


def most_tokens(hardware: Hardware) -> int:
    return _TOKENS_ON_CPU if hardware.device.type == "cpu" else _TOKENS_ON_GPU


def _weight_bytes(spec: ModelSpec, hardware: Hardware) -> int:
    trained, packed = spec.costs.trained, spec.quantized_weights
    frozen = (2 if spec.halves_base(hardware.dtype) else 4) * (spec.costs.parameters - trained - packed)
    return int(4 * trained + frozen + BYTES_PER_WEIGHT * packed)

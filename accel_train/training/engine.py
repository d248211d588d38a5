"""A model on its device, ready to run batches."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.data.sampler import MicroBatchLimit, split_step
from accel_train.distributed.backend import Backend, Setup, Tensors
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.world import World
from accel_train.errors import RunError
from accel_train.models.fast_path import choose_network
from accel_train.models.freezing import folded, unfolded
from accel_train.models.networks.base import Network
from accel_train.models.spec import ModelSpec
from accel_train.plan.dataset import Dataset
from accel_train.plan.memory import estimated_bytes, fitting_capacity, weight_bytes
from accel_train.plan.model import Blueprint
from accel_train.tasks.base import Counts, Task


class Engine:
    def __init__(self, blueprint: Blueprint, hardware: Hardware, world: World, backend: type[Backend]) -> None:
        """Only the first rank reads or draws weights. The others start blank, and the backend fills them."""
        self.blueprint, self.hardware, self.world = blueprint, hardware, world
        settings, train = blueprint.settings, blueprint.settings.train
        model: PreTrainedModel | None = None

        def load() -> ModelSpec:
            nonlocal model
            model, outline = blueprint.load(hardware.dtype)
            return outline

        self.outline = world.on_main(load)
        if model is None:
            model = self.outline.blank()
        verdicts = world.gather(choose_network(model, blueprint.kind, train.fast_path, hardware.device, hardware.dtype))
        self.network = max(verdicts, key=lambda each: each.pads)(model, fused=train.fast_path is not False).train()
        if train.gradient_checkpointing:
            self.network.checkpoint_blocks()
        with out_of_memory(1):
            self.backend = backend(Setup(self.network, self.outline, settings, world, hardware))
        self._capacities: dict[tuple[int, int], MicroBatchLimit] = {}

    def capacity(self, dataset: Dataset) -> MicroBatchLimit:
        """The same on every rank, since each works out the whole deal."""
        settings = self.blueprint.settings.model_copy(update={"data": dataset.task.data})
        lengths = settings.data.max_length, settings.data.max_target_length
        if lengths not in self._capacities:
            own = fitting_capacity(self.blueprint, settings, self.hardware, self.backend.shares, self.network, dataset)
            self._capacities[lengths] = min(self.world.gather(own), key=lambda each: each.tokens or 0)
        return self._capacities[lengths]

    def micro_batches(
        self, dataset: Dataset, indices: Ints, key: int, capacity: MicroBatchLimit
    ) -> Iterator[tuple[Batch, int]]:
        """This rank's micro-batches, each with how many it holds: 0 if it only keeps the rank in step."""
        lengths = dataset.examples.lengths(indices)
        for places in split_step(lengths, self.world.size, capacity)[self.world.rank]:
            if len(places):
                yield dataset.collate(indices[places], key), len(places)
            else:
                yield dataset.collate(indices[[lengths.argmin()]], key).weightless(), 0

    def score(self, task: Task, batch: Batch) -> tuple[Tensor, Counts]:
        with self._evaluating():
            return self.backend.score(task, self.network.load(batch, self.hardware.device))

    def weights(self) -> Tensors:
        """The tensors of the stock model, as a checkpoint holds them."""
        return folded(self.network.model, self.backend.weights())

    def set_weights(self, tensors: Tensors) -> None:
        """From a checkpoint's tensors."""
        self.backend.set_weights(unfolded(self.network.model, tensors))

    def has_room_to_predict(self) -> bool:
        blueprint, shares = self.blueprint, self.backend.shares
        state, _ = estimated_bytes(
            blueprint, blueprint.settings, self.hardware, shares._replace(gradients=0), padded=False
        )
        fits = shares.weights == 1 or state + weight_bytes(blueprint, self.hardware) < self.hardware.memory()
        return not self.world.any(not fits)

    @contextmanager
    def predicting(self) -> Iterator[Network]:
        """The whole network on this rank's device, free of the other ranks."""
        with self._evaluating(), self.backend.whole_network(self.hardware.device) as network, self.hardware.autocast():
            assert network is not None
            yield network

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        self.network.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            self.network.train()


@contextmanager
def out_of_memory(examples: int, otherwise: str = "") -> Iterator[None]:
    """Says what to set, if a pass of this many examples does not fit."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        remedy = f"Add train.micro_batch_size={examples // 2}, which leaves the result as it is"
        if examples == 1:
            remedy = "Add train.gradient_checkpointing=true, lower data.max_length, or launch with the fsdp2 config"
        raise RunError(f"Out of memory, with {examples} in a micro-batch. {remedy}{otherwise}.") from error

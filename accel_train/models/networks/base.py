"""A network runs a stock model on a batch. Each of its outputs means the same on every network."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.kernels.cross_entropy import (
    OutputLayer,
    Teacher,
    distilled_cross_entropy,
    linear_cross_entropy,
    linear_log_probs,
    linear_scores,
    soft_capped,
)
from accel_train.kernels.layout import Layout, plan_layout, to_device
from accel_train.kernels.matmul import linear
from accel_train.models.freezing import rows_folded, weight_of
from accel_train.models.fused_modules import fuse_modules
from accel_train.models.networks.buckets import in_buckets
from accel_train.models.structure import blocks_of, embedder_of, first_position, logit_scale

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Inputs:
    """This is a `Batch` as tensors on the device."""

    arguments: dict[str, Any]
    rows: Tensor  # [labels]
    targets: Tensor  # [labels, ...]
    """This is `Batch.targets`, with a row for each label."""
    weights: Tensor  # [labels]
    """This is each label's weight."""
    extras: dict[str, Tensor]
    """This is `Batch.extras`, as a dict of tensors."""
    sequence_ids: Tensor  # [labels]
    """This is the number of each label's sequence."""
    sequence_count: int
    """This is the number of sequences."""
    for_teacher: "Inputs | None" = None

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """Adds up a tensor of shape [labels, ...] within each sequence, and returns [sequences, ...]."""
        return values.new_zeros(self.sequence_count, *values.shape[1:]).index_add(0, self.sequence_ids, values)


class Distillation(NamedTuple):
    """It is no module, so that backends neither shard nor save the teacher."""

    teacher: "Network"
    weight: float
    temperature: float
    classes: Tensor | None
    """These are a classifier's classes, as its teacher numbers them."""

    @torch.no_grad()
    def taught(self, inputs: Inputs) -> Teacher:
        assert inputs.for_teacher is not None
        if self.teacher.head is not None:
            return Teacher(*self.teacher._before_head(inputs.for_teacher), self.weight, self.temperature)
        logits = self.teacher.logits(inputs.for_teacher)
        return Teacher(logits if self.classes is None else logits[:, self.classes], None, self.weight, self.temperature)


class Network(nn.Module):
    """A network runs a stock model on a batch's `Inputs`. Each call runs the model once."""

    pads: ClassVar[bool] = False

    def __init__(self, model: PreTrainedModel, *, fused: bool = False) -> None:
        super().__init__()
        if fused:
            fuse_modules(model)
        self.model, self._fused = model, fused
        self.blocks = blocks_of(model)
        """A block is the unit of gradient checkpointing, compiling and sharding."""
        self.shared_layers: list[nn.Module] = []
        """These lie in a block but run outside it, so they are sharded on their own."""
        self.replays_graphs = False
        """If the blocks are CUDA graphs, batches are padded to a few sizes."""
        self.may_share_prefixes = False
        """If it is true, a batch that asks for it has its common prefixes computed once."""
        self.distillation: Distillation | None = None
        """With one, `cross_entropy` learns from a teacher wherever it records gradients."""
        self._first_position = first_position(model)
        self._cap: float | None = getattr(model.config, "final_logit_softcapping", None)
        self._logit_scale = logit_scale(model.config)
        self._forwards: dict[nn.Module, Forward] = {}
        self._compiler: Callable[[Forward], Forward] | None = None
        self._embedders: list[nn.Module] = []
        self._checkpointing: dict[str, Any] | None = None
        self._stream_dtype: torch.dtype | None = None

    @property
    def head(self) -> nn.Linear | None:
        """Returns the output layer, which the loss applies itself, or None if `forward` gives logits."""
        return self.model.get_output_embeddings()

    def pads_attention(self, device: torch.device) -> bool:
        """Tells whether each sequence takes as much memory as the longest."""
        return self.pads

    def arguments(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        raise NotImplementedError

    def forward(self, inputs: Inputs) -> Tensor:
        """Returns [labels, width], which is what `head` reads at the labelled rows."""
        raise NotImplementedError

    def load(self, batch: Batch, device: torch.device) -> Inputs:
        """Does all the host's work for a batch. It is safe on another thread."""
        weights = np.ones(len(batch.rows), np.float32) if batch.weights is None else batch.weights
        return Inputs(
            self.arguments(batch, device),
            rows=to_device(self._rows(batch), device),
            targets=to_device(batch.targets, device),
            weights=to_device(weights, device),
            extras={name: to_device(each, device) for name, each in batch.extras.items()},
            sequence_ids=to_device(batch.tokens.row[batch.rows], device),
            sequence_count=len(batch.tokens.lengths),
            for_teacher=self.distillation.teacher.load(batch, device) if self.distillation else None,
        )

    def begin_pass(self) -> None:
        """Tells the CUDA graphs that nothing of the last micro-batch is still needed."""
        if self.replays_graphs:
            torch.compiler.cudagraph_mark_step_begin()

    def hidden(self, inputs: Inputs) -> Tensor:
        """Returns [labels, width] in fp32: the backbone's last hidden states, before any layer of a head."""
        raise NotImplementedError

    def logits(self, inputs: Inputs) -> Tensor:
        """Returns [labels, classes] in fp32. A classifier has one label for each sequence."""
        if self.head is None:
            return self(inputs).float()
        features, layer = self._before_head(inputs)
        return soft_capped(linear(features, layer.weight, layer.bias).float(), layer.cap)

    def log_probs(self, inputs: Inputs) -> Tensor:
        """Returns [labels] in fp32: each target's log-probability. The fast path never holds all the logits."""
        if self.head is None:
            return -F.cross_entropy(self.logits(inputs), inputs.targets, reduction="none")
        return linear_log_probs(*self._before_head(inputs), inputs.targets)

    def cross_entropy(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """Returns the weighted sum of the labels' losses and, where no gradient is recorded, the likeliest classes."""
        if not torch.is_grad_enabled():
            losses, guesses = self.scores(inputs)
            return (losses * inputs.weights).sum(), guesses
        teacher = self.distillation.taught(inputs) if self.distillation else None
        if self.head is not None:
            return linear_cross_entropy(*self._before_head(inputs), inputs.targets, inputs.weights, teacher), None
        if teacher:
            return distilled_cross_entropy(self.logits(inputs), inputs.targets, inputs.weights, teacher), None
        return -(self.log_probs(inputs) * inputs.weights).sum(), None

    @torch.no_grad()
    def scores(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Returns each label's loss and likeliest class, with no gradient."""
        if self.head is None:
            logits = self.logits(inputs)
            return F.cross_entropy(logits, inputs.targets, reduction="none"), logits.argmax(1)
        return linear_scores(*self._before_head(inputs), inputs.targets)

    def like(self, model: PreTrainedModel) -> Self:
        """Returns a network of the same kind for another copy of the model."""
        network = type(self)(model, fused=self._fused)
        if self._stream_dtype:
            network.cast_stream(self._stream_dtype)
        return network

    def cast_stream(self, dtype: torch.dtype) -> None:
        """Keeps the residual stream, which passes from block to block, in this type. Autocast leaves it in fp32."""
        self._stream_dtype = dtype
        self._wrap_blocks()

    def keep_all_rows(self) -> None:
        """Makes every block's output right at every token from now on, and not only where the loss reads it."""

    def compile_blocks(self, compiler: Callable[[Forward], Forward]) -> None:
        self.keep_all_rows()  # or the last block would be compiled again for every batch
        self._compiler = compiler
        self._wrap_blocks()

    def compile_embedder(self, compiler: Callable[[Forward], Forward]) -> None:
        """Compiles what makes the first block's input, if one module does. Plain, it makes many passes in fp32."""
        if embedder := embedder_of(self.model):
            embedder.forward = compiler(partial(self._into_stream, embedder.forward))
            self._embedders = [embedder]

    def prepare_for_graphs(self) -> None:
        """Readies it for blocks that are replayed as CUDA graphs."""
        self.replays_graphs, self.may_share_prefixes = True, False  # the distinct tokens would fill no bucket
        for parameter in (each for block in self.blocks for each in block.parameters() if each.requires_grad):
            parameter.register_hook(partial(_out_of_the_graph, parameter))

    def checkpoint_blocks(self, device: torch.device) -> None:
        self._checkpointing = {"context_fn": _with_same_draws_on_mps} if device.type == "mps" else {}
        self._wrap_blocks()

    @contextmanager
    def stock(self) -> Iterator[PreTrainedModel]:
        """Yields the model with its own forward pass, for decoding and saving."""
        changed = (each for each in (*self.blocks, *self._embedders) if "forward" in vars(each))
        forwards = {module: vars(module).pop("forward") for module in changed}
        try:
            with rows_folded(self.model):
                yield self.model
        finally:
            for module, forward in forwards.items():
                module.forward = forward

    def _run_as(self, block: nn.Module, forward: Forward) -> None:
        """Replaces only its `forward`, so that the hooks of a sharding backend still run."""
        block.forward = self._forwards[block] = forward

    def _wrap_blocks(self) -> None:
        for block in self.blocks:
            forward = self._forwards.setdefault(block, block.forward)
            if self._checkpointing is not None:  # inside the compiler, or another variant might recompute the block
                forward = partial(checkpoint, forward, use_reentrant=False, **self._checkpointing)
            if self._compiler:
                forward = self._compiler(forward)
            block.forward = partial(self._on_stream, forward) if self._stream_dtype else forward

    def _on_stream(self, forward: Forward, x: Tensor, *arguments: Any, **options: Any) -> Any:
        return forward(x.to(self._stream_dtype), *arguments, **options)

    def _into_stream(self, forward: Forward, *arguments: Any, **options: Any) -> Any:
        x = forward(*arguments, **options)
        return x.to(self._stream_dtype) if isinstance(x, Tensor) else x

    def _before_head(self, inputs: Inputs) -> tuple[Tensor, OutputLayer]:
        """Returns what the output layer reads, and that layer. A scale on the logits is applied to both instead."""
        features, head, scale = self(inputs), self.head, self._logit_scale
        assert head is not None
        bias: Tensor | None = head.bias
        if scale != 1:
            features, bias = features * scale, None if bias is None else bias * scale
        return features, OutputLayer(weight_of(head), bias, self._cap)

    def _shaped(self, batch: Batch) -> Batch:
        return in_buckets(batch) if self.replays_graphs else batch

    def _layout(self, lengths: Ints, device: torch.device, key_lengths: Ints | None = None) -> Layout:
        padded = self.pads_attention(device)
        return plan_layout(lengths, device, key_lengths, padded=padded, bucketed=self.replays_graphs)

    def _rows(self, batch: Batch) -> Ints:
        return batch.rows

    def _positions(self, batch: Batch) -> Ints:
        return batch.position_ids + self._first_position


def _with_same_draws_on_mps() -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """PyTorch winds back any device's generator but a Mac's, where a recomputed block would drop out other elements."""

    @contextmanager
    def wound_back(state: Tensor) -> Iterator[None]:
        present = torch.mps.get_rng_state()
        torch.mps.set_rng_state(state)
        try:
            yield
        finally:
            torch.mps.set_rng_state(present)

    return nullcontext(), wound_back(torch.mps.get_rng_state())


def _out_of_the_graph(parameter: nn.Parameter, gradient: Tensor) -> Tensor:
    """Copies a step's first gradient, which autograd would keep where the next replay overwrites it."""
    return gradient.clone() if parameter.grad is None else gradient

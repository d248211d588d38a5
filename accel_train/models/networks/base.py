"""A network runs a stock model on a batch. Each of its outputs means the same on every network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.kernels.cross_entropy import linear_cross_entropy, linear_log_probs, linear_scores, soft_capped
from accel_train.kernels.layout import to_device
from accel_train.kernels.matmul import linear
from accel_train.models.freezing import rows_folded, weight_of
from accel_train.models.fused_modules import fuse_modules
from accel_train.models.structure import blocks_of, first_position

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Inputs:
    """This is a `Batch` on the device, in the form that one network takes."""

    arguments: dict[str, Any]
    rows: Tensor  # [labels]
    targets: Tensor  # [labels, ...]
    weights: Tensor  # [labels]
    extras: dict[str, Tensor]
    sequence_ids: Tensor  # [labels]
    """Each label is in the sequence with this number."""
    sequence_count: int

    def sum_by_sequence(self, values: Tensor) -> Tensor:
        """Adds up [labels, ...] within each sequence, to [sequences, ...]."""
        return values.new_zeros(self.sequence_count, *values.shape[1:]).index_add(0, self.sequence_ids, values)


class Network(nn.Module):
    """Runs a stock model, whose parameters it shares, on a batch."""

    pads: ClassVar[bool] = False

    def __init__(self, model: PreTrainedModel, *, fused: bool = False) -> None:
        super().__init__()
        if fused:
            fuse_modules(model)
        self.model, self._fused = model, fused
        self.blocks = blocks_of(model)
        """A block is the unit of gradient checkpointing, compiling and sharding."""
        self._first_position = first_position(model)
        self._cap: float | None = getattr(model.config, "final_logit_softcapping", None)
        self._forwards: dict[nn.Module, Forward] = {}
        self._compiler: Callable[[Forward], Forward] | None = None
        self._checkpointing = False

    @property
    def head(self) -> nn.Linear | None:
        """Returns the output layer, which the loss applies itself, or None if `forward` gives logits."""
        return self.model.get_output_embeddings()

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
        )

    def hidden(self, inputs: Inputs) -> Tensor:
        """Returns [labels, width] in fp32: the backbone's last hidden states, before any layer of a head."""
        raise NotImplementedError

    def logits(self, inputs: Inputs) -> Tensor:
        """Returns [labels, classes] in fp32. A classifier has one label for each sequence."""
        features, head = self(inputs), self.head
        if head is None:
            return features.float()
        return soft_capped(linear(features, weight_of(head), head.bias).float(), self._cap)

    def log_probs(self, inputs: Inputs) -> Tensor:
        """Returns [labels] in fp32: each target's log-probability. The fast path never holds all the logits."""
        features, head = self(inputs), self.head
        if head is None:
            return -F.cross_entropy(features.float(), inputs.targets, reduction="none")
        return linear_log_probs(features, weight_of(head), head.bias, inputs.targets, self._cap)

    def cross_entropy(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """Returns the weighted sum of the labels' losses and, where no gradient is recorded, the likeliest classes."""
        if not torch.is_grad_enabled():
            losses, guesses = self.scores(inputs)
            return (losses * inputs.weights).sum(), guesses
        if (head := self.head) is None:
            return -(self.log_probs(inputs) * inputs.weights).sum(), None
        features = self(inputs)
        return linear_cross_entropy(
            features, weight_of(head), head.bias, inputs.targets, inputs.weights, self._cap
        ), None

    @torch.no_grad()
    def scores(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """Returns each label's loss and likeliest class, with no gradient."""
        features, head = self(inputs), self.head
        if head is None:
            return F.cross_entropy(features.float(), inputs.targets, reduction="none"), features.argmax(1)
        return linear_scores(features, weight_of(head), head.bias, inputs.targets, self._cap)

    def like(self, model: PreTrainedModel) -> Self:
        """Returns a network of the same kind for another copy of the model."""
        return type(self)(model, fused=self._fused)

    def keep_all_rows(self) -> None:
        """Makes every block's output right at every token from now on, and not only where the loss reads it."""

    def compile_blocks(self, compiler: Callable[[Forward], Forward]) -> None:
        self.keep_all_rows()  # or the last block would be compiled again for every batch
        self._compiler = compiler
        self._wrap_blocks()

    def checkpoint_blocks(self) -> None:
        self._checkpointing = True
        self._wrap_blocks()

    @contextmanager
    def stock(self) -> Iterator[PreTrainedModel]:
        """Yields the model with its own forward pass, for decoding and saving."""
        forwards = {block: vars(block).pop("forward") for block in self.blocks if "forward" in vars(block)}
        try:
            with rows_folded(self.model):
                yield self.model
        finally:
            for block, forward in forwards.items():
                block.forward = forward

    def _run_as(self, block: nn.Module, forward: Forward) -> None:
        """Replaces only its `forward`, so that the hooks of a sharding backend still run."""
        block.forward = self._forwards[block] = forward

    def _wrap_blocks(self) -> None:
        for block in self.blocks:
            forward = self._forwards.setdefault(block, block.forward)
            if self._checkpointing:  # inside the compiler: outside it, a block may be recomputed by another variant
                forward = partial(checkpoint, forward, use_reentrant=False)
            block.forward = self._compiler(forward) if self._compiler else forward

    def _rows(self, batch: Batch) -> Ints:
        return batch.rows

    def _positions(self, batch: Batch) -> Ints:
        return batch.position_ids + self._first_position

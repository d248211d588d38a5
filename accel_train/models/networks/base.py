"""What all networks share: their inputs, their blocks and their loss."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.kernels.cross_entropy import linear_cross_entropy
from accel_train.kernels.layout import to_device
from accel_train.models.freezing import rows_folded, weight_of
from accel_train.models.loading import first_position

Forward = Callable[..., Any]


@dataclass(frozen=True)
class Inputs:
    """A `Batch` on the device, in the form that one network takes."""

    arguments: dict[str, Any]
    rows: Tensor  # [labels]
    targets: Tensor  # [labels]
    weights: Tensor  # [labels]


class Network(nn.Module):
    """Runs a stock model, whose parameters it shares, on a batch."""

    pads: ClassVar[bool] = False

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model
        self.blocks = blocks_of(model)
        """The unit of gradient checkpointing, compiling and sharding."""
        self._first_position = first_position(model)
        self._forwards: dict[nn.Module, Forward] = {}
        self._compiler: Callable[[Forward], Forward] | None = None
        self._checkpointing = False

    @property
    def head(self) -> nn.Linear | None:
        """The output layer, which the loss applies itself; None if `forward` gives logits."""
        return self.model.get_output_embeddings()

    def arguments(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        raise NotImplementedError

    def forward(self, inputs: Inputs) -> Tensor:
        """[labels, width]: what `head` reads at the labelled rows."""
        raise NotImplementedError

    def load(self, batch: Batch, device: torch.device) -> Inputs:
        """Does all the host's work for a batch. Safe on another thread."""
        weights = np.ones(len(batch.rows), np.float32) if batch.weights is None else batch.weights
        labels = (to_device(each, device) for each in (self._rows(batch), batch.targets, weights))
        return Inputs(self.arguments(batch, device), *labels)

    def cross_entropy(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The weighted sum of the labels' losses and, where no gradient is recorded, the likeliest classes."""
        features, head = self(inputs), self.head
        if head is not None:
            return linear_cross_entropy(features, weight_of(head), head.bias, inputs.targets, inputs.weights)
        loss = (F.cross_entropy(features.float(), inputs.targets, reduction="none") * inputs.weights).sum()
        return loss, None if torch.is_grad_enabled() else features.argmax(1)

    def compile_blocks(self, compiler: Callable[[Forward], Forward]) -> None:
        self._compiler = compiler
        self._wrap_blocks()

    def checkpoint_blocks(self) -> None:
        self._checkpointing = True
        self._wrap_blocks()

    @contextmanager
    def stock(self) -> Iterator[PreTrainedModel]:
        """The model with its own forward pass, for decoding and saving."""
        forwards = {block: vars(block).pop("forward") for block in self.blocks if "forward" in vars(block)}
        try:
            with rows_folded(self.model):
                yield self.model
        finally:
            for block, forward in forwards.items():
                block.forward = forward

    def _run_as(self, block: nn.Module, forward: Forward) -> None:
        """The block is still what gets called, so that the hooks of a sharding backend run."""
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


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """The members of the outermost lists of layers."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks_of(child)]

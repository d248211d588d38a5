"""What training a model costs, estimated from its shapes."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import nn
from transformers import PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.models.networks.base import blocks_of


@dataclass(frozen=True)
class Costs:
    parameters: int
    layers: int
    width: int
    heads: int
    vocabulary: int
    """0 for a classifier."""
    matrix_weights: int
    """In the blocks that each of a batch's `tokens` passes through."""
    source_matrix_weights: int
    """The same for its `source`."""
    features: int
    """Inputs and outputs of the blocks' matrices, for one token."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        def matrices(module: nn.Module) -> list[nn.Parameter]:
            return [each for block in blocks_of(module) for each in block.parameters() if each.ndim >= 2]

        config = model.config
        source = matrices(model.get_encoder()) if config.is_encoder_decoder else []
        own = matrices(model.get_decoder() if config.is_encoder_decoder else model)
        return cls(
            parameters=sum(each.numel() for each in model.parameters()),
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            heads=getattr(config, "num_attention_heads", 0),
            vocabulary=0 if model.get_output_embeddings() is None else config.vocab_size,
            matrix_weights=sum(each.numel() for each in own),
            source_matrix_weights=sum(each.numel() for each in source),
            features=sum(sum(each.shape) for each in own),
        )

    def flops(self, batch: Batch) -> float:
        """The useful arithmetic of a forward and a backward pass: 6 for each multiplication in the forward one."""
        lengths = batch.tokens.lengths.astype(float)
        products = self.matrix_weights * lengths.sum() + self.vocabulary * self.width * len(batch.rows)
        pairs = lengths @ lengths
        if batch.source:
            products += self.source_matrix_weights * len(batch.source.values)
            pairs += np.dot(batch.source.lengths, batch.source.lengths + lengths)
        return float(6 * (products + 2 * self.layers * self.width * pairs))

    def bytes_per_token(self, length: int, float_bytes: int, *, checkpointing: bool, padded: bool) -> int:
        """What the backward pass needs kept, in sequences of `length`, where attention keeps its scores."""
        kept = (self.features + 3 * self.layers * self.heads * length) * float_bytes + 8 * self.layers * self.width
        if checkpointing:
            kept = kept // self.layers + 4 * self.layers * self.width
        return kept + (12 * self.vocabulary if padded else 0)

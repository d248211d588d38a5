"""Estimates from a model's shapes what it costs to train."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from torch import nn
from transformers import PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.models.structure import blocks_of


@dataclass(frozen=True)
class ModelCosts:
    """Holds the counts from which a batch's arithmetic and memory are estimated."""

    parameters: int
    trained: int
    """This many of the parameters are trained."""
    largest_block: int
    """No block has more parameters."""
    outside_blocks: int
    """This many are in none, such as those of the embeddings and the head."""
    layers: int
    width: int
    heads: int
    vocabulary: int
    """It is 0 for a classifier."""
    products: int
    """The blocks' matrices take this many multiplications, forward and backward, for each of a batch's `tokens`."""
    source_products: int
    """They take this many for each token of its `source`."""
    head_passes: int
    """The output layer takes this many matrix products: see `_passes`."""
    attention_passes: float
    """Attention takes this many, on average over the blocks."""
    features: int
    """The blocks' matrices have this many inputs and outputs for one token."""

    @classmethod
    def of(cls, model: PreTrainedModel) -> Self:
        def matrices(module: nn.Module) -> list[nn.Parameter]:
            return [each for block in blocks_of(module) for each in block.parameters() if each.ndim >= 2]

        config, head, passes = model.config, model.get_output_embeddings(), _passes(model)
        source = matrices(model.get_encoder()) if config.is_encoder_decoder else []
        own = matrices(model.get_decoder() if config.is_encoder_decoder else model)
        attention = [3 if any(passes[one] > 1 for one in each.parameters()) else 1 for each in blocks_of(model)]
        adapters = {each for name, each in model.named_parameters() if ".lora_" in name}  # they keep the same inputs
        blocks = [sum(each.numel() for each in block.parameters()) for block in blocks_of(model)]
        return cls(
            parameters=(parameters := sum(each.numel() for each in model.parameters())),
            trained=sum(each.numel() for each in model.parameters() if each.requires_grad),
            largest_block=max(blocks, default=0),
            outside_blocks=parameters - sum(blocks),
            layers=config.num_hidden_layers,
            width=config.hidden_size,
            heads=getattr(config, "num_attention_heads", 0),
            vocabulary=0 if head is None else config.vocab_size,
            products=sum(passes[each] * each.numel() for each in own),
            source_products=sum(passes[each] * each.numel() for each in source),
            head_passes=0 if head is None else 2 + max(head.parameters(), key=nn.Parameter.numel).requires_grad,
            attention_passes=sum(attention) / len(attention) if attention else 3,
            features=sum(sum(each.shape) for each in own if each not in adapters),
        )

    def flops(self, batch: Batch) -> float:
        """Returns the useful FLOPs of a forward and a backward pass: 2 for each multiplication."""
        lengths = batch.tokens.lengths.astype(float)
        products = self.products * lengths.sum() + self.head_passes * self.vocabulary * self.width * len(batch.rows)
        pairs = lengths @ lengths
        if batch.source:
            products += self.source_products * len(batch.source.values)
            pairs += np.dot(batch.source.lengths, batch.source.lengths + lengths)
        return float(2 * (products + self.attention_passes * 2 * self.layers * self.width * pairs))

    def bytes_per_token(self, length: int, float_bytes: int, *, checkpointing: bool, padded: bool) -> int:
        """Returns what is kept for the backward pass, in sequences of `length`, if attention keeps its scores."""
        kept = (self.features + 3 * self.layers * self.heads * length) * float_bytes + 8 * self.layers * self.width
        if checkpointing:
            kept = kept // self.layers + 4 * self.layers * self.width
        return kept + (12 * self.vocabulary if padded else 0)


def _passes(model: nn.Module) -> dict[nn.Parameter, int]:
    """Counts each matrix's products: one forward, one for its own gradient, and one for its input's.

    The last is needed only above something that is trained, and a model lists its parameters from the bottom up.
    """
    passes, reached = {}, False
    for parameter in model.parameters():
        reached |= parameter.requires_grad
        passes[parameter] = 1 + reached + parameter.requires_grad
    return passes

"""The T5 family has a flat forward pass of ours, since the stock one would build a [tokens, tokens] bias."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.kernels.attention import AttentionConfig, attend
from accel_train.kernels.layout import Layout, plan_layout, to_device
from accel_train.models.networks.base import Inputs, Network


class T5(Network):
    """Runs the stock layers of T5, v1.1, Flan-T5 or mT5 on a flat batch."""

    def __init__(self, model: PreTrainedModel, *, fused: bool = False) -> None:
        super().__init__(model, fused=fused)
        for block in self.blocks:
            self._run_as(block, partial(_block, block))
        self._scale = model.model_dim**-0.5 if getattr(model.config, "scale_decoder_outputs", False) else 1.0

    def arguments(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        assert batch.source is not None
        source, target = batch.source, batch.tokens
        return {
            "source": to_device(source.values, device),
            "target": to_device(target.values, device),
            "within_source": plan_layout(source.lengths, device),
            "within_target": plan_layout(target.lengths, device),
            "across": plan_layout(target.lengths, device, source.lengths),
        }

    def forward(self, inputs: Inputs) -> Tensor:
        return self._decoded(inputs) * self._scale

    def hidden(self, inputs: Inputs) -> Tensor:
        return self._decoded(inputs).float()

    def _decoded(self, inputs: Inputs) -> Tensor:
        given = inputs.arguments
        memory = _stack(self.model.encoder, given["source"], given["within_source"])
        hidden = _stack(self.model.decoder, given["target"], given["within_target"], memory, given["across"])
        return hidden.index_select(0, inputs.rows)


def _stack(stack: Any, ids: Tensor, within: Layout, *across: Any) -> Tensor:
    """Takes [tokens] to [tokens, width]."""
    first, *others = stack.block
    x, bias = first(stack.dropout(stack.embed_tokens(ids)), None, within, *across)
    for block in others:
        x, _ = block(x, bias, within, *across)
    return stack.dropout(stack.final_layer_norm(x))


def _block(
    block: Any,
    x: Tensor,  # [tokens, width]
    bias: Tensor | None,  # [heads, longest, longest]; the first block makes it, and all use it
    within: Layout,
    memory: Tensor | None = None,  # [source tokens, width]
    across: Layout | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Also returns the bias if it made it. Never a view, or an input: FSDP2 hangs its hooks on what a block returns."""
    (own, *cross, feed_forward) = block.layer
    made = None
    if bias is None:
        table = own.SelfAttention.compute_bias(within.keys.longest, within.keys.longest)
        bias = made = table[0].clone(memory_format=torch.contiguous_format)
    normed = own.layer_norm(x)
    x = x + own.dropout(_attention(own.SelfAttention, normed, normed, within, causal=block.is_decoder, bias=bias))
    for layer in cross:
        assert memory is not None
        assert across is not None
        x = x + layer.dropout(_attention(layer.EncDecAttention, layer.layer_norm(x), memory, across))
    return feed_forward(x), made


def _attention(layer: Any, x: Tensor, memory: Tensor, layout: Layout, **pattern: Any) -> Tensor:
    q, k, v = (each.unflatten(1, (layer.n_heads, -1)) for each in (layer.q(x), layer.k(memory), layer.v(memory)))
    rate = layer.dropout if layer.training else 0.0
    return layer.o(attend(q, k, v, layout, AttentionConfig(scale=1.0, dropout=rate, **pattern)).flatten(1))

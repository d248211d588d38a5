"""The T5 family has a flat forward pass of ours, since the stock one would build a [tokens, tokens] bias."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.kernels.attention import AttentionConfig, attend
from accel_train.kernels.dropout import relu_dropout
from accel_train.kernels.layout import Layout, to_device
from accel_train.kernels.matmul import compute_dtype
from accel_train.kernels.switches import kernels_on
from accel_train.models.networks.base import Inputs, Network


class _Pattern(NamedTuple):
    """All the layers of a stack attend in this way."""

    layout: Layout
    config: AttentionConfig


class T5(Network):
    """Runs the stock layers of T5, v1.1, Flan-T5 or mT5 on a flat batch."""

    def __init__(self, model: PreTrainedModel, *, fused: bool = False) -> None:
        super().__init__(model, fused=fused)
        for block in self.blocks:
            self._run_as(block, partial(_block, block))
        self.shared_layers = [_first_attention(each).relative_attention_bias for each in (model.encoder, model.decoder)]
        self._scale = model.model_dim**-0.5 if getattr(model.config, "scale_decoder_outputs", False) else 1.0

    def pads_attention(self, device: torch.device) -> bool:
        return kernels_on(device).padded_attention

    def arguments(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        batch = self._shaped(batch)
        assert batch.source is not None
        source, target = batch.source, batch.tokens
        return {
            "source": to_device(source.values, device),
            "target": to_device(target.values, device),
            "within_source": self._layout(source.lengths, device),
            "within_target": self._layout(target.lengths, device),
            "across": self._layout(target.lengths, device, source.lengths),
        }

    def forward(self, inputs: Inputs) -> Tensor:
        return self._decoded(inputs) * self._scale

    def hidden(self, inputs: Inputs) -> Tensor:
        return self._decoded(inputs).float()

    def _decoded(self, inputs: Inputs) -> Tensor:
        given, encoder, decoder = inputs.arguments, self.model.encoder, self.model.decoder
        source, target = self._embedded(given["source"], given["target"])
        memory = _stack(encoder, source, given["within_source"])
        across = _pattern(decoder, given["across"], compute_dtype(memory))
        hidden = _stack(decoder, target, given["within_target"], memory, across)
        return hidden.index_select(0, inputs.rows)

    def _embedded(self, source: Tensor, target: Tensor) -> Sequence[Tensor]:
        """A GPU looks up both sides at once, since each lookup's gradient is as large as the whole table."""
        first, second, dtype = self.model.encoder.embed_tokens, self.model.decoder.embed_tokens, self._stream_dtype
        if dtype and type(first) is type(second) is nn.Embedding and first.weight is second.weight:
            sides = first(torch.cat([source, target])).split([len(source), len(target)])
            return [each.to(dtype, copy=True) for each in sides]  # a block would be compiled again for a view
        return first(source).to(dtype), second(target).to(dtype)


def _stack(stack: Any, embedded: Tensor, layout: Layout, *across: Any) -> Tensor:
    x = stack.dropout(embedded)  # [tokens, width]
    bias = _first_attention(stack).compute_bias(layout.keys.longest, layout.keys.longest)[0].contiguous()
    within = _pattern(stack, layout, compute_dtype(x), causal=stack.is_decoder, bias=bias)
    for block in stack.block:
        x = block(x, within, *across)
    return stack.dropout(stack.final_layer_norm(x))


def _first_attention(stack: Any) -> Any:
    return stack.block[0].layer[0].SelfAttention


def _pattern(stack: Any, layout: Layout, dtype: torch.dtype, **options: Any) -> _Pattern:
    rate = _first_attention(stack).dropout if stack.training else 0.0
    return _Pattern(layout, AttentionConfig(scale=1.0, dropout=rate, **options).with_offsets(layout, dtype))


def _block(
    block: Any,
    x: Tensor,  # [tokens, width]
    within: _Pattern,
    memory: Tensor | None = None,  # [source tokens, width]
    across: _Pattern | None = None,
) -> Tensor:
    (own, *cross, feed_forward) = block.layer
    normed = own.layer_norm(x)
    x = x + own.dropout(_attention(own.SelfAttention, normed, normed, within))
    for layer in cross:
        assert memory is not None
        assert across is not None
        x = x + layer.dropout(_attention(layer.EncDecAttention, layer.layer_norm(x), memory, across))
    return x + feed_forward.dropout(_dense(feed_forward.DenseReluDense, feed_forward.layer_norm(x)))


def _dense(layer: Any, x: Tensor) -> Tensor:
    """The stock layer casts its widest tensor to fp32, only for autocast to cast it back."""
    if type(layer.act) is nn.ReLU and hasattr(layer, "wi") and torch.compiler.is_compiling() and not x.is_cpu:
        return layer.wo(relu_dropout(layer.wi(x), layer.dropout.p if layer.dropout.training else 0.0))
    inner = layer.act(layer.wi_0(x)) * layer.wi_1(x) if hasattr(layer, "wi_0") else layer.act(layer.wi(x))
    return layer.wo(layer.dropout(inner))


def _attention(layer: Any, x: Tensor, memory: Tensor, pattern: _Pattern) -> Tensor:
    q, k, v = (each.unflatten(1, (layer.n_heads, -1)) for each in (layer.q(x), layer.k(memory), layer.v(memory)))
    return layer.o(attend(q, k, v, *pattern).flatten(1))

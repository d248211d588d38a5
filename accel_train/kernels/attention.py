"""Computes attention over a flat batch: with the flash kernel where that is on, or else in padded groups."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_train.kernels.banded_attention import Window, banded_attention
from accel_train.kernels.layout import Group, Layout
from accel_train.kernels.switches import kernels_on

_WIDEST_FOR_FLASH = 256


@dataclass(frozen=True)
class AttentionConfig:
    """Says how the tokens of one sequence attend to each other."""

    scale: float
    causal: bool = False
    dropout: float = 0.0
    window: int | None = None
    """A token sees those less than this far away."""
    bias: Tensor | None = None
    """It is added to the scores, and is [heads, longest, longest]."""
    offsets: list[Tensor | None] | None = None
    """Each group's bias and mask are one term here, outside autograd."""

    def with_offsets(self, layout: Layout, dtype: torch.dtype) -> Self:
        """Makes them once for all the layers that share this config."""
        return replace(self, offsets=[_score_offset(group, self, dtype, layout) for group in layout.keys.groups])


def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout, config: AttentionConfig) -> Tensor:
    """Returns attention's output, [tokens, heads, dim] like `q`. `k` and `v` may have fewer heads, which are shared."""
    if sharing := layout.sharing:
        whole = attend(sharing.spread(q), sharing.spread(k), sharing.spread(v), layout._replace(sharing=None), config)
        return whole.index_select(0, sharing.distinct)
    q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, rotary embeddings leave them in fp32
    is_plain = config.bias is None and q.shape[-1] == v.shape[-1]
    if kernels_on(q.device).flash_attention and is_plain and suits_flash(q.dtype, q.shape[-1]):
        return _flash_attention(q, k, v, layout, config)
    return (_grouped_attention if layout.is_padded else _uncompiled_grouped_attention)(q, k, v, layout, config)


def suits_flash(dtype: torch.dtype, head_size: int) -> bool:
    return dtype in (torch.float16, torch.bfloat16) and head_size % 8 == 0 and head_size <= _WIDEST_FOR_FLASH


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, config: AttentionConfig) -> Tensor:
    # The public `varlen_attn` has no dropout; this operator, which it wraps, does.
    reach = None if config.window is None else config.window - 1
    queries, keys = layout.queries, layout.keys
    return torch.ops.aten._flash_attention_forward(
        *(q, k, v),
        *(queries.bounds, keys.bounds, queries.longest, keys.longest),
        dropout_p=config.dropout,
        is_causal=config.causal,
        return_debug_mask=False,
        scale=config.scale,
        window_size_left=reach,
        window_size_right=0 if config.causal and reach is not None else reach,
    )[0]


def _grouped_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, config: AttentionConfig) -> Tensor:
    """Pads the sequences into the layout's groups, and attends within each."""
    queries, keys = layout.queries, layout.keys
    if (sharing := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)
    # PyTorch's fused CPU kernel has no dropout and no gradient for a bias, and in bf16 it took 2 to 4 times as long.
    # A Mac's has no dropout either.
    is_fused = layout.is_padded or not (q.is_cpu or (q.is_mps and config.dropout))
    is_fused = is_fused or (q.dtype == torch.float32 and not config.dropout and config.bias is None)
    is_causal = is_fused and config.causal and config.window is None and config.bias is None
    offsets = [None] * len(keys.groups) if is_causal else config.offsets or config.with_offsets(layout, q.dtype).offsets
    assert offsets is not None

    def within_group(q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None) -> Tensor:
        """All tensors are [size, heads, length, dim]."""
        if config.bias is not None:
            bias = config.bias if layout.is_padded else config.bias[:, : k.shape[2], : k.shape[2]]
            offset = _BiasIn.apply(bias, offset)
        if is_fused:
            return F.scaled_dot_product_attention(q, k, v, offset, config.dropout, is_causal, scale=config.scale)
        if not q.is_cpu:
            return _plain_attention(q, k, v, offset, config)
        around = None if config.window is None else config.window - 1
        window = Window(behind=around, ahead=0 if config.causal else around)
        return banded_attention(q, k, v, offset, config.scale, config.dropout, window)

    groups = zip(queries.grouped(q), keys.grouped(k), keys.grouped(v), offsets, strict=True)
    return queries.flat([within_group(*each) for each in groups])


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None, config: AttentionConfig) -> Tensor:
    scores = config.scale * q @ k.mT
    return F.dropout((scores if offset is None else scores + offset).softmax(-1), config.dropout).to(v.dtype) @ v


_uncompiled_grouped_attention = torch.compiler.disable(_grouped_attention)
"""Groups of similar length differ with every batch, and each new set would be compiled afresh."""


@torch.no_grad()
def _score_offset(keys: Group, config: AttentionConfig, dtype: torch.dtype, layout: Layout) -> Tensor | None:
    """Returns the bias and the mask as one term that broadcasts to [size, heads, queries, keys], if there is either."""
    device = layout.keys.bounds.device
    hidden = None if config.causal else keys.padding  # a causal token never sees the padding, which comes last
    if config.causal or config.window:
        places = torch.arange(keys.length, device=device)
        behind, reach = places[:, None] - places, config.window or keys.length
        far = (behind >= reach) | (behind < 0 if config.causal else behind <= -reach)
        hidden = far if hidden is None else hidden | far
    bias = None if config.bias is None else config.bias[None, :, : keys.length, : keys.length].to(dtype, copy=True)
    if hidden is None:
        return bias
    seen = torch.zeros((), dtype=dtype, device=device) if bias is None else bias
    return torch.where(hidden, torch.finfo(dtype).min / 2, seen)  # finite, or a row that sees nothing would give NaN


class _BiasIn(torch.autograd.Function):
    """Gives a bias the gradient of the offset that holds it, so that layers add up nothing as large as the offset."""

    @staticmethod
    def forward(_ctx: Any, _bias: Tensor, offset: Tensor) -> Tensor:
        return offset.view_as(offset)

    @staticmethod
    def backward(_ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.sum(0), None

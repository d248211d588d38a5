"""Computes attention over a flat batch, with a flash kernel on CUDA, a grouped one anywhere, or a banded one."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_train.kernels.dropout import DropoutMask
from accel_train.kernels.layout import Group, Layout

_BAND = 64
"""A band has this many queries. Narrower ones skip more hidden scores, but their products are too small to run well."""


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


class _Window(NamedTuple):
    """Says how far a query sees on each side of itself. None means no limit."""

    behind: int | None
    ahead: int | None

    def bands(self, queries: int, keys: int) -> Iterator[tuple[slice, slice]]:
        count = 1 if self == (None, None) else max(1, round(queries / _BAND))
        for band in range(count):
            start, end = queries * band // count, queries * (band + 1) // count
            first = 0 if self.behind is None else max(0, start - self.behind)
            yield slice(start, end), slice(first, keys if self.ahead is None else end + self.ahead)


def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout, config: AttentionConfig) -> Tensor:
    """Returns attention's output, [tokens, heads, dim] like `q`. `k` and `v` may have fewer heads, which are shared."""
    q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, rotary embeddings leave them in fp32
    kernel = flash_attention if suits_flash(q) and config.bias is None else grouped_attention
    return kernel(q, k, v, layout, config)


def suits_flash(q: Tensor) -> bool:
    half, dim = q.dtype in (torch.float16, torch.bfloat16), q.shape[-1]
    return q.is_cuda and half and dim % 8 == 0 and dim <= 128 and torch.cuda.get_device_properties(q.device).major >= 8


def flash_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, config: AttentionConfig) -> Tensor:
    # The public `varlen_attn` has no dropout; this operator, which it wraps, does.
    reach = None if config.window is None else config.window - 1
    queries, keys = layout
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


@torch.compiler.disable  # the groups differ with every batch, and each new set would be compiled afresh
def grouped_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, config: AttentionConfig) -> Tensor:
    """Pads sequences of similar length into groups, and attends within each group."""
    queries, keys = layout
    if (sharing := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)
    groups = zip(queries.grouped(q), keys.grouped(k), keys.grouped(v), keys.groups, strict=True)
    return queries.flat([_attend_group(*each, config) for each in groups])


def _attend_group(q: Tensor, k: Tensor, v: Tensor, keys: Group, config: AttentionConfig) -> Tensor:
    """Attends within one group. All tensors are [size, heads, length, dim]."""
    # PyTorch's fused CPU kernel has no dropout and no gradient for a bias, and in bf16 it took 2 to 4 times as long.
    fused = q.device.type != "cpu" or (q.dtype == torch.float32 and not config.dropout and config.bias is None)
    if fused and config.causal and config.window is None and config.bias is None:
        return F.scaled_dot_product_attention(q, k, v, None, config.dropout, is_causal=True, scale=config.scale)
    offset = _score_offset(q, keys, config)
    if fused:
        return F.scaled_dot_product_attention(q, k, v, offset, config.dropout, scale=config.scale)
    return _banded_attention(q, k, v, offset, config.scale, config.dropout, _window(config))


def _window(config: AttentionConfig) -> _Window:
    around = None if config.window is None else config.window - 1
    return _Window(behind=around, ahead=0 if config.causal else around)


def _score_offset(q: Tensor, keys: Group, config: AttentionConfig) -> Tensor | None:
    """Returns the bias and the mask as one term that broadcasts to [size, heads, queries, keys], if there is either."""
    hidden = None if config.causal else keys.padding  # a causal token never sees the padding, which comes last
    if config.causal or config.window:
        places = torch.arange(keys.length, device=q.device)
        behind, reach = places[:, None] - places, config.window or keys.length
        far = (behind >= reach) | (behind < 0 if config.causal else behind <= -reach)
        hidden = far if hidden is None else hidden | far
    bias = None if config.bias is None else config.bias[None, :, : keys.length, : keys.length].to(q.dtype)
    if hidden is None:
        return bias
    # Finite, so that a padding row that sees nothing gives no NaN.
    return torch.where(hidden, torch.finfo(q.dtype).min / 2, q.new_zeros(()) if bias is None else bias)


def _banded_attention(
    q: Tensor,  # [size, heads, queries, dim]
    k: Tensor,  # [size, heads, keys, dim], as is v
    v: Tensor,
    offset: Tensor | None,  # added to the scores, to which it broadcasts; it must hide all that is out of reach
    scale: float,
    dropout: float,
    window: _Window,
) -> Tensor:
    """Attends with dropout on a CPU, a band of queries at a time, over only the keys that the band can see."""
    with torch.autocast("cpu", enabled=False):
        return _BandedAttention.apply(q, k, v, offset, scale, dropout, window)


class _BandedAttention(torch.autograd.Function):
    """Keeps the probabilities and the mask. Autograd would also keep their product, and pad each band's gradient."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None, scale: float, rate: float, window: _Window
    ) -> Tensor:
        q, k, v = torch.mul(q, scale, out=q.new_empty(q.shape)), k.contiguous(), v.contiguous()
        # Laid out with each token's heads together, as the next layer reads it.
        output = v.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
        ctx.bands, ctx.scale, kept = list(window.bands(q.shape[2], k.shape[2])), scale, []
        for rows, columns in ctx.bands:
            scores = q[:, :, rows] @ k[:, :, columns].mT
            if offset is not None:
                scores += _part(offset, rows, columns)
            probs, mask = scores.softmax(-1), DropoutMask.draw(scores.shape, rate)
            output[:, :, rows] = mask.apply(probs, out=scores) @ v[:, :, columns]
            kept += [probs, mask.keep]
            ctx.gain = mask.gain
        ctx.save_for_backward(q, k, v, offset, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, offset, *kept = ctx.saved_tensors
        grad, d_q = grad.contiguous(), torch.empty_like(q)
        # Sums over the bands are made in fp32.
        d_k, d_v = (torch.zeros_like(each, dtype=torch.promote_types(each.dtype, torch.float32)) for each in (k, v))
        d_offset = torch.zeros_like(offset) if ctx.needs_input_grad[3] else None
        for (rows, columns), probs, keep in zip(ctx.bands, kept[::2], kept[1::2], strict=True):
            mask = DropoutMask(keep, ctx.gain)
            d_v[:, :, columns] += mask.apply(probs).mT @ grad[:, :, rows]
            d_probs = grad[:, :, rows] @ v[:, :, columns].mT
            d_scores = torch.ops.aten._softmax_backward_data(mask.apply(d_probs, out=d_probs), probs, -1, probs.dtype)
            torch.mul(d_scores @ k[:, :, columns], ctx.scale, out=d_q[:, :, rows])
            d_k[:, :, columns] += d_scores.mT @ q[:, :, rows]
            if d_offset is not None:
                part = _part(d_offset, rows, columns)
                part += d_scores.sum_to_size(part.shape)
        return d_q, d_k.to(k.dtype), d_v.to(v.dtype), d_offset, None, None, None


def _part(offset: Tensor, rows: slice, columns: slice) -> Tensor:
    return offset[..., rows if offset.shape[-2] > 1 else slice(None), columns]

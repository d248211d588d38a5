"""Computes attention on a CPU a band of queries at a time, where PyTorch's fused kernel is slow or has no dropout."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from accel_train.kernels.dropout import DropoutMask

_BAND = 64
"""A band has this many queries. Narrower ones skip more hidden scores, but their products are too small to run well."""


class Window(NamedTuple):
    """Says how far a query sees on each side of itself. None means no limit."""

    behind: int | None
    ahead: int | None

    def bands(self, queries: int, keys: int) -> Iterator[tuple[slice, slice]]:
        count = 1 if self == (None, None) else max(1, round(queries / _BAND))
        for band in range(count):
            start, end = queries * band // count, queries * (band + 1) // count
            first = 0 if self.behind is None else max(0, start - self.behind)
            yield slice(start, end), slice(first, keys if self.ahead is None else end + self.ahead)


def banded_attention(
    q: Tensor,  # [size, heads, queries, dim]
    k: Tensor,  # [size, heads, keys, dim], as is v
    v: Tensor,
    offset: Tensor | None,  # added to the scores, to which it broadcasts; it must hide all that is out of reach
    scale: float,
    dropout: float,
    window: Window,
) -> Tensor:
    """Attends with dropout on a CPU, a band of queries at a time, over only the keys that the band can see."""
    with torch.autocast("cpu", enabled=False):
        return _BandedAttention.apply(q, k, v, offset, scale, dropout, window)


class _BandedAttention(torch.autograd.Function):
    """Keeps the probabilities and the mask. Autograd would also keep their product, and pad each band's gradient."""

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, offset: Tensor | None, scale: float, rate: float, window: Window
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

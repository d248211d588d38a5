"""Attention over a flat batch: one function, with a flash kernel on CUDA and a grouped one everywhere."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_train.kernels.banded import Reach, banded_attention
from accel_train.kernels.layout import Group, Layout


@dataclass(frozen=True)
class Pattern:
    """How the tokens of one sequence attend to each other."""

    scale: float
    causal: bool = False
    dropout: float = 0.0
    window: int | None = None
    """A token sees those less than this far away."""
    bias: Tensor | None = None
    """[heads, longest, longest], added to the scores."""


def attend(q: Tensor, k: Tensor, v: Tensor, layout: Layout, pattern: Pattern) -> Tensor:
    """`q` and the result are [tokens, heads, dim]. `k` and `v` may have fewer heads, each shared by several."""
    q, k = q.to(v.dtype), k.to(v.dtype)  # under autocast, rotary embeddings leave them in fp32
    kernel = flash_attention if suits_flash(q) and pattern.bias is None else grouped_attention
    return kernel(q, k, v, layout, pattern)


def suits_flash(q: Tensor) -> bool:
    half, dim = q.dtype in (torch.float16, torch.bfloat16), q.shape[-1]
    return q.is_cuda and half and dim % 8 == 0 and dim <= 128 and torch.cuda.get_device_properties(q.device).major >= 8


def flash_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, pattern: Pattern) -> Tensor:
    # The public `varlen_attn` has no dropout; this operator, which it wraps, does.
    reach = None if pattern.window is None else pattern.window - 1
    queries, keys = layout
    return torch.ops.aten._flash_attention_forward(
        *(q, k, v),
        *(queries.bounds, keys.bounds, queries.longest, keys.longest),
        dropout_p=pattern.dropout,
        is_causal=pattern.causal,
        return_debug_mask=False,
        scale=pattern.scale,
        window_size_left=reach,
        window_size_right=0 if pattern.causal and reach is not None else reach,
    )[0]


@torch.compiler.disable  # the groups differ with every batch, and each new set would be compiled afresh
def grouped_attention(q: Tensor, k: Tensor, v: Tensor, layout: Layout, pattern: Pattern) -> Tensor:
    queries, keys = layout
    if (sharing := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(sharing, 1), v.repeat_interleave(sharing, 1)
    groups = zip(queries.grouped(q), keys.grouped(k), keys.grouped(v), keys.groups, strict=True)
    return queries.flat([_attend_group(*each, pattern) for each in groups])


def _attend_group(q: Tensor, k: Tensor, v: Tensor, keys: Group, pattern: Pattern) -> Tensor:
    """All are [size, heads, length, dim]."""
    # PyTorch's fused CPU kernel has no dropout and no gradient for a bias, and in bf16 it took 2 to 4 times as long.
    fused = q.device.type != "cpu" or (q.dtype == torch.float32 and not pattern.dropout and pattern.bias is None)
    if fused and pattern.causal and pattern.window is None and pattern.bias is None:
        return F.scaled_dot_product_attention(q, k, v, None, pattern.dropout, is_causal=True, scale=pattern.scale)
    offset = _score_offset(q, keys, pattern)
    if fused:
        return F.scaled_dot_product_attention(q, k, v, offset, pattern.dropout, scale=pattern.scale)
    return banded_attention(q, k, v, offset, pattern.scale, pattern.dropout, _reach(pattern))


def _reach(pattern: Pattern) -> Reach:
    around = None if pattern.window is None else pattern.window - 1
    return Reach(behind=around, ahead=0 if pattern.causal else around)


def _score_offset(q: Tensor, keys: Group, pattern: Pattern) -> Tensor | None:
    """The bias and the mask as one term that broadcasts to [size, heads, queries, keys], if there is either."""
    hidden = None if pattern.causal else keys.padding  # a causal token never sees the padding, which comes last
    if pattern.causal or pattern.window:
        places = torch.arange(keys.length, device=q.device)
        behind, reach = places[:, None] - places, pattern.window or keys.length
        far = (behind >= reach) | (behind < 0 if pattern.causal else behind <= -reach)
        hidden = far if hidden is None else hidden | far
    bias = None if pattern.bias is None else pattern.bias[None, :, : keys.length, : keys.length].to(q.dtype)
    if hidden is None:
        return bias
    # Finite, so that a padding row that sees nothing gives no NaN.
    return torch.where(hidden, torch.finfo(q.dtype).min / 2, q.new_zeros(()) if bias is None else bias)

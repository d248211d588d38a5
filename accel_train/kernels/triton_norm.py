"""Takes dropout, the residual sum and the LayerNorm after it in one kernel each way, as a block like BERT's ends.

No mask is kept, since both kernels draw it from one seed, and the backward one also sums the gradients of the norm's
parameters and of the bias before the dropout. They run on a CPU under `TRITON_INTERPRET=1`.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from accel_train.kernels.devices import multiprocessors

WIDEST = 4096
"""A wider row would not stay in the registers."""
LEVELS = 2**16
"""The rate is rounded to a multiple of one over this, so that each of Philox's answers serves eight elements."""
_ROWS, _WARPS_PER_CORE = 2, 16


def dropout_add_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, rate: float, eps: float) -> Tensor:
    """Returns `layer_norm(dropout(x) + residual)` in the type of `x`."""
    # The seed comes from the device's generator, so that seeding, checkpointing and CUDA graphs treat it as a mask.
    seed = torch.randint(2**62, (1,), device=x.device) if rate else None
    rows = (each.reshape(-1, x.shape[-1]) for each in (x, residual))
    return add_norm(*rows, weight, bias, seed, round(rate * LEVELS), eps)[0].view(x.shape)


@torch.library.custom_op("accel_train::add_norm", mutates_args=())
def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor, seed: Tensor | None, dropped: int, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the result, the sum that the norm read, and each row's mean and inverse deviation."""
    outputs = _forward_outputs(x)
    _forward[(triton.cdiv(len(x), _ROWS),)](
        *(each.contiguous() for each in (x, residual, weight, bias)),
        *(seed, *outputs, len(x), eps),
        **_constants(x.shape[1], dropped),
    )
    return outputs


@torch.library.custom_op("accel_train::add_norm_backward", mutates_args=())
def add_norm_backward(
    grad: Tensor, total: Tensor, moments: Tensor, weight: Tensor, seed: Tensor | None, dropped: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of `x` and the residual, and [3, width]: the weight's, the bias's, and the first's sum."""
    rows, width = total.shape
    d_x, d_residual = total.new_empty(total.shape), total.new_empty(total.shape)
    sums = moments.new_empty(bands(rows, width, multiprocessors(grad.device)), 3, width)
    _backward[(len(sums),)](
        *(each.contiguous() for each in (grad, total, moments, weight)),
        *(seed, d_x, d_residual, sums, rows),
        **_constants(width, dropped),
    )
    return d_x, d_residual, sums.sum(0)


def bands(rows: int, width: int, cores: int) -> int:
    """Returns how many programs share the backward pass, each with sums of its own: as many as run at once."""
    return min(triton.cdiv(rows, _ROWS), max(1, cores) * _WARPS_PER_CORE // _constants(width, 0)["num_warps"])


def _constants(width: int, dropped: int) -> dict[str, Any]:
    """Each thread takes eight columns."""
    block, gain = max(256, triton.next_power_of_2(width)), LEVELS / max(1, LEVELS - dropped)
    return {"WIDTH": width, "DROPPED": dropped, "GAIN": gain, "ROWS": _ROWS, "BLOCK": block, "num_warps": block // 256}


@add_norm.register_fake
def _forward_outputs(x: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape), x.new_empty(x.shape[0], 2, dtype=torch.float32)


@add_norm_backward.register_fake
def _(_grad: Tensor, total: Tensor, moments: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return total.new_empty(total.shape), total.new_empty(total.shape), moments.new_empty(3, total.shape[1])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _, _, weight, _, seed, ctx.dropped, _ = inputs
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*output[1:], weight, seed)


def _gradients(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
    d_x, d_residual, sums = add_norm_backward(grad, *ctx.saved_tensors, ctx.dropped)
    return d_x, d_residual, sums[0], sums[1], None, None, None


add_norm.register_autograd(_gradients, setup_context=_keep)


@triton.jit
def _dropped_out(x: tl.tensor, seed: tl.tensor, row: tl.tensor, DROPPED: tl.constexpr, GAIN: tl.constexpr) -> tl.tensor:
    if DROPPED != 0:
        eighths: tl.constexpr = x.shape[1] // 8
        a, b, c, d = tl.randint4x(tl.load(seed), row * eighths + tl.arange(0, eighths)[None, :])
        words = tl.interleave(tl.interleave(a, b), tl.interleave(c, d))
        x = tl.where(tl.interleave(words & 0xFFFF, words >> 16) >= DROPPED, x * GAIN, 0.0)
    return x


@triton.jit(do_not_specialize=["rows"])
def _forward(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    seed: tl.tensor,
    result: tl.tensor,
    total: tl.tensor,
    moments: tl.tensor,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    DROPPED: tl.constexpr,
    GAIN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    places, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    new, old = tl.load(x + places, inside, 0.0).to(tl.float32), tl.load(residual + places, inside, 0.0).to(tl.float32)
    rounded = (_dropped_out(new, seed, row, DROPPED, GAIN) + old).to(total.dtype.element_ty)
    tl.store(total + places, rounded, inside)

    mean = tl.sum(rounded.to(tl.float32), 1, keep_dims=True) / WIDTH
    centred = tl.where(inside, rounded.to(tl.float32) - mean, 0.0)
    scale = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + eps)
    tl.store(moments + 2 * row, mean, row < rows)
    tl.store(moments + 2 * row + 1, scale, row < rows)
    scaled = centred * scale * tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(result + places, scaled + tl.load(bias + column, column < WIDTH, 0.0).to(tl.float32), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    grad: tl.tensor,
    total: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    seed: tl.tensor,
    d_x: tl.tensor,
    d_residual: tl.tensor,
    sums: tl.tensor,
    rows: int,
    WIDTH: tl.constexpr,
    DROPPED: tl.constexpr,
    GAIN: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    band, column = tl.program_id(0), tl.arange(0, BLOCK)[None, :]
    gains = tl.load(weight + column, column < WIDTH, 0.0).to(tl.float32)
    for_weight = tl.zeros((1, BLOCK), tl.float32)
    for_bias, for_x = for_weight, for_weight
    for first in range(band * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)[:, None]).to(tl.int64)
        places, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
        given = tl.load(grad + places, inside, 0.0).to(tl.float32)
        mean, scale = tl.load(moments + 2 * row, row < rows, 0.0), tl.load(moments + 2 * row + 1, row < rows, 0.0)
        normed = (tl.load(total + places, inside, 0.0).to(tl.float32) - mean) * scale
        for_weight += tl.sum(given * normed, 0, keep_dims=True)
        for_bias += tl.sum(given, 0, keep_dims=True)

        given *= gains
        along, level = tl.sum(given * normed, 1, keep_dims=True), tl.sum(given, 1, keep_dims=True)
        passed = (given - (normed * along + level) * (1 / WIDTH)) * scale
        tl.store(d_residual + places, passed, inside)
        passed = _dropped_out(passed, seed, row, DROPPED, GAIN)
        tl.store(d_x + places, passed, inside)
        for_x += tl.sum(passed, 0, keep_dims=True)

    own = sums + band * 3 * WIDTH + column
    tl.store(own, for_weight, column < WIDTH)
    tl.store(own + WIDTH, for_bias, column < WIDTH)
    tl.store(own + 2 * WIDTH, for_x, column < WIDTH)

"""Takes a gradient back through a linear layer and the GELU before it, and sums it on the way for the bias before that.

This is a block's widest gradient. Inductor's kernels would move it five times; here it is four, or two if the kernel
also makes the product. It runs on a CPU under `TRITON_INTERPRET=1`.
"""

from functools import cache, partial

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.testing import do_bench

_ROWS = 128
_WITH_PRODUCT = {"COLUMNS": 128, "DEPTH": 64, "num_warps": 8, "num_stages": 3, "maxnreg": 128}
"""Two such tiles fit on one of an H100's multiprocessors, so that one multiplies while the other is finished."""
_ALONE = {"COLUMNS": 64, "DEPTH": 0, "num_warps": 8}
_TIMED_ROWS = 16_384


@torch.library.custom_op("accel_train::gelu_backward_product", mutates_args=())
def gelu_backward_product(
    grad: Tensor,  # [rows, width]
    weight: Tensor,  # [width, inner]
    x: Tensor,  # [rows, inner], which the GELU read
    approximate: str,
    in_one: bool,  # or else cuBLAS makes the product
) -> tuple[Tensor, Tensor]:
    """Returns `grad @ weight` times GELU's slope at `x`, and the sum of its rows in fp32."""
    (rows, inner), result = x.shape, x.new_empty(x.shape) if in_one else grad @ weight
    tiling = _WITH_PRODUCT if in_one else _ALONE
    sums = x.new_empty(triton.cdiv(rows, _ROWS), inner, dtype=torch.float32)
    _kernel[(len(sums) * triton.cdiv(inner, tiling["COLUMNS"]),)](
        *((grad.contiguous(), weight) if in_one else (None, None)),
        *(x.contiguous(), result, sums, rows, *weight.shape, *weight.stride()),
        TANH=approximate == "tanh",
        ROWS=_ROWS,
        **tiling,
    )
    return result, sums.sum(0)


@gelu_backward_product.register_fake
def _(_grad: Tensor, _weight: Tensor, x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape[1], dtype=torch.float32)


@cache
def is_faster_in_one(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device, approximate: str
) -> bool:
    """Times both ways for such a weight, since cuBLAS makes the product itself faster. A near tie goes to cuBLAS."""
    drawn = partial(torch.randn, generator=torch.Generator(device), dtype=dtype, device=device)
    weight = torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(drawn(shape))
    given = drawn(_TIMED_ROWS, shape[0]), weight, drawn(_TIMED_ROWS, shape[1]), approximate
    in_one, in_two = (do_bench(partial(gelu_backward_product, *given, way)) for way in (True, False))
    return in_one < 0.95 * in_two


@triton.jit
def _slope(x: tl.tensor, TANH: tl.constexpr) -> tl.tensor:
    if TANH:  # which is x * sigmoid(a * x + b * x**3)
        gate = tl.sigmoid(x * (1.5957691216057308 + 0.07135481627260025 * x * x))
        return gate + x * gate * (1 - gate) * (1.5957691216057308 + 3 * 0.07135481627260025 * x * x)
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476) + x * 0.3989422804014327 * tl.exp(-0.5 * x * x)


@triton.jit
def _finish(
    tile: tl.tensor,
    x: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    in_rows: tl.tensor,
    first: tl.tensor,
    inner: tl.constexpr,
    TANH: tl.constexpr,
) -> None:
    column = first + tl.arange(0, tile.shape[1])
    places, inside = tl.arange(0, tile.shape[0])[:, None] * inner + column[None, :], in_rows & (column[None, :] < inner)
    tile *= _slope(tl.load(x + places, inside, 0.0).to(tl.float32), TANH)
    tl.store(result + places, tile, inside)
    tl.store(sums + column, tl.sum(tile, 0), column < inner)


@triton.jit(do_not_specialize=["rows"])
def _kernel(
    grad: tl.tensor,
    weight: tl.tensor,
    x: tl.tensor,
    result: tl.tensor,
    sums: tl.tensor,
    rows: int,
    width: tl.constexpr,
    inner: tl.constexpr,
    width_stride: tl.constexpr,
    inner_stride: tl.constexpr,
    TANH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    across = tl.cdiv(inner, COLUMNS)  # neighbours share their rows of `grad`, which then come from the cache
    band, first = (tl.program_id(0) // across).to(tl.int64), tl.program_id(0) % across * COLUMNS
    row, column = tl.arange(0, ROWS)[:, None], first + tl.arange(0, COLUMNS)[None, :]
    in_rows = row < rows - band * ROWS
    x, result, sums = x + band * ROWS * inner, result + band * ROWS * inner, sums + band * inner

    if weight is None:
        total = tl.load(result + (row * inner + column), in_rows & (column < inner), 0.0).to(tl.float32)
        _finish(total, x, result, sums, in_rows, first, inner, TANH)
    else:
        grad, total = grad + band * ROWS * width, tl.zeros((ROWS, COLUMNS), tl.float32)
        for start in range(0, width, DEPTH):
            at = start + tl.arange(0, DEPTH)
            left = tl.load(grad + (row * width + at[None, :]), in_rows & (at[None, :] < width), 0.0)
            places = at[:, None] * width_stride + column * inner_stride
            total = tl.dot(left, tl.load(weight + places, (at[:, None] < width) & (column < inner), 0.0), total)
        # By halves, since the whole tile would not fit in the registers.
        one, other = tl.split(total.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1))
        _finish(one, x, result, sums, in_rows, first, inner, TANH)
        _finish(other, x, result, sums, in_rows, first + COLUMNS // 2, inner, TANH)

"""Multiplies matrices in the run's precision. On a CPU PyTorch gives fp32 to MKL, yet oneDNN can be 3 times faster."""

import timeit
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from accel_train.kernels.switches import kernels_on

_SMALLEST_FOR_ONEDNN = 2**16
"""For a weight with fewer elements, building oneDNN's kernel for each new shape costs more than it saves."""
_COLUMNS_FOR_MKL = 1024
"""MKL makes rows as long as a vocabulary 10 to 30% more slowly whole than in parts this wide, copying included."""

_use_onednn = False


def use_onednn(enabled: bool) -> None:
    global _use_onednn
    _use_onednn = enabled


def onednn_is_faster() -> bool:
    """Times both libraries, since the answer depends on the processor. A near tie goes to the default."""
    if not torch.backends.mkldnn.is_available():
        return False
    x, weight = torch.ones(512, 768), torch.ones(768, 768)
    rivals = (lambda: _onednn(x, weight, None), lambda: F.linear(x, weight))
    rounds = [[_seconds(each) for each in rivals] for _ in range(5)]  # in turn, so that a busy spell hits both
    onednn, default = map(min, zip(*rounds, strict=True))
    return onednn < 0.8 * default


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measures the FLOPs a second of one large product, against which a run's utilisation is stated."""
    size = {"cpu": 1024, "cuda": 8192}.get(device.type, 4096)
    if device.type == "cpu" and dtype == torch.float16:  # emulated on most processors, at seconds a product
        dtype = torch.float32
    square = torch.rand(size, size, generator=torch.Generator(device), device=device, dtype=dtype)
    return 2 * size**3 / _seconds(lambda: product(square, square)[0, 0].item())


def compute_dtype(x: Tensor) -> torch.dtype:
    """Returns the type in which a product of `x` is made here."""
    return torch.get_autocast_dtype(x.device.type) if _is_autocast(x) else x.dtype


def no_autocast(x: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(x.device.type, enabled=False) if _is_autocast(x) else nullcontext()


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns `a @ b.T + bias`, outside autograd."""
    if _suits_onednn(a, b):
        if bias is None and not a.is_contiguous() and len(b) < min(a.shape):  # oneDNN would first copy `a`, the larger
            return _onednn(b, a, None).T.contiguous()
        return _onednn(a, b, bias)
    if a.device.type != "cpu" or a.dtype != torch.float32 or len(b) <= 8 * _COLUMNS_FOR_MKL:
        return F.linear(a, b, bias)
    result = a.new_empty(len(a), len(b))
    for start in range(0, len(b), _COLUMNS_FOR_MKL):
        part = slice(start, start + _COLUMNS_FOR_MKL)
        result[:, part] = F.linear(a, b[part], None if bias is None else bias[part])
    return result


def fp32_product(a: Tensor, b: Tensor, total: Tensor | None = None) -> Tensor:
    """Returns `a @ b.T` in fp32, or adds it to `total`. Sums over thousands of rows would overflow fp16."""
    if a.dtype != torch.float32 and kernels_on(a.device).fp32_products:
        if total is None:
            return torch.mm(a, b.T, out_dtype=torch.float32)
        return torch.addmm(total, a, b.T, out_dtype=torch.float32, out=total)
    part = product(a, b) if a.dtype == torch.bfloat16 else product(a.float(), b.float())
    return part.float() if total is None else total.add_(part)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    working: Tensor | None = None,
    working_bias: Tensor | None = None,
    *,
    transposed: bool = False,
) -> Tensor:
    """Computes `F.linear`. Working copies are in half precision, and a `transposed` weight is [inputs, outputs]."""
    dtype = compute_dtype(x)
    if working is not None and working.dtype != dtype:  # the model has turned autocast off for this layer
        working = working_bias = None
    if working is None and not transposed and (dtype != torch.float32 or not _suits_onednn(x, weight)):
        return F.linear(x, weight, bias)
    rows = _Linear.apply(x.reshape(-1, x.shape[-1]).to(dtype), weight, bias, working, working_bias, transposed)
    return rows.view(*x.shape[:-1], rows.shape[-1])


class _Linear(torch.autograd.Function):
    """Keeps the weight itself or its working copy. A view or a cast would outlive ZeRO-3's release of the weight."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        working: Tensor | None,
        working_bias: Tensor | None,
        transposed: bool,
    ) -> Tensor:
        kept, bias = weight if working is None else working, bias if working_bias is None else working_bias
        ctx.save_for_backward(x, kept)
        ctx.transposed, ctx.wants_fp32 = transposed, weight.dtype == torch.float32
        matrix = kept.to(x.dtype)
        return product(x, matrix.T if transposed else matrix, None if bias is None else bias.to(x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, kept = ctx.saved_tensors
        for_x, for_weight, for_bias, *_ = ctx.needs_input_grad
        d_x = d_weight = None
        if for_x:
            matrix = kept.to(x.dtype)
            d_x = product(grad, matrix if ctx.transposed else matrix.T)
        if for_weight:  # in the weight's own layout, or accumulating it would transpose it
            multiply = fp32_product if ctx.wants_fp32 and kernels_on(x.device).fp32_products else product
            d_weight = multiply(x.T, grad.T) if ctx.transposed else multiply(grad.T, x.T)
        return d_x, d_weight, grad.sum(0) if for_bias else None, None, None, None


def _is_autocast(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    if not _use_onednn or torch.compiler.is_compiling():
        return False
    large = b.numel() >= _SMALLEST_FOR_ONEDNN and a.numel() > 0
    return large and a.device.type == "cpu" and a.dtype == b.dtype == torch.float32


def _onednn(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if not (b.is_contiguous() or b.T.is_contiguous()):  # other strides get a reference kernel, 100 times slower
        b = b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")


def _seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=5))

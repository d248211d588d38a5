"""Multiplies matrices with the faster library. On a CPU PyTorch gives fp32 to MKL, yet oneDNN can be 3 times faster."""

import timeit
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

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
    size = 1024 if device.type == "cpu" else 8192
    if device.type == "cpu" and dtype == torch.float16:  # emulated on most processors, at seconds a product
        dtype = torch.float32
    square = torch.rand(size, size, generator=torch.Generator(device), device=device, dtype=dtype)
    return 2 * size**3 / _seconds(lambda: product(square, square)[0, 0].item())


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


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Computes `F.linear`, with oneDNN where that is faster."""
    if torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling() or not _suits_onednn(x, weight):
        return F.linear(x, weight, bias)
    return _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        d_weight = None
        if for_weight:  # in the weight's own layout, or accumulating it would transpose it
            d_weight = product(grad.T, x.T) if weight.is_contiguous() else product(x.T, grad.T).T
        return product(grad, weight.T) if for_x else None, d_weight, grad.sum(0) if for_bias else None


def _suits_onednn(a: Tensor, b: Tensor) -> bool:
    large = b.numel() >= _SMALLEST_FOR_ONEDNN and a.numel() > 0
    return _use_onednn and large and a.device.type == "cpu" and a.dtype == b.dtype == torch.float32


def _onednn(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    if not (b.is_contiguous() or b.T.is_contiguous()):  # other strides get a reference kernel, 100 times slower
        b = b.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, b, bias, "none", [], "")


def _seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=5))

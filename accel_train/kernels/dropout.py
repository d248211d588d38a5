"""Dropout that is cheap on a CPU, where PyTorch's draws a double for each element on one thread (8 times slower)."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16


def dropout(x: Tensor, rate: float) -> Tensor:
    """Training-mode dropout. On a CPU the rate is rounded to a multiple of 1/65,536, and the mean is kept exactly."""
    if rate == 0:
        return x
    dropped = round(rate * _LEVELS)
    if x.device.type != "cpu" or dropped == _LEVELS:
        return torch.nn.functional.dropout(x, rate)
    # The seed comes from PyTorch's generator, so that seeding and gradient checkpointing repeat the mask.
    keep = _draw(torch.randint(2**62, ()), x.shape, dropped)
    return _Masked.apply(x, keep, _LEVELS / (_LEVELS - dropped))


@torch.library.custom_op("accel_train::draw_dropout_mask", mutates_args=())
def _draw(seed: Tensor, shape: list[int], dropped: int) -> Tensor:
    count = int(np.prod(shape))
    draws = np.random.SFC64(int(seed)).random_raw((count + 3) // 4).view(np.uint16)[:count]
    return torch.from_numpy((draws >= dropped).view(np.uint8).reshape(shape))  # bool multiplies 3 times slower


@_draw.register_fake
def _(seed: Tensor, shape: list[int], dropped: int) -> Tensor:
    return seed.new_empty(shape, dtype=torch.uint8)


class _Masked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, keep: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.scale = scale
        return _scaled_product(x, keep, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _scaled_product(grad, ctx.saved_tensors[0], ctx.scale), None, None


def _scaled_product(x: Tensor, keep: Tensor, scale: float) -> Tensor:
    return torch.addcmul(x.new_zeros(()), x, keep, value=scale)

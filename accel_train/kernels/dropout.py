"""Makes dropout cheap. On a CPU, PyTorch's draws a double for each element on one thread (8 times slower)."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

_LEVELS = 2**16


class DropoutMask(NamedTuple):
    """Says which elements to keep, on a CPU. The rate is rounded to a multiple of 1/65,536; the mean stays exact."""

    keep: Tensor | None
    """None keeps everything."""
    gain: float

    @classmethod
    def draw(cls, shape: Sequence[int], rate: float) -> Self:
        if not (dropped := round(rate * _LEVELS)):
            return cls(None, 1.0)
        # The seed comes from PyTorch's generator, so that seeding and gradient checkpointing repeat the mask.
        keep = _draw(torch.randint(2**62, ()), list(shape), dropped)
        return cls(keep, _LEVELS / max(1, _LEVELS - dropped))

    def apply(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Returns `x` masked and scaled, outside autograd. `out` is storage that may be used for the result."""
        return x if self.keep is None else torch.addcmul(x.new_zeros(()), x, self.keep, value=self.gain, out=out)


def dropout(x: Tensor, rate: float) -> Tensor:
    """Applies dropout as in training mode."""
    if x.device.type != "cpu":
        return torch.nn.functional.dropout(x, rate)
    mask = DropoutMask.draw(x.shape, rate)
    return x if mask.keep is None else _Masked.apply(x, *mask)


def relu_dropout(x: Tensor, rate: float) -> Tensor:
    """Applies ReLU and then dropout, and keeps no mask for either, since the result is zero just where they are."""
    return _ReluDropout.apply(x, rate)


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
    def forward(ctx: Any, x: Tensor, keep: Tensor, gain: float) -> Tensor:
        ctx.save_for_backward(keep)
        ctx.gain = gain
        return DropoutMask(keep, gain).apply(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return DropoutMask(ctx.saved_tensors[0], ctx.gain).apply(grad), None, None


class _ReluDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rate: float) -> Tensor:
        result = dropout(x.relu(), rate)
        ctx.save_for_backward(result)
        ctx.gain = 1 / (1 - rate) if rate < 1 else 0.0
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.where(ctx.saved_tensors[0] > 0, grad * ctx.gain, 0), None

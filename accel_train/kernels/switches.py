"""Says which of a GPU's kernels are in use. Each is off until it has passed its check on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch


class Kernels(NamedTuple):
    """Each has a slower way to the same result, in plain PyTorch."""

    flash_attention: bool = False
    padded_attention: bool = False
    """T5's attention has a bias, which the flash kernel does not take."""
    fused_loss: bool = False
    fp32_products: bool = False
    """A product of half-precision matrices is written straight to fp32."""
    fused_gelu: bool = False
    """A compiled block takes GELU's gradient and sums it for the bias in one kernel."""
    fused_norm: bool = False
    """A compiled block takes dropout, the residual sum and a LayerNorm of that sum in one kernel each way."""


_NONE = Kernels()
_by_device: dict[str, Kernels] = {}


def kernels_on(device: torch.device) -> Kernels:
    return _by_device.get(device.type, _NONE)


def use_kernels(device: torch.device, kernels: Kernels) -> None:
    """Chooses them for this whole process."""
    _by_device[device.type] = kernels


@contextmanager
def using_kernels(device: torch.device, kernels: Kernels) -> Iterator[None]:
    before = kernels_on(device)
    use_kernels(device, kernels)
    try:
        yield
    finally:
        use_kernels(device, before)

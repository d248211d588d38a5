"""Holds the frozen matrices of a model's blocks in NF4 (Dettmers et al. 2023), with the kernels of bitsandbytes.

They are buffers, so every backend leaves them whole on each device, and no checkpoint holds them.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from accel_train.errors import require_extra
from accel_train.kernels.matmul import compute_dtype, product
from accel_train.models.structure import Tensors, blocks_of

_BLOCK = 64
"""So many weights share one scale, as they do under Transformers' `BitsAndBytesConfig`."""
BYTES_PER_WEIGHT = 0.5 + 4 / _BLOCK


class NF4Linear(nn.Module):
    """A linear layer becomes one of these in place. Its matrix is unpacked anew for each pass, in either direction."""

    packed: Tensor
    scales: Tensor
    bias: nn.Parameter | None
    shape: tuple[int, int]
    """It is [outputs, inputs]."""
    is_transposed: bool
    """The stock layer is GPT-2's, whose weight is [inputs, outputs]."""

    @property
    def weight(self) -> Tensor:
        """Some models read it."""
        matrix = _unpacked(self.packed, self.scales, self.shape, torch.float32)
        return matrix.T if self.is_transposed else matrix

    def forward(self, x: Tensor) -> Tensor:
        rows = _Product.apply(x.reshape(-1, x.shape[-1]).to(compute_dtype(x)), self.packed, self.scales, self.shape)
        return (rows if self.bias is None else rows + self.bias.to(rows.dtype)).view(*x.shape[:-1], self.shape[0])

    def fill(self, weight: Tensor, device: torch.device) -> None:
        """Quantizes on the CPU, so that every device gets the same."""
        matrix = (weight.T if self.is_transposed else weight).cpu().float().contiguous()
        packed, scales = torch.ops.bitsandbytes.quantize_4bit(matrix, _BLOCK, "nf4", torch.uint8)
        self.packed, self.scales = packed.to(device), scales.to(device)

    def rounded(self, weight: Tensor) -> Tensor:
        """Returns what a layer on `meta` would compute with, and leaves it there."""
        self.fill(weight, torch.device("cpu"))
        rounded = self.weight.contiguous()
        self.packed, self.scales = self.packed.to("meta"), self.scales.to("meta")
        return rounded


def quantize_frozen(model: nn.Module) -> None:
    """Changes the layers of a model on `meta`. A stream of weights then fills them, through `without_quantized`."""
    require_extra("qlora", "model.quantize", "bitsandbytes")
    import bitsandbytes  # noqa: F401 (which registers its operators)

    for layer in (each for block in blocks_of(model) for each in block.modules()):
        if type(layer) in (nn.Linear, Conv1D) and not layer.weight.requires_grad:
            weight, is_transposed = cast(Tensor, layer._parameters.pop("weight")), isinstance(layer, Conv1D)
            layer.__class__ = NF4Linear
            vars(layer).update(
                shape=tuple(weight.T.shape if is_transposed else weight.shape), is_transposed=is_transposed
            )
            layer.register_buffer("packed", weight.new_empty(-(-weight.numel() // 2), 1, dtype=torch.uint8), False)
            layer.register_buffer("scales", weight.new_empty(-(-weight.numel() // _BLOCK), dtype=torch.float32), False)


def quantized_layers(model: nn.Module) -> dict[str, NF4Linear]:
    """Returns them by the names of their weights."""
    return {f"{name}.weight": each for name, each in model.named_modules() if isinstance(each, NF4Linear)}


def without_quantized(model: nn.Module, tensors: Tensors, device: torch.device) -> Tensors:
    """Puts the weights of the model's quantized layers into those, and yields the others."""
    layers = quantized_layers(model)
    for name, tensor in tensors:
        if name in layers:
            layers[name].fill(tensor, device)
        else:
            yield name, tensor


def round_tripped(model: nn.Module, tensors: Tensors) -> Tensors:
    """Yields the weights as this quantized model would compute with them."""
    layers = quantized_layers(model)
    return ((name, layers[name].rounded(tensor) if name in layers else tensor) for name, tensor in tensors)


class _Product(torch.autograd.Function):
    """Keeps the packed matrix for the backward pass, where autograd would keep the unpacked one."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, scales: Tensor, shape: tuple[int, int]) -> Tensor:
        ctx.save_for_backward(packed, scales)
        ctx.shape = shape
        return product(x, _unpacked(packed, scales, shape, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        packed, scales = ctx.saved_tensors
        return product(grad, _unpacked(packed, scales, ctx.shape, grad.dtype).T), None, None, None


def _unpacked(packed: Tensor, scales: Tensor, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
    return torch.ops.bitsandbytes.dequantize_4bit(packed, scales, _BLOCK, "nf4", shape, dtype)

"""Replaces a model's slow leaf modules with faster ones that keep the parameters, under the same names."""

from functools import cache
from inspect import signature
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from accel_train.kernels.dropout import dropout
from accel_train.kernels.matmul import linear, no_autocast


class FastDropout(nn.Dropout):
    """Draws its mask with the faster CPU kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training else x


class FastLinear(nn.Linear):
    """Multiplies with the faster library, or by the weight's working copy if it has one."""

    working: Tensor | None
    working_bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, self.working, self.working_bias)


class FastConv1D(Conv1D):
    """Does the same for GPT-2's linear layer, whose weight is transposed."""

    working: Tensor | None
    working_bias: Tensor | None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, self.working, self.working_bias, transposed=True)


class FastLayerNorm(nn.LayerNorm):
    """Answers in its input's type. CUDA's autocast would hand each layer that follows an fp32 tensor to cast."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu or x.dtype != torch.bfloat16 or torch.compiler.is_compiling():
            return super().forward(x).to(x.dtype)
        with no_autocast(x):  # whose casts would move four times the norm's own bytes; it still sums in fp32
            weight, bias = (each if each is None else each.to(x.dtype) for each in (self.weight, self.bias))
            return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class FusedRMSNorm(nn.Module):
    """Normalises with PyTorch's fused kernel. It is mixed in before the norm's stock class."""

    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, self.weight.dtype)  # the fused kernel takes only one
        return F.rms_norm(x.to(dtype), self.weight.shape, self.weight.to(dtype), self.variance_epsilon).to(x.dtype)


class WorkingWeights:
    """Gives the fast linear layers their parameters in half precision, cast once a step and not in every pass."""

    def __init__(self, model: PreTrainedModel, dtype: torch.dtype) -> None:
        head = model.get_output_embeddings()
        in_head = set(head.modules() if head is not None else ())  # the loss makes its own copy, which is padded
        layers = (each for each in model.modules() if isinstance(each, FastLinear | FastConv1D) and each not in in_head)
        self._layers = [each for each in layers if each.weight.dtype != dtype]
        for layer in self._layers:
            layer.working = layer.weight.detach().to(dtype)
            layer.working_bias = None if layer.bias is None else layer.bias.detach().to(dtype)

    @torch.no_grad()
    def refresh(self, *, frozen_too: bool = False) -> None:
        pairs: list[Any] = [(each.working, each.weight) for each in self._layers]
        pairs += [(each.working_bias, each.bias) for each in self._layers if each.bias is not None]
        if pairs := [(copy, own) for copy, own in pairs if frozen_too or own.requires_grad]:
            torch._foreach_copy_([copy for copy, _ in pairs], [own for _, own in pairs])


_SUBCLASSES = {nn.Dropout: FastDropout, nn.Linear: FastLinear, Conv1D: FastConv1D, nn.LayerNorm: FastLayerNorm}


def fuse_modules(model: nn.Module) -> None:
    """Swaps the modules in place, but only those of exact types, since a subclass may compute something else."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in _SUBCLASSES:
                child.__class__ = _SUBCLASSES[type(child)]
                if isinstance(child, FastLinear | FastConv1D):
                    child.register_buffer("working", None, persistent=False)
                    child.register_buffer("working_bias", None, persistent=False)
            elif type(child) is NewGELUActivation:  # the same formula, in one operation instead of eight
                setattr(parent, name, nn.GELU(approximate="tanh"))
            elif _is_plain_rms_norm(child):
                child.__class__ = _fused_norm(cast(type, type(child)))


def _is_plain_rms_norm(module: nn.Module) -> bool:
    """Tries the module, since each architecture has its own norm, and some add 1 to the weight, lack it or gate."""
    epsilon = getattr(module, "variance_epsilon", None)
    if epsilon is None or isinstance(module, FusedRMSNorm) or len(signature(module.forward).parameters) != 1:
        return False
    tensors = module.state_dict(keep_vars=True)
    if list(tensors) != ["weight"] or tensors["weight"].ndim != 1:
        return False
    with unset_fake_temporarily(), torch.device("cpu"), torch.no_grad():
        x = torch.linspace(-1, 2, 2 * len(tensors["weight"])).view(2, -1) * epsilon**0.5  # so that epsilon shows
        weight = torch.linspace(0.5, 2, x.shape[1])
        wanted = F.rms_norm(x, weight.shape, weight, epsilon)
        return torch.allclose(torch.func.functional_call(module, {"weight": weight}, (x,)), wanted, atol=1e-6)


@cache
def _fused_norm(stock: type) -> type:
    return type(stock.__name__, (FusedRMSNorm, stock), {})

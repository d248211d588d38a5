"""Faster equivalents of a model's slow leaf modules. They keep the parameters, under the same names."""

from functools import cache
from inspect import signature
from typing import cast

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nn import functional as F
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from accel_train.kernels.dropout import dropout
from accel_train.kernels.products import linear


class FastDropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return dropout(x, self.p) if self.training else x


class FastLinear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class FastConv1D(Conv1D):
    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias)


class FusedRMSNorm(nn.Module):
    """Stands before the stock class among the bases of its replacement."""

    weight: nn.Parameter
    variance_epsilon: float

    def forward(self, x: Tensor) -> Tensor:
        dtype = torch.promote_types(x.dtype, self.weight.dtype)  # the fused kernel takes only one
        return F.rms_norm(x.to(dtype), self.weight.shape, self.weight.to(dtype), self.variance_epsilon)


_SUBCLASSES = {nn.Dropout: FastDropout, nn.Linear: FastLinear, Conv1D: FastConv1D}


def swap_leaves(model: nn.Module) -> None:
    """Only exact types are swapped: a subclass may compute something else."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in _SUBCLASSES:
                child.__class__ = _SUBCLASSES[type(child)]
            elif type(child) is NewGELUActivation:  # the same formula, in one operation instead of eight
                setattr(parent, name, nn.GELU(approximate="tanh"))
            elif hasattr(child, "variance_epsilon") and not isinstance(child, FusedRMSNorm):
                child.__class__ = _fused_norm(cast(type, type(child)))


@cache
def _fused_norm(stock: type) -> type:
    """Each architecture has its own class of RMS norm, and some add 1 to the weight or take a gate. So it is tried."""
    try:
        with unset_fake_temporarily(), torch.device("cpu"), torch.no_grad():
            norm, x = stock(8, eps=0.1), torch.linspace(-1, 2, 16).view(2, 8)
            norm.weight.copy_(x[1])
            plain = list(norm.state_dict()) == ["weight"] and len(signature(norm.forward).parameters) == 1
            plain = plain and torch.allclose(norm(x), F.rms_norm(x, [8], norm.weight, 0.1))
    except (TypeError, AttributeError):
        return stock
    return type(stock.__name__, (FusedRMSNorm, stock), {}) if plain else stock

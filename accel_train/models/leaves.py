"""Faster equivalents of a model's slow leaf modules. They keep the parameters, under the same names."""

from torch import Tensor, nn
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


_SUBCLASSES = {nn.Dropout: FastDropout, nn.Linear: FastLinear, Conv1D: FastConv1D}


def swap_leaves(model: nn.Module) -> None:
    """Only exact types are swapped: a subclass may compute something else."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) in _SUBCLASSES:
                child.__class__ = _SUBCLASSES[type(child)]
            elif type(child) is NewGELUActivation:  # the same formula, in one operation instead of eight
                setattr(parent, name, nn.GELU(approximate="tanh"))

"""Draws random weights as modded-nanogpt does, for `model.init=fan_in`."""

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accel_train.models.kinds import ModelKind, Role
from accel_train.models.structure import blocks_of, parameter_roles

_HEAD_STD = 1e-3


@torch.no_grad()
def init_by_fan_in(model: PreTrainedModel, kind: ModelKind) -> None:
    """Gives each matrix outputs as large as its inputs, and starts each block as the identity."""
    roles, head = parameter_roles(model, kind), model.get_output_embeddings()
    layers = {each.weight: each for each in model.modules() if isinstance(each, nn.Linear | Conv1D | nn.Embedding)}
    last = {layer for block in blocks_of(model) for layer in _output_projections(block, model.config.hidden_size)}
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    for name, weight in model.named_parameters():
        if (layer := layers.get(weight)) in last:
            weight.zero_()
        elif roles[name] is Role.MATRIX and layer is not None:
            weight.normal_(std=weight.shape[0 if isinstance(layer, Conv1D) else 1] ** -0.5)
        elif roles[name] is Role.HEAD:
            weight.normal_(std=_HEAD_STD)
        elif roles[name] is Role.EMBEDDING and not is_tied:  # a tied table has to stay small, as a head
            weight.normal_()


def _output_projections(block: nn.Module, width: int) -> list[nn.Module]:
    """Returns the layer with which each of a block's parts, such as its attention, writes to the residual stream."""
    found = []
    for part in block.children():
        layers = [each for each in part.children() if isinstance(each, nn.Linear | Conv1D)]
        writing = [each for each in layers if each.weight.shape[1 if isinstance(each, Conv1D) else 0] == width]
        found += writing[-1:] if len(layers) > 1 else []
    return found

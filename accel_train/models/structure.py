"""Finds the parts of a stock model from its modules' types and places, so that no architecture has to be listed."""

from collections.abc import Iterable, Iterator
from itertools import permutations
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accel_train.models.kinds import ModelKind, Role

Tensors = Iterable[tuple[str, Tensor]]
"""A stream of named tensors lets its reader hold only one at a time."""

_INTERLEAVED_HEADS = ("bloom", "falcon", "gpt_neox", "gpt_neox_japanese", "persimmon")
"""Their fused attention matrix keeps the queries, keys and values of each head together. No shape shows that."""


class Split(NamedTuple):
    """It says how several projections lie in one matrix: `groups` times over, a run of each of `sizes` along `dim`."""

    dim: int
    groups: int
    sizes: tuple[int, ...]

    def parts(self, fused: Tensor) -> list[Tensor]:
        runs = fused.unflatten(self.dim, (self.groups, -1)).split(list(self.sizes), self.dim)
        return [each.flatten(self.dim - 1, self.dim) for each in runs]

    def join(self, parts: Iterable[Tensor]) -> Tensor:
        runs = [each.unflatten(self.dim, (self.groups, -1)) for each in parts]
        return torch.cat(runs, self.dim).flatten(self.dim - 1, self.dim)


class Traits(NamedTuple):
    """This is what an optimizer may need to know of a parameter, and cannot read from it."""

    role: Role
    split: Split | None
    is_output: bool
    """It belongs to the output layer, as a tied embedding does too."""


def saved_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yields the parameters and lasting buffers themselves, under their own names. A tied one comes once."""
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, tensor


def blocks_of(module: nn.Module) -> list[nn.Module]:
    """Returns the members of the outermost lists of layers."""
    if isinstance(module, nn.ModuleList):
        return list(module)
    return [block for child in module.children() for block in blocks_of(child)]


def embedder_of(model: PreTrainedModel) -> nn.Module | None:
    """Returns the module that holds the tokens' embeddings apart from the blocks, as BERT's does with their norm."""
    table = model.get_input_embeddings()
    holders = (each for each in model.modules() if table in each.children() and not blocks_of(each))
    return next(holders, None) if blocks_of(model) else None


def parameter_roles(model: PreTrainedModel, kind: ModelKind) -> dict[str, Role]:
    """Returns each parameter's role by its name. An adapter's are those of the layer that it adapts."""

    def within(layers: Iterable[nn.Module | None]) -> set[nn.Parameter]:
        return {parameter for layer in layers if layer is not None for parameter in layer.parameters()}

    modules = list(model.modules())
    embeddings = within([model.get_input_embeddings(), *(each for each in modules if isinstance(each, nn.Embedding))])
    filters = within(each for each in modules if isinstance(each, nn.Conv1d))
    head = within([model.get_output_embeddings()])
    if kind.has_labels:  # such a head may have a hidden layer before the one with a row for each label
        outside = set(model.parameters()) - within([model.base_model])
        head = {each for each in outside if each.shape[:1] == (model.config.num_labels,)}

    def role(parameter: nn.Parameter) -> Role:
        if parameter.ndim < 2 or parameter in filters:
            return Role.VECTOR
        return Role.EMBEDDING if parameter in embeddings else Role.HEAD if parameter in head else Role.MATRIX

    return {name: role(parameter) for name, parameter in model.named_parameters()}


def parameter_traits(model: PreTrainedModel, kind: ModelKind) -> dict[str, Traits]:
    roles, splits, head = parameter_roles(model, kind), fused_projections(model), model.get_output_embeddings()
    output = set(head.parameters() if head is not None else ())
    return {name: Traits(roles[name], splits.get(name), each in output) for name, each in model.named_parameters()}


def fused_projections(model: PreTrainedModel) -> dict[str, Split]:
    """Finds by name the matrices that give queries, keys and values, or a gate and its input, in one product.

    Such a matrix shares its module with one other, and has more outputs than that one has inputs.
    """
    splits = {}
    for path, module in model.named_modules():
        for (name, weight, dim), (_, after, after_dim) in permutations(pair := _matrices(module), 2):
            outputs, inputs = weight.shape[dim], after.shape[-3 - after_dim]
            if len(pair) == 2 and outputs > inputs and (split := _split(model, module, dim, outputs, inputs)):
                splits[f"{path}.{name}"] = split
    return splits


def claims_false_tie(model: PreTrainedModel) -> bool:
    """Tells whether its config says that the output layer is tied, as Flan-T5's does, when it is not."""
    head, claimed = model.get_output_embeddings(), getattr(model.config, "tie_word_embeddings", False)
    return claimed and head is not None and head.weight is not model.get_input_embeddings().weight


def first_position(model: PreTrainedModel) -> int:
    """Returns the position id of a sequence's first token: RoBERTa and its kin start after their padding id."""
    for name, module in model.named_modules():
        if "position" in name and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            return module.padding_idx + 1
    return 0


def logit_scale(config: PreTrainedConfig) -> float:
    """Returns the factor on the logits, as in Cohere's and Granite's models. The start-up check confirms it."""
    return (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)


def position_limit(model: PreTrainedModel) -> int | None:
    """Returns the longest sequence that the model has positions for, if it has a limit."""
    limit = getattr(model.config, "max_position_embeddings", None)
    return limit - first_position(model) if limit else None


def _matrices(module: nn.Module) -> list[tuple[str, Tensor, int]]:
    """Returns its own layers' matrices and stacks of experts, each with its name and the dimension of its outputs."""
    layers = ((name, each) for name, each in module.named_children() if isinstance(each, nn.Linear | Conv1D))
    stacks = ((name, each) for name, each in module.named_parameters(recurse=False) if each.ndim == 3)
    return [
        *((f"{name}.weight", each.weight, -1 if isinstance(each, Conv1D) else -2) for name, each in layers),
        *((name, each, -1 if getattr(module, "is_transposed", False) else -2) for name, each in stacks),
    ]


def _split(model: PreTrainedModel, module: nn.Module, dim: int, outputs: int, inputs: int) -> Split | None:
    is_attention = any(hasattr(module, name) for name in ("head_dim", "head_size", "n_head", "num_heads"))
    if is_attention and (outputs - inputs) % 2 == 0:
        keys, groups = (outputs - inputs) // 2, 1
        if model.config.model_type in _INTERLEAVED_HEADS:
            groups = keys * model.config.num_attention_heads // inputs
        return Split(dim, groups, (inputs // groups, keys // groups, keys // groups))
    if is_attention or outputs != 2 * inputs:
        return None
    return Split(dim, 1, (inputs, inputs)) if getattr(module, "is_concatenated", True) else Split(dim, inputs, (1, 1))

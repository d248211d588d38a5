"""Finds the parts of a stock model from its modules' types and places, so that no architecture has to be listed."""

from collections.abc import Iterable, Iterator

from torch import Tensor, nn
from transformers import PreTrainedModel

from accel_train.models.kinds import ModelKind, Role

Tensors = Iterable[tuple[str, Tensor]]
"""A stream of named tensors lets its reader hold only one at a time."""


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


def position_limit(model: PreTrainedModel) -> int | None:
    """Returns the longest sequence that the model has positions for, if it has a limit."""
    limit = getattr(model.config, "max_position_embeddings", None)
    return limit - first_position(model) if limit else None

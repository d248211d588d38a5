"""Freezes a model's parts by patterns of their names, for `model.freeze`.

The rows of untrained tokens in a frozen matrix become a parameter of their own, so that no backend or optimizer has to
know of them. They are folded into the matrix wherever the model is saved. Under LoRA, PEFT does the same.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from accel_train.errors import UserError

TOKENS_FIELD = "untrained_token_ids"
"""This field of the config lists the untrained tokens, and so brings them to a resumed run."""
_ROWS = "weight_rows"


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for parameter in named_by(model, patterns).values():
        parameter.requires_grad_(False)
    if not any(each.requires_grad for each in model.parameters()):
        raise UserError(f"model.freeze={','.join(patterns)} freezes every parameter. Leave some out, to be trained.")


def named_by(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Parameter]:
    """Returns the parameters that `model.freeze` names. A tied one answers to each of its names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return {name: parameters[name] for name in matching("model.freeze", patterns, parameters, "parameter")}


def frozen_by_a_tie(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """Returns the names that no pattern matches, but whose parameters are tied to one that is matched."""
    named = named_by(model, patterns)
    frozen = set(named.values())
    return [
        name for name, each in model.named_parameters(remove_duplicate=False) if each in frozen and name not in named
    ]


def matching(key: str, patterns: Sequence[str], names: Collection[str], what: str) -> list[str]:
    """Returns the names that some pattern matches. Each pattern has to match one.

    A pattern is a glob for whole parts of the dotted name, wherever they stand: `h.1` is not in `h.10`.
    """
    found = {
        pattern: {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern.strip('.')}.*")}
        for pattern in patterns
    }
    if idle := [pattern for pattern in patterns if not found[pattern]]:
        raise UserError(
            *(f"{key}={each} matches no {what}. The nearest are {', '.join(_nearest(each, names))}." for each in idle)
        )
    return [name for name in names if any(name in each for each in found.values())]


def _nearest(pattern: str, names: Collection[str]) -> list[str]:
    """Returns the three most similar names. It compares parts, or a short pattern would be near only to short names."""
    wanted = pattern.strip(".*").lower()
    size = wanted.count(".") + 1

    def likeness(name: str) -> float:
        parts = name.lower().split(".")
        return max(SequenceMatcher(None, wanted, ".".join(parts[at : at + size])).ratio() for at in range(len(parts)))

    return sorted(names, key=likeness, reverse=True)[:3]


class TokenRows(nn.Module):
    """Trains some rows of a frozen embedding or output layer. It is mixed in before the layer's stock class."""

    weight: nn.Parameter
    weight_rows: nn.Parameter  # [tokens, width]
    row_ids: Tensor

    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        frozen = self.weight
        self._parameters["weight"] = cast(nn.Parameter, weight_of(self))
        try:
            return super().forward(*arguments, **options)
        finally:
            self._parameters["weight"] = frozen


def weight_of(layer: nn.Module) -> Tensor:
    """Returns a layer's matrix, with the rows that are trained apart from it."""
    if isinstance(layer, TokenRows):
        return layer.weight.index_copy(0, layer.row_ids, layer.weight_rows)
    return cast(Tensor, layer.weight)


def train_token_rows(model: PreTrainedModel) -> None:
    """Makes trainable the rows of the config's untrained tokens, in frozen embeddings and a frozen output layer."""
    tokens = getattr(model.config, TOKENS_FIELD, None)
    ends = filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]) if tokens else []
    for matrix in dict.fromkeys(each.weight for each in ends if not each.weight.requires_grad):
        rows = nn.Parameter(matrix.detach()[tokens])
        for layer in model.modules():
            if layer._parameters.get("weight") is matrix:
                layer.__class__ = _with_rows(cast(type, type(layer)))
                layer.register_parameter(_ROWS, rows)
                layer.register_buffer("row_ids", torch.tensor(tokens, device="cpu"), persistent=False)


@contextmanager
def rows_folded(model: nn.Module) -> Iterator[None]:
    """Folds the rows into their matrices for a while, so that an unsharded model is the stock one."""
    layers = {each: (type(each), each.weight_rows) for each in model.modules() if isinstance(each, TokenRows)}
    for layer, (cls, rows) in layers.items():
        layer.weight.detach()[layer.row_ids] = rows.detach()
        del layer.weight_rows
        layer.__class__ = cls.__bases__[1]
    try:
        yield
    finally:
        for layer, (cls, rows) in layers.items():
            layer.__class__ = cls
            layer.register_parameter(_ROWS, rows)


def folded(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Turns this model's tensors into the stock model's. A layer's rows must come after its matrix."""
    split, waiting = _split_matrices(model), {}
    for name, tensor in tensors:
        if name in split:
            waiting[f"{name}_rows"] = name, tensor
        elif name in waiting:
            whole, matrix = waiting.pop(name)
            yield whole, matrix.index_copy(0, split[whole].to(matrix.device), tensor.to(matrix))
        else:
            yield name, tensor


def unfolded(model: nn.Module, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Turns the stock model's tensors into this model's."""
    split = _split_matrices(model)
    for name, tensor in tensors:
        yield name, tensor
        if name in split:
            yield f"{name}_rows", tensor[split[name].to(tensor.device)]


def _split_matrices(model: nn.Module) -> dict[str, Tensor]:
    """Returns the ids of the separate rows, by the name of their matrix."""
    return {f"{name}.weight": each.row_ids for name, each in model.named_modules() if isinstance(each, TokenRows)}


@cache
def _with_rows(stock: type) -> type:
    return type(stock.__name__, (TokenRows, stock), {})

"""Choosing a model's parts by patterns of their names, and `model.freeze`."""

from collections.abc import Collection, Sequence
from difflib import SequenceMatcher
from fnmatch import fnmatchcase

from torch import nn

from accel_train.errors import UserError


def matching(key: str, patterns: Sequence[str], names: Collection[str], what: str) -> list[str]:
    """The names that some pattern matches. Each pattern has to match one.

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


def named_by(model: nn.Module, patterns: Sequence[str]) -> dict[str, nn.Parameter]:
    """The parameters that `model.freeze` names. A tied one answers to each of its names."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    return {name: parameters[name] for name in matching("model.freeze", patterns, parameters, "parameter")}


def frozen_by_a_tie(model: nn.Module, patterns: Sequence[str]) -> list[str]:
    """The names that no pattern matches, of parameters that one does."""
    named = named_by(model, patterns)
    frozen = set(named.values())
    return [
        name for name, each in model.named_parameters(remove_duplicate=False) if each in frozen and name not in named
    ]


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    for parameter in named_by(model, patterns).values():
        parameter.requires_grad_(False)
    if not any(each.requires_grad for each in model.parameters()):
        raise UserError(f"model.freeze={','.join(patterns)} freezes every parameter. Leave some out, to be trained.")


def _nearest(pattern: str, names: Collection[str]) -> list[str]:
    """Compared part for part, or a short pattern would be near only to short names."""
    wanted = pattern.strip(".*").lower()
    size = wanted.count(".") + 1

    def likeness(name: str) -> float:
        parts = name.lower().split(".")
        return max(SequenceMatcher(None, wanted, ".".join(parts[at : at + size])).ratio() for at in range(len(parts)))

    return sorted(names, key=likeness, reverse=True)[:3]

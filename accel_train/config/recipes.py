"""Reads recipe files, command-line words and Python's values into one form: dotted keys with text for values."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cache
from numbers import Number
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import yaml

from accel_train.config.keys import dotted
from accel_train.config.plugins import import_listed, locate_plugins
from accel_train.errors import UserError, suggest
from accel_train.files import expanded, shipped
from accel_train.registry import RECIPES

for _name, _path in shipped("recipes").items():
    RECIPES.add(_name, _path)


class RawValue(NamedTuple):
    """This is a setting's value as it was written, before it has a type."""

    value: Any
    """It is None, text or a list. Only the key's type says whether `007` is a number."""
    place: str = ""
    """This is `file:line`, or empty for the command line."""

    @property
    def is_shipped(self) -> bool:
        """Tells whether a shipped recipe gave it, as against the user or a plugin."""
        return Path(self.place.rpartition(":")[0]) in shipped("recipes").values()


Layer = dict[str, RawValue]


@dataclass
class Recipe:
    """A recipe holds the settings of one YAML file and of those that it extends."""

    name: str
    description: str = ""
    layers: list[Layer] = field(default_factory=list)
    """There is one for each file in the chain of `extends`, the oldest first."""
    demo: list[Layer] = field(default_factory=list)
    """These are the same files' `demo` sections."""
    for_pretrained: str | None = None
    """A recipe for random weights recommends this one when it is given a pretrained model."""
    saved_in_stage: str | None = None
    """In the settings beside saved weights, this names the stage that those are from."""


def value_of(layer: Layer, key: str) -> Any:
    return layer[key].value if key in layer else None


def read_words(words: Sequence[str]) -> tuple[Layer, list[str]]:
    """Returns the settings in `key=value` or `--key=value` words, and what is wrong with the other words."""
    layer, problems = {}, []
    for word in words:
        key, equals, value = word.removeprefix("--").partition("=")
        if key and equals:
            layer[key] = RawValue(None if value in ("null", "None") else value)
        else:
            problems.append(f"{word!r} is not a setting. Write key=value with no spaces, such as train.steps=100.")
    return layer, problems


def read_mapping(settings: Mapping[str, Any]) -> tuple[Layer, list[str]]:
    """Returns the settings under nested or dotted keys, and what is wrong with the others. A key's last value wins."""
    if not isinstance(settings, Mapping):
        return {}, [f'The settings are a {type(settings).__name__}. Give a dict, such as {{"train.steps": 100}}.']
    layer, problems = {}, []
    for key, value in dotted(settings).items():
        try:
            layer[key] = RawValue(_as_text(value))
        except TypeError as error:
            remedy = "Save it to a file, and give the path" if key.startswith("data.") else "Give text or a number"
            problems.append(f"{key}: a setting cannot hold a value of type {error}. {remedy}.")
    return layer, problems


def read_recipe(name: str, *, with_plugins: bool = False) -> Recipe:
    """Reads a recipe by name or path. `with_plugins` imports its plugins first, as it may extend one of theirs."""
    return _read_chain(_locate(name, Path(), "recipe"), (), with_plugins)


def _locate(name: str, folder: Path, key: str) -> Path:
    path = folder / expanded(name)
    if name in RECIPES.names():
        return Path(RECIPES[name])
    if path.is_file():
        return path
    raise UserError(f"{key}={name} is neither a recipe nor a file. {suggest(name, RECIPES.names())}")


def _parent(name: str, child: Path, place: str) -> Path:
    """Finds the recipe that `child` extends. A plugin's namesake of a shipped one may extend it, and alters none."""
    found, own = _locate(name, child.parent, f"{place}: extends"), shipped("recipes")
    if name in own and (child in own.values() or found.resolve() == child.resolve()):
        return own[name]
    return found


def _read_chain(path: Path, children: tuple[Path, ...], with_plugins: bool) -> Recipe:
    if path.resolve() in children:
        raise UserError(f"{path} extends itself, through {children[-1]}. Remove one of the `extends` lines.")
    layer = dict(_read_shipped(path)) if path in shipped("recipes").values() else _read_file(path)
    if late := layer.get("demo.plugins"):
        raise UserError(f"{late.place}: a demo cannot have plugins of its own. Move them out of that section.")
    if listed := layer.get("plugins"):
        layer["plugins"] = listed = listed._replace(value=locate_plugins(listed.value, path.parent))
        if with_plugins:
            import_listed(listed.value, listed.place)
    parent, description = layer.pop("extends", RawValue(None)), layer.pop("description", RawValue(""))
    recipe = Recipe(path.stem)
    if parent.value is not None:
        parent_path = _parent(str(parent.value), path, parent.place)
        recipe = _read_chain(parent_path, (*children, path.resolve()), with_plugins and not listed)
    demo = {key.removeprefix("demo."): layer.pop(key) for key in list(layer) if key.startswith("demo.")}
    instead = layer.pop("for_pretrained", RawValue(recipe.for_pretrained)).value
    stage = layer.pop("saved_in_stage", RawValue(None)).value
    return Recipe(
        path.stem, str(description.value or ""), [*recipe.layers, layer], [*recipe.demo, demo], instead, stage
    )


def _read_file(path: Path) -> Layer:
    try:
        with path.open("rb") as file:
            root = yaml.compose(file, yaml.SafeLoader)
    except OSError as error:
        raise UserError(f"The recipe {path} cannot be read: {error.strerror}.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{path}:{mark.line + 1}" if mark else str(path)
        raise UserError(f"{place}: this is not YAML in UTF-8: {getattr(error, 'problem', error)}.") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(
            f"{path}:1: a recipe holds `key: value` lines. `accel-train config recipe=bert_mlm` prints one."
        )
    layer: Layer = {}
    for key, given in _flatten(root, "", path):
        if key in layer:
            raise UserError(f"{given.place}: {key} is already set at {layer[key].place}. Remove one of them.")
        layer[key] = given
    return layer


_read_shipped = cache(_read_file)  # a command may ask for each many times, and only users' files change meanwhile


def _flatten(mapping: yaml.MappingNode, prefix: str, path: Path) -> Iterator[tuple[str, RawValue]]:
    for key, node in mapping.value:
        if isinstance(node, yaml.MappingNode):
            yield from _flatten(node, f"{prefix}{key.value}.", path)
        else:
            yield f"{prefix}{key.value}", RawValue(_untyped(node), f"{path}:{key.start_mark.line + 1}")


def _untyped(node: yaml.Node) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_untyped(item) for item in node.value]
    if isinstance(node, yaml.MappingNode):
        return {key.value: _untyped(item) for key, item in node.value}
    return None if node.tag.endswith(":null") else node.value


def _as_text(value: Any) -> Any:
    """Turns a value into text. Only the key's type says what it means, so `7` may be a name and `"1e-4"` a rate."""
    match value:
        case None:
            return None
        case Enum():
            return _as_text(value.value)
        case str() | Number():
            return str(value)
        case os.PathLike():
            return os.fspath(value)
        case ModuleType():
            return value.__name__
        case Mapping():
            return {str(key): _as_text(item) for key, item in value.items()}
        case Sequence() | Iterator():
            return [_as_text(item) for item in value]
        case set() | frozenset():
            return sorted(map(_as_text, value))
        case _ if hasattr(value, "tolist"):  # NumPy's, PyTorch's and pandas'
            return _as_text(value.tolist())
    raise TypeError(type(value).__name__)

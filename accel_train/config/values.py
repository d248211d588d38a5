"""Reads Python's values into the form that a command line and a recipe file are read into."""

import os
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from numbers import Number
from types import ModuleType
from typing import Any

from accel_train.config.keys import dotted
from accel_train.config.recipes import Given, Layer


def read_mapping(settings: Mapping[str, Any]) -> tuple[Layer, list[str]]:
    """The settings under nested or dotted keys, and what is wrong with the others. Of two for one key the last wins."""
    if not isinstance(settings, Mapping):
        return {}, [f'The settings are a {type(settings).__name__}. Give a dict, such as {{"train.steps": 100}}.']
    layer, problems = {}, []
    for key, value in dotted(settings).items():
        try:
            layer[key] = Given(_as_text(value))
        except TypeError as error:
            remedy = "Save it to a file, and give the path" if key.startswith("data.") else "Give text or a number"
            problems.append(f"{key}: a setting cannot hold a value of type {error}. {remedy}.")
    return layer, problems


def _as_text(value: Any) -> Any:
    """Only the key's type says what a value means, so `7` may be a name and `"1e-4"` a rate."""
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

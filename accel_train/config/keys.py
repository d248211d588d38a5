"""Lists the dotted keys of the settings, and reads each one's text according to its type."""

import glob
import json
import os
import re
from collections.abc import Mapping
from types import NoneType
from typing import Any, get_args, get_origin

from accel_train.config.settings import Section, Settings
from accel_train.registry import OPTIMIZERS, SCHEDULES, TASKS

FAMILIES = {"task": TASKS, "optimizer": OPTIMIZERS, "schedule": SCHEDULES}
"""In these groups `name` picks a registered class, which decides what else the group holds."""

_LIST_ITEM = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^,]*://[^/\s:]*:[^/]*@[^,]*?|[^,]+?))\s*(?:,|$)""")
"""An item is quoted, or else goes up to a comma that is not in a URL's password."""
_BARE_ITEM = re.compile(r"""[^\s,'"]([^,]*[^\s,])?""")
_WITH_QUERY = re.compile(r"https?://\S*\?\S*")
_MORE_QUERY = re.compile(r"[^\s./&]*|(?:(?!://)[^\s&])*&\S*")
"""This matches a bare word, or one that goes on to other parameters."""


def family_member(family: str, name: object) -> type[Section] | None:
    """Returns the type of the group `family` under this name (None: the default name), if that is registered."""
    if name is None:
        name = Settings.model_fields[family].annotation.model_fields["name"].default  # type: ignore[union-attr]
    if name not in FAMILIES[family].names():
        return None
    member = FAMILIES[family][str(name)]
    return getattr(member, "Options", member)


def key_types(section: type[Section], members: Mapping[str, type[Section]], prefix: str = "") -> dict[str, Any]:
    """Returns the annotation of every key of `section`, with `members` standing in for the groups that they name."""
    types: dict[str, Any] = {}
    for name, field in section.model_fields.items():
        annotation = members.get(name, field.annotation)
        if isinstance(annotation, type) and issubclass(annotation, Section):
            types |= key_types(annotation, {}, f"{prefix}{name}.")
        else:
            types[prefix + name] = annotation
    return types


def dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested settings to dotted keys. Of two values for one key the last wins."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        flat |= dotted(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
    return flat


def nested(values: dict[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in sorted(values.items(), key=lambda item: item[0].count(".")):
        *groups, leaf = key.split(".")
        branch = tree
        for group in groups:
            if not isinstance(branch.get(group), dict):
                branch[group] = {}
            branch = branch[group]
        branch[leaf] = value
    return tree


def kinds_of(annotation: Any) -> set[Any]:
    """Returns the bare types that it is, or is made of."""
    return {get_origin(each) or each for each in (annotation, *get_args(annotation))}


def read_value(value: Any, annotation: Any) -> Any:
    """Gives text the shape that its type has. Pydantic then converts the scalars."""
    kinds = kinds_of(annotation)
    if annotation is Any:
        return _guess(value)
    if kinds & {list, tuple} and isinstance(value, str):
        return _split(value)
    if kinds & {list, dict} and value is None and NoneType not in kinds:
        return [] if list in kinds else {}
    return value


def as_typed(value: Any) -> str:
    """Returns the text that gives a setting this value on the command line."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        items = (item if _BARE_ITEM.fullmatch(item) else f"'{item}'" if '"' in item else f'"{item}"' for item in value)
        return f"[{','.join(items)}]"
    if value is None or isinstance(value, bool | list | dict):
        return json.dumps(_guess(value), ensure_ascii=False, separators=(",", ":"))
    return str(value)


def _split(text: str) -> list[str]:
    # A file's name may hold a comma. `Path.exists` would raise for a list that is too long to be a name.
    if os.path.exists(text):  # noqa: PTH110
        return [text]
    if text[:1] + text[-1:] in ("[]", "()"):
        text = text[1:-1]
    items = list[str]()
    for match in _LIST_ITEM.finditer(text.strip()):
        item = "".join(match.groups(""))
        if items and f"{items[-1]},{item}" in text and _goes_on(items[-1], item):
            items[-1] += f",{item}"
        else:
            items.append(item)
    return items


def _goes_on(url: str, item: str) -> bool:
    """Tells whether the comma between them is in a query. A cut there would show the signature as a file's name."""
    return bool(_WITH_QUERY.fullmatch(url) and _MORE_QUERY.fullmatch(item)) and not glob.glob(item)  # noqa: PTH207


def _guess(value: Any) -> Any:
    """Guesses the type of a value whose key declares none, such as a field of a Transformers config."""
    if isinstance(value, list):
        return [_guess(item) for item in value]
    if isinstance(value, dict):
        return {key: _guess(item) for key, item in value.items()}
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return _guess(_split(value)) if value.startswith("[") and value.endswith("]") else value

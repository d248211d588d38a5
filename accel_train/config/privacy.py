"""What others see of a run's settings. Trackers and reports get no secrets; a published model has no paths either."""

import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from accel_train.config.keys import dotted
from accel_train.config.settings import Settings
from accel_train.urls import HIDDEN, HUB_DATA, bare, redacted

WITHHELD = "…/"
"""Stands for all of a location but its last name."""
DATA_KEYS = ("data.train", "data.validation", "data.test")
LOCAL_KEYS = ("name", "output_dir", "resume", "log", "data.cache_dir")
"""They say nothing of the model, and are not published."""

_LOCATION_KEYS = (*DATA_KEYS, "model.name", "tokenizer.name", "plugins", "eval.metrics")
_PUBLIC_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_SECRET_KEY = re.compile(r"(secret|password|(api|access|secret)_key|(\.|access_|auth_|api_|hf_|hub_)token)$")


def without_secrets(value: Any, key: str = "") -> Any:
    """A tree of settings, less the credentials in its URLs and the values whose keys call them secret."""
    if isinstance(value, Mapping):
        return {name: without_secrets(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    if isinstance(value, str) and value:
        return HIDDEN if _SECRET_KEY.search(key) else redacted(value)
    return value


def shown_settings(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Without secrets, and by dotted key, as they are typed and as sweeps name them."""
    return dotted(without_secrets(tree))


def keys_with_secrets(tree: Mapping[str, Any]) -> list[str]:
    """Those that are published with something hidden, locations aside."""
    kept = dotted(published("", tree))
    return [key for key, value in dotted(tree).items() if key not in _LOCATION_KEYS and kept.get(key, value) != value]


def with_folders_marked(settings: Settings) -> Settings:
    """With `./` before a folder that could pass for a Hub id. Only where the run is can the two be told apart."""

    def marked(name: str | None) -> str | None:
        return f"./{name}" if name and is_public_name(name) and Path(name).exists() else name

    return settings.replacing(
        model={"name": marked(settings.model.name)},
        tokenizer={"name": marked(settings.tokenizer.name)},
        eval={"metrics": [marked(name) if "/" in name else name for name in settings.eval.metrics]},
    )


def is_public_name(name: str) -> bool:
    """Whether it names something on the Hub, or a module, once folders are marked."""
    return bool(_PUBLIC_NAME.fullmatch(name))


def published(key: str, value: Any, *, keep_paths: bool = False) -> Any:
    """A setting or a group as it goes out with a model. With `keep_paths`, a location with no credentials stays."""
    if isinstance(value, Mapping):
        keys = {name: f"{key}.{name}" if key else name for name in value}
        kept = (name for name in value if keys[name] not in LOCAL_KEYS)
        return {name: published(keys[name], value[name], keep_paths=keep_paths) for name in kept}
    if key not in _LOCATION_KEYS or value is None:
        return without_secrets(value, key)
    if isinstance(value, list):
        return [published(key, each, keep_paths=keep_paths) for each in value]
    is_public = HUB_DATA.fullmatch(value) if key in DATA_KEYS else is_public_name(value)
    if is_public or (keep_paths and redacted(value) == value):
        return value
    return WITHHELD + PurePosixPath(bare(value).partition("/")[2] if "://" in value else value).name


def published_recipe(tree: Mapping[str, Any], *, keep_paths: bool = False) -> str:
    """The settings that were saved beside weights, as the YAML that goes out with them."""
    return yaml.safe_dump(published("", tree, keep_paths=keep_paths), sort_keys=False, allow_unicode=True)

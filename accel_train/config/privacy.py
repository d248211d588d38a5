"""Decides what others see of a run's settings. No secret is saved or sent; a published model has no paths either."""

import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from accel_train.config.keys import dotted
from accel_train.config.settings import Settings
from accel_train.errors import UserError
from accel_train.urls import HIDDEN, HUB_DATA, bare, is_redacted, is_secret_key, is_url, redacted, unsigned

WITHHELD = "…/"
"""This stands for all of a location but its last name."""
DATA_KEYS = ("data.train", "data.validation", "data.test")
MODEL_KEYS = ("model.name", "tokenizer.name", "distill.teacher")
LOCAL_KEYS = ("name", "notes", "output_dir", "resume", "log", "prepare", "data.cache_dir")
"""These say nothing of the model, and are not published."""

_PRIVATE_FACTS = ("command", "directory", "notes")
"""These keys of `run.json` hold the user's own words and paths, and stay in the run folder."""
_LOCATION_KEYS = (*DATA_KEYS, *MODEL_KEYS, "plugins", "eval.metrics")
_PUBLIC_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def without_secrets(value: Any, key: str = "") -> Any:
    """Returns a tree of settings, less the credentials in its URLs and the values whose keys call them secret."""
    if isinstance(value, Mapping):
        return {name: without_secrets(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [without_secrets(item, key) for item in value]
    if is_secret_key(key) and value and value is not True:
        return HIDDEN
    if isinstance(value, str):
        return redacted(value) if is_url(value) or key.removeprefix(".") == "notes" else unsigned(value)
    return value


def lost_secrets(settings: Settings) -> dict[str, str]:
    """Maps each key that was saved with its secret hidden to the command-line word that would give it again."""
    values = dotted(settings.model_dump(mode="json", exclude={"notes"}))
    return {
        key: shlex.quote(f"{key}=[{','.join(map(str, value))}]" if isinstance(value, list) else f"{key}={value}")
        for key, value in values.items()
        if _is_hidden(key, value)
    }


def require_secrets(settings: Settings, keys: Iterable[str] | None = None) -> None:
    """Refuses to take `***` for the secret that it stands for, in these keys or in any."""
    lost = lost_secrets(settings)
    if words := [lost[key] for key in keys or lost if key in lost]:
        raise UserError(f"Secrets are not saved. Add {' '.join(words)}, with the secret in place of each {HIDDEN}.")


def _is_hidden(key: str, value: Any) -> bool:
    if isinstance(value, list):
        return any(_is_hidden(key, item) for item in value)
    return isinstance(value, str) and (is_redacted(value) or (value == HIDDEN and is_secret_key(key)))


def shown_settings(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings without secrets or notes, and by dotted key, as they are typed and as sweeps name them."""
    return {key: value for key, value in dotted(without_secrets(tree)).items() if key != "notes"}


def shown_facts(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns what trackers and callbacks see of `run.json`."""
    return {key: value for key, value in metadata.items() if key not in _PRIVATE_FACTS}


def keys_with_secrets(tree: Mapping[str, Any]) -> list[str]:
    """Returns the keys, other than locations, that are published with something hidden."""
    kept = dotted(published("", tree))
    return [key for key, value in kept.items() if key not in _LOCATION_KEYS and _is_hidden(key, value)]


def with_folders_marked(settings: Settings) -> Settings:
    """Puts `./` before each folder that could pass for a Hub id. Only the run's machine can tell the two apart."""

    def marked(name: str | None) -> str | None:
        return f"./{name}" if name and is_public_name(name) and Path(name).exists() else name

    return settings.replacing(
        model={"name": marked(settings.model.name)},
        tokenizer={"name": marked(settings.tokenizer.name)},
        distill={"teacher": marked(settings.distill.teacher)},
        eval={"metrics": [marked(name) if "/" in name else name for name in settings.eval.metrics]},
    )


def is_public_name(name: str) -> bool:
    """Tells whether a name is that of something on the Hub, or of a module, once folders are marked."""
    return bool(_PUBLIC_NAME.fullmatch(name))


def published(key: str, value: Any, *, keep_paths: bool = False) -> Any:
    """Returns a setting or a group as a model publishes it. `keep_paths` keeps locations that have no credentials."""
    if isinstance(value, Mapping):
        keys = {name: f"{key}.{name}" if key else name for name in value}
        kept = (name for name in value if keys[name] not in LOCAL_KEYS)
        return {name: published(keys[name], value[name], keep_paths=keep_paths) for name in kept}
    if key not in _LOCATION_KEYS or value is None:
        return without_secrets(value, key)
    if isinstance(value, list):
        return [published(key, each, keep_paths=keep_paths) for each in value]
    is_public = HUB_DATA.fullmatch(value) if key in DATA_KEYS else is_public_name(value)
    if is_public or (keep_paths and not is_redacted(redacted(value))):
        return value
    return WITHHELD + PurePosixPath(bare(value).partition("/")[2] if "://" in value else value).name


def published_recipe(tree: Mapping[str, Any], *, keep_paths: bool = False) -> str:
    """Returns the settings that were saved beside weights, as the YAML that goes out with them."""
    return yaml.safe_dump(published("", tree, keep_paths=keep_paths), sort_keys=False, allow_unicode=True)

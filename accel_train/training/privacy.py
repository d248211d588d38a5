"""What of a run's settings may be published. They say where its files are, and a URL may hold credentials."""

import re
from pathlib import Path, PurePosixPath
from typing import Any

from accel_train.data import hub

WITHHELD = "…/"
"""Stands for all of a location but its last name."""
DATA_KEYS = ("data.train", "data.validation", "data.test")
LOCAL_KEYS = ("name", "output_dir", "resume", "log", "data.cache_dir")
"""They say nothing of the model, and are left out."""
LOCATION_KEYS = (*DATA_KEYS, "model.name", "tokenizer.name", "plugins", "eval.metrics")

_PUBLIC_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_CREDENTIALS = re.compile(r"://.*[@?]")


def is_public_name(name: str) -> bool:
    """Whether it names something on the Hub, or a module, rather than a path."""
    return bool(_PUBLIC_NAME.fullmatch(name)) and not Path(name).exists()


def published(key: str, value: Any, *, keep_paths: bool = False) -> Any:
    """A setting's value as others may see it. With `keep_paths`, only a URL that may hold credentials is withheld."""
    if key not in LOCATION_KEYS or value is None:
        return value
    if isinstance(value, list):
        return [published(key, each, keep_paths=keep_paths) for each in value]
    is_public = hub.ADDRESS.fullmatch(value) if key in DATA_KEYS else is_public_name(value)
    if is_public or (keep_paths and not _CREDENTIALS.search(value)):
        return value
    if "://" in value:  # only its path: no user, password, host or query
        value = re.split(r"[?#]", value)[0].rpartition("://")[2].rpartition("@")[2].partition("/")[2]
    return WITHHELD + PurePosixPath(value).name

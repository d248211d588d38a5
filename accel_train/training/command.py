"""Writes down the command that starts a run, with no secret in it and fit for a shell. This needs no torch."""

import os
import shlex
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from accel_train.config.keys import as_typed
from accel_train.config.privacy import without_secrets
from accel_train.config.recipes import Layer, read_words
from accel_train.config.settings import Settings
from accel_train.distributed import launcher
from accel_train.urls import redacted


def command_of(words: Sequence[str], settings: Settings) -> str:
    """Returns the command that trains with these words, behind the launcher's own if that started this process."""
    return shlex.join([*(_launcher_words() or ["accel-train", "train"]), *shown_words(words, settings)])


def shown_words(words: Sequence[str], settings: Settings) -> list[str]:
    """Returns the words as typed, but for their secrets. Of two words for one key only the last counts."""
    tree, last = settings.model_dump(mode="json"), {key: word for word in words for key in read_words([word])[0]}
    shown = []
    for key, word in last.items():
        (typed, _, text), value = word.partition("="), _at(tree, key)
        hidden = without_secrets(value, key)  # only the setting's type tells a list of URLs from a sentence
        shown.append(f"{typed}={as_typed(hidden) if hidden != value else without_secrets(text, key)}")
    return shown


def words_of(layer: Layer) -> list[str]:
    """Returns the words for settings that were given in Python."""
    return [f"{key}={as_typed(given.value)}" for key, given in layer.items()]


def _at(tree: Any, key: str) -> Any:
    for name in key.split("."):
        tree = tree.get(name) if isinstance(tree, Mapping) else None
    return tree


def _launcher_words() -> list[str]:
    """Returns the launcher's command up to the settings, or nothing if it launched some script, or there is none."""
    if "LOCAL_RANK" not in os.environ and launcher.parent_id() is None:
        return []
    with suppress(psutil.Error):
        whole, own = psutil.Process(os.getppid()).cmdline(), sys.argv[1:]
        head = whole[: len(whole) - len(own)]
        if len(head) > 2 and whole == head + own and head[-1] == "accel_train":
            program, *flags = head if head[1].startswith("-") else head[1:]  # a script comes after its interpreter
            return [Path(program).name, *map(redacted, flags)]
    return []

"""What the commands share."""

import json
from collections.abc import Callable
from typing import Any

import click


def command_with_settings(function: Callable[..., None], usage: str = "SETTINGS") -> click.Command:
    """A command whose other words are settings, in either form: `key=value` or `--key=value`."""
    command = click.command(context_settings={"ignore_unknown_options": True})(function)
    command.params.append(click.Argument(["words"], nargs=-1, type=click.UNPROCESSED, metavar=usage))
    return command


def print_json(value: Any) -> None:
    """One line. Non-ASCII text is escaped, since some readers also split lines at U+2028 and U+0085."""
    print(json.dumps(value))


def import_transformers() -> None:
    """Commands call this only once their settings are checked, since it takes seconds."""
    from accel_train.models.loading import silence_transformers

    silence_transformers()

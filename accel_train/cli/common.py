"""What the commands share."""

import json
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import click

from accel_train.errors import explained
from accel_train.garbage import rarely_collected


def command_with_settings(function: Callable[..., None], usage: str = "SETTINGS") -> click.Command:
    """A command whose other words are settings, in either form: `key=value` or `--key=value`."""
    command = click.command(context_settings={"ignore_unknown_options": True})(function)
    command.params.append(click.Argument(["words"], nargs=-1, type=click.UNPROCESSED, metavar=usage))
    return command


def output_option(*names: str, **options: Any) -> Callable[[Any], Any]:
    """An option that names a file to write. Its folder is made at once, so that no work is done in vain."""

    def make_folder(_context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
        if path and not path.exists():
            with explained(f"{option.opts[-1]} {path} cannot be written", "Give another place."):
                path.parent.mkdir(parents=True, exist_ok=True)
                TemporaryFile(dir=path.parent).close()
        return path

    file = click.Path(dir_okay=False, writable=True, path_type=Path)
    return click.option(*names, type=file, callback=make_folder, **options)


def print_json(value: Any) -> None:
    """One line. Non-ASCII text is escaped, since some readers also split lines at U+2028 and U+0085."""
    print(json.dumps(value))


def import_transformers() -> None:
    """Commands call this only once their settings are checked, since it takes seconds."""
    with rarely_collected():
        from accel_train.models.loading import silence_transformers
    silence_transformers()

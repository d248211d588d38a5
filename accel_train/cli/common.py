"""Gives the commands their shared arguments, and keeps the files that they write from replacing their inputs."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from glob import iglob
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import click

from accel_train.config.keys import read_value
from accel_train.config.privacy import DATA_KEYS, lost_secrets
from accel_train.config.recipes import read_words
from accel_train.console import warn
from accel_train.errors import UserError, explained
from accel_train.files import expanded, is_stream
from accel_train.gc_tuning import reduced_gc
from accel_train.inference.saved_model import SavedModel
from accel_train.runs.folder import RunFolder

_MODELS = ("RUN", "model.name", "tokenizer.name")

checkpoint_option = click.option("--checkpoint", metavar="best|last|STEP", help="Other weights than the final ones.")


def command_with_settings(function: Callable[..., None], usage: str = "SETTINGS") -> click.Command:
    """Makes a command whose other words are settings, in either form: `key=value` or `--key=value`."""
    command = click.command(context_settings={"ignore_unknown_options": True})(function)
    command.params.append(click.Argument(["words"], nargs=-1, type=click.UNPROCESSED, metavar=usage))
    return command


def output_option(*names: str, suffixes: Sequence[str], **options: Any) -> Callable[[Any], Any]:
    """Makes an option that names a file for `write_output`. It is checked at once, so that no work is done in vain."""

    def check(_context: click.Context, option: click.Parameter, typed: str | None) -> Path | None:
        return None if typed is None else _checked_output(option.opts[-1], typed, suffixes)

    return click.option(*names, type=click.Path(dir_okay=False, writable=True), callback=check, **options)


def refuse_overwriting(option: str, output: Path, words: Sequence[str], settings: Mapping[str, Any]) -> None:
    """Refuses an output that is an input: a file, or one in a folder or pattern, that the words or settings name."""
    typed = {key: read_value(given.value, list[str]) for key, given in read_words(words)[0].items()}
    for key, name in [*_texts(typed), *_texts(settings)]:
        if not is_stream(output) and _reads(key, name, output):
            raise UserError(f"{option} {output} would change an input, {key}={name}. Give another place.")


def noting_secrets(saved: SavedModel) -> SavedModel:
    """Warns of secrets that were not saved, which only the task may need. Data that lost one is refused when read."""
    for key in sorted(lost_secrets(saved.settings).keys() - set(DATA_KEYS)):
        warn(f"{key} was saved without its secret. If the model needs that, add {key}=…")
    return saved


def print_json(value: Any) -> None:
    """Prints one line. Non-ASCII text is escaped, since some readers also split lines at U+2028 and U+0085."""
    print(json.dumps(value))


def import_transformers() -> None:
    """Imports Transformers and relays its warnings. That takes seconds, so commands check their settings first."""
    with reduced_gc():
        from accel_train.models.transformers_log import relay_warnings
    relay_warnings()


def _checked_output(option: str, typed: str, suffixes: Sequence[str]) -> Path:
    path = expanded(typed)
    if "://" in typed:
        raise UserError(f"{option} writes a file on a disk, and was given a URL. Give a path, and upload the file.")
    if is_stream(path):
        return path
    if path.suffix[1:2].isalpha() and path.suffix.lower() not in suffixes:  # `lr0.001` names no format
        raise UserError(f"{option} {path} would not hold what its name says. End the name in {' or '.join(suffixes)}.")
    target = path.resolve()
    if run := next((folder for folder in target.parents if RunFolder(folder).owns(target)), None):
        raise UserError(f"{option} {path} is among the files of the run in {run}. Give another place.")
    with explained(f"{option} {path} cannot be written", "Give another place."):
        target.parent.mkdir(parents=True, exist_ok=True)
        TemporaryFile(dir=target.parent).close()
    return path


def _texts(value: object, key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each string among nested settings, with its dotted key."""
    if isinstance(value, str):
        yield key, value
    elif isinstance(value, Mapping):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}" if key else name)
    elif isinstance(value, Iterable):
        for item in value:
            yield from _texts(item, key)


def _reads(key: str, name: str, output: Path) -> bool:
    """Returns whether the setting reads `output`. Among the data even a new file counts: the next command reads it."""
    source = expanded(name.removeprefix("file://"))
    if os.path.isfile(source):  # noqa: PTH113  # `Path.is_file` would raise for a text too long to be a name
        return output.exists() and output.samefile(source)
    if key in _MODELS:  # no file of a model is JSON lines, so earlier predictions beside it may be replaced
        return output.exists() and output.suffix != ".jsonl" and output.parent.resolve() == source.resolve()
    if key not in DATA_KEYS or "://" in name.removeprefix("file://"):
        return False
    if output.parent.resolve() == source.resolve() or output.absolute().match(str(source.absolute())):
        return True
    matches = [source] if source.exists() else map(Path, iglob(str(source), recursive=True))  # noqa: PTH207
    files = (file for match in matches for file in (match, *match.rglob("*")))
    return output.exists() and any(file.is_file() and file.samefile(output) for file in files)

"""The command that looks after the cache."""

import time
from datetime import datetime
from pathlib import Path

import click
from rich.filesize import decimal

from accel_train.cli.common import command_with_settings
from accel_train.config.data import DataSettings
from accel_train.config.recipes import read_words
from accel_train.config.resolving import resolve
from accel_train.console import printable, say
from accel_train.data.store import Entry, entries
from accel_train.errors import UserError

_ACTIONS = ("list", "clear")


@command_with_settings
@click.option("--older-than", type=click.FloatRange(0), metavar="DAYS", help="Only what has been unused for this long.")
def cache(words: tuple[str, ...], older_than: float | None) -> None:
    """List what is cached or, as `cache clear`, remove it.

    SETTINGS say which cache, if it is not the default one: data.cache_dir=FOLDER, or a recipe that sets that.
    """
    action, words = (words[0], words[1:]) if words and words[0] in _ACTIONS else ("list", words)
    folder = _cache_folder(words)
    found = sorted(entries(folder), key=lambda entry: entry.last_use)
    if older_than is not None:
        found = [entry for entry in found if time.time() - entry.last_use > older_than * 86_400]
    if action == "list":
        for entry in found:
            print(_line(entry))
        say(f"{_total(found)} in {folder}")
        return
    try:
        removed = [entry for entry in found if entry.remove()]
    except PermissionError as error:
        raise UserError(f"{error.filename} cannot be removed: {error.strerror}. Ask its owner to clear it.") from None
    print(printable(f"Removed {_total(removed)} from {folder}"))
    if len(removed) < len(found):
        say(f"Kept, as still being built: {len(found) - len(removed)}")


def _cache_folder(words: tuple[str, ...]) -> Path:
    typed, problems = read_words(words)
    if "recipe" in typed:
        return resolve(words, demo_by_default=False).settings.data.cache
    if problems or typed.keys() - {"data.cache_dir"}:
        raise UserError(f"cache {' '.join(words)}: give list or clear, and then data.cache_dir=FOLDER or recipe=NAME.")
    return DataSettings(cache_dir=typed["data.cache_dir"].value if typed else None).cache


def _line(entry: Entry) -> str:
    used = datetime.fromtimestamp(entry.last_use)
    origin = printable(entry.origin) + ("" if entry.is_whole else ", unfinished")
    return f"{entry.kind:<10}  {decimal(entry.size):>9}  {used:%Y-%m-%d %H:%M}  {origin}"


def _total(found: list[Entry]) -> str:
    return f"{len(found):,} {'entry' if len(found) == 1 else 'entries'}, {decimal(sum(each.size for each in found))},"


COMMANDS = [cache]

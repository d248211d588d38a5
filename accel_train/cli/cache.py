"""Defines the command that lists and clears the cache."""

import time
from collections.abc import Iterable
from datetime import datetime
from functools import partial
from pathlib import Path

import click
from rich.filesize import decimal

from accel_train.cli.common import command_with_settings
from accel_train.config.merging import merge
from accel_train.config.recipes import RawValue, read_recipe, read_words, value_of
from accel_train.config.resolving import import_plugins
from accel_train.config.settings import DataSettings, local_folder
from accel_train.console import counted, printable, say
from accel_train.data.cache_folder import CacheEntry, list_entries
from accel_train.errors import UserError, explained

_ACTIONS = ("list", "clear")
_IN_PARTS = ("shards", "surveys", "digests", "downloads")


class _Days(click.FloatRange):
    name = "number of days"


@partial(command_with_settings, usage="[list|clear] [SETTINGS]")
@click.option("--older-than", type=_Days(0), metavar="DAYS", help="Only what has been unused for this long.")
def cache(words: tuple[str, ...], older_than: float | None) -> None:
    """List what is cached or, as `cache clear`, remove it.

    SETTINGS say which cache, if it is not the default one: data.cache_dir=FOLDER, or a recipe that sets that.
    They choose none of its entries.
    """
    action, words = (words[0], words[1:]) if words and "=" not in words[0] else ("list", words)
    if action not in _ACTIONS:
        raise UserError(f"`cache {action}` is not a command. Give list or clear.")
    folder = _cache_folder(words)
    found = sorted(list_entries(folder), key=lambda entry: entry.last_use)
    if older_than is not None:
        found = [entry for entry in found if time.time() - entry.last_use > older_than * 86_400]
    if action == "list":
        for group in _grouped(found):
            print(_line(group))
        say(f"{_total(found)} in {folder}")
        return
    try:
        kept = {entry for entry in found if not entry.remove()}
    except OSError as error:
        raise UserError(f"{error.filename} cannot be removed: {error.strerror}. Ask its owner to clear it.") from None
    print(printable(f"Removed {_total([entry for entry in found if entry not in kept])} from {folder}"))
    for reason, is_held in [("still being built", False), ("a run is reading them", True)]:
        if count := len(_grouped(entry for entry in kept if entry.is_held == is_held)):
            say(f"Kept, as {reason}: {count}")


def _cache_folder(words: tuple[str, ...]) -> Path:
    typed, problems = read_words(words)
    recipe = typed.pop("recipe", RawValue(None)).value
    useful = ("data.cache_dir", "plugins") if recipe else ("data.cache_dir",)
    problems += [f"{key} has no effect: only --older-than chooses entries." for key in typed if key not in useful]
    if problems:
        raise UserError(*problems, "Give list or clear, and then data.cache_dir=FOLDER or recipe=NAME.")
    if recipe:
        typed = import_plugins(typed)
        typed = merge(read_recipe(recipe, with_plugins="plugins" not in typed), typed, demo_by_default=False)
    folder = value_of(typed, "data.cache_dir")
    with explained(f"data.cache_dir={folder} cannot be a cache", "Give another."):
        return DataSettings.model_construct(cache_dir=local_folder(str(folder or ""))).cache


def _grouped(entries: Iterable[CacheEntry]) -> list[list[CacheEntry]]:
    """A corpus may have a million shards, so those of one origin count as one entry."""
    groups: dict[object, list[CacheEntry]] = {}
    for entry in entries:
        key = (entry.kind, entry.origin, entry.is_whole) if entry.kind in _IN_PARTS else entry.folder
        groups.setdefault(key, []).append(entry)
    return sorted(groups.values(), key=lambda group: group[-1].last_use)


def _line(group: list[CacheEntry]) -> str:
    last, size = group[-1], decimal(sum(each.size for each in group))
    origin = printable(last.origin) + ("" if last.is_whole else ", unfinished")
    parts = f", in {len(group):,} parts" if len(group) > 1 else ""
    return f"{last.kind:<10}  {size:>9}  {datetime.fromtimestamp(last.last_use):%Y-%m-%d %H:%M}  {origin}{parts}"


def _total(found: list[CacheEntry]) -> str:
    return f"{counted(len(_grouped(found)), 'entry', 'entries')}, {decimal(sum(each.size for each in found))},"


COMMANDS = [cache]

"""Turns a command line into checked settings, reporting every mistake at once."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from accel_train.config.merging import merge, unraised_rate, with_choices_marked
from accel_train.config.plugins import import_installed, import_listed, locate_plugins
from accel_train.config.recipes import Layer, RawValue, Recipe, read_recipe, read_words
from accel_train.config.scaling import Scale
from accel_train.config.settings import Settings
from accel_train.config.validation import SettingsValidator
from accel_train.console import warn
from accel_train.errors import UserError
from accel_train.registry import RECIPES


@dataclass(frozen=True)
class RunRequest:
    """This is what the user asked for: the checked settings, and where they came from."""

    settings: Settings
    recipe: str
    typed: frozenset[str]
    """These are the keys that were given on the command line."""
    for_pretrained: str | None = None
    """This is the recipe that this one recommends for a pretrained model."""
    saved_in_stage: str | None = None
    unraised_rate: float | None = None
    """This is the default `optimizer.lr` as it was before it was raised for LoRA."""
    scale: Scale | None = None
    """This gave the sizes that follow from `model.depth`."""
    command: str | None = None
    """This would ask for the same from a shell. It holds no secret."""
    sweep: str | None = None
    """This is the goal of the sweep that asks for the run, if one does."""
    asked_at: float = field(default_factory=time.monotonic, compare=False)


def resolve(words: Sequence[str], *, demo_by_default: bool = True) -> RunRequest:
    typed, problems = read_words(words)
    return resolve_layer(typed.pop("recipe", RawValue(None)).value, typed, problems, demo_by_default=demo_by_default)


def resolve_layer(name: str | None, typed: Layer, problems: list[str], *, demo_by_default: bool = True) -> RunRequest:
    """Resolves the recipe `name` under the typed settings. `problems` are those found in reading the latter."""
    try:
        typed = import_plugins(typed)
        if not name:
            raise UserError(f"No recipe is given. Add recipe=NAME, one of {', '.join(RECIPES.names())}.")
        recipe = read_recipe(name, with_plugins="plugins" not in typed)
    except UserError as error:
        raise UserError(*problems, *error.problems) from error.__cause__

    merged = merge(recipe, typed, demo_by_default=demo_by_default)
    if scale := Scale.of(merged):
        merged |= scale.settings(merged)
    checker = SettingsValidator(merged, _plugin_advice(recipe, merged))
    settings = checker.settings()
    if problems or checker.problems:
        raise UserError(*problems, *checker.problems)
    assert settings is not None
    settings = with_choices_marked(settings, merged)
    generation = settings.generation
    for idle in generation.model_fields_set - generation.in_effect().keys():
        if f"generation.{idle}" in typed:
            mode = "sampling" if generation.do_sample else "greedy search" if generation.beams == 1 else "beam search"
            warn(f"generation.{idle} has no effect on {mode}, which generation.do_sample and num_beams now select.")
    called = name if name in RECIPES.names() else recipe.name
    rate = unraised_rate(recipe, typed, demo_by_default=demo_by_default)
    return RunRequest(settings, called, frozenset(typed), recipe.for_pretrained, recipe.saved_in_stage, rate, scale)


def import_plugins(typed: Layer) -> Layer:
    """Imports the installed plugins and the typed ones. Returns `typed` with the whole paths of the latter."""
    import_installed()
    if "plugins" not in typed:
        return typed
    import_listed(plugins := locate_plugins(typed["plugins"].value, Path()))
    return typed | {"plugins": RawValue(plugins)}


def _plugin_advice(recipe: Recipe, merged: Layer) -> str:
    """Returns advice for a name that nothing has registered."""
    imported = merged.get("plugins", RawValue([])).value
    listed = [plugin for layer in recipe.layers for plugin in layer.get("plugins", RawValue([])).value]
    if set(listed) <= set(imported):
        return "If it is a plugin's, install that or add plugins=[FILE.py]."
    word = shlex.quote(f"plugins=[{','.join(dict.fromkeys([*listed, *imported]))}]")
    return f"It may come from plugins that the file lists, which were not imported. If you trust them, add {word}"

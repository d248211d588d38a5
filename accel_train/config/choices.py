"""Tells the `generation.*` that the user chose from those that are only a default or a shipped recipe's."""

from typing import Any

from accel_train.config.generation import GenerationSettings
from accel_train.config.merging import merge
from accel_train.config.recipes import Layer, read_recipe, value_of
from accel_train.config.settings import Settings
from accel_train.files import shipped


def with_choices_marked(settings: Settings, merged: Layer) -> Settings:
    """Returns `settings` with only the user's own choices in `generation.model_fields_set`.

    A file that lists every option, as `accel-train config` and a run write them, chooses those that it changes.
    """
    values = settings.generation.model_dump()
    given = {name: each for name in values if (each := merged.get(f"generation.{name}"))}
    chosen = {name for name, each in given.items() if not each.is_shipped}
    if chosen == values.keys():
        usual = _usual_for(settings.task.name, demo=settings.demo)
        chosen = {name for name in chosen if not given[name].place or values[name] != usual[name]}
    return settings.model_copy(update={"generation": GenerationSettings.model_construct(chosen, **values)})


def _usual_for(task: str, *, demo: bool) -> dict[str, Any]:
    """The options that a task's shipped recipe decodes with, or else the defaults."""
    layers = (merge(read_recipe(name), {}, demo_by_default=demo) for name in shipped("recipes"))
    layer = next((each for each in layers if value_of(each, "task.name") == task), {})
    given = {key.removeprefix("generation."): layer[key].value for key in layer if key.startswith("generation.")}
    return GenerationSettings(**given).model_dump()

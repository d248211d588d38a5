"""Lays one source of settings over another, with the rules for keys that displace each other."""

from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter, ValidationError

from accel_train.config.keys import FAMILIES, family_member
from accel_train.config.recipes import Layer, RawValue, Recipe, read_recipe, value_of
from accel_train.config.settings import GenerationSettings, Settings
from accel_train.files import shipped
from accel_train.registry import TASKS

LENGTH_KEYS = ("train.steps", "train.epochs", "train.tokens")
EXCLUSIVE_KEYS = [LENGTH_KEYS, ("model.name", "model.type")]
_HIGHEST_LORA_RATE = Decimal("1e-3")


def merge(recipe: Recipe, typed: Layer, *, demo_by_default: bool) -> Layer:
    """Stacks the recipe, then its demo section if that applies, then the command line."""
    merged = _layered(recipe, typed, demo_by_default)
    if (rate := _unchosen_lora_rate(merged)) is not None:  # LoRA's best is about ten times as high, at any rank
        merged["optimizer.lr"] = RawValue(str(max(rate, min(10 * rate, _HIGHEST_LORA_RATE))))
    # What is typed holds in every stage, unless it is also typed for that stage.
    staged = [key for key in merged if key.startswith("stages.") and key not in typed]
    return merged | {key: typed[plain] for key in staged if (plain := key.split(".", 2)[-1]) in typed}


def unraised_rate(recipe: Recipe, typed: Layer, *, demo_by_default: bool) -> float | None:
    """Returns the rate before `merge` raises it for LoRA, or None if it is not raised."""
    rate = _unchosen_lora_rate(_layered(recipe, typed, demo_by_default))
    return None if rate is None else float(rate)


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


def _layered(recipe: Recipe, typed: Layer, demo_by_default: bool) -> Layer:
    undemoed = _stack([*recipe.layers, typed])
    if value_of(undemoed, "demo") is None:
        demo = demo_by_default and value_of(undemoed, "data.train") is None
        typed = {**typed, "demo": RawValue(demo)}
    else:
        demo = _truth(undemoed, "demo") is True
    demo_layers = recipe.demo if demo else []
    if value_of(typed, "model.name") is not None:  # the demo's shape, vocabulary and rate suit only its own model
        own = ("model.", "tokenizer.", "optimizer.")
        demo_layers = [{key: layer[key] for key in layer if not key.startswith(own)} for layer in demo_layers]
    return _stack([*recipe.layers, *demo_layers, typed])


def _unchosen_lora_rate(merged: Layer) -> Decimal | None:
    """Returns a LoRA run's rate if it is a shipped recipe's or the default, which are meant for all the weights."""
    rate = merged.get("optimizer.lr")
    is_ours = rate is None or rate.is_shipped
    optimizer = family_member("optimizer", value_of(merged, "optimizer.name"))
    if value_of(merged, "model.lora.rank") in (None, "0") or not is_ours or optimizer is None:
        return None
    value = rate.value if rate else optimizer.model_fields["lr"].default
    return Decimal(str(value)) if isinstance(value, str | float) else None  # a plugin's optimizer may have no default


def _stack(layers: list[Layer]) -> Layer:
    merged: Layer = {}
    for layer in layers:
        for key in _displaced(merged, layer):
            merged.pop(key, None)
        merged |= layer
    return merged


def _displaced(merged: Layer, layer: Layer) -> list[str]:
    """Returns the keys of `merged` that go back to their defaults when `layer` is laid over it."""
    keys: list[str] = []
    for group in EXCLUSIVE_KEYS:
        if any(value_of(layer, key) is not None for key in group):
            keys += group
    if value_of(layer, "model.name") is not None:
        keys += ["model.pretrained", "model.revision"]
        if _truth(layer, "model.pretrained") is not False:
            keys += ["tokenizer.name", "tokenizer.vocab_size", "model.depth", "model.aspect_ratio", "model.init"]
    if "task.name" in layer and not _extends(value_of(layer, "task.name"), value_of(merged, "task.name")):
        keys.append("data.stratify")  # another task need have no classes
    for key in layer:  # `stages=null` takes every stage with it, and `stages.a.share=1` undoes that
        keys += [old for old in merged if old.startswith(f"{key}.") or key.startswith(f"{old}.")]
    for family in FAMILIES:
        keys += _foreign_options(family, merged, layer)
    return keys


def _extends(task: Any, base: Any) -> bool:
    known = TASKS.names()
    return task == base or (task in known and base in known and issubclass(TASKS[task], TASKS[base]))


def _foreign_options(family: str, merged: Layer, layer: Layer) -> list[str]:
    """If `layer` picks another optimizer, say, returns the old one's options that the new lacks or types otherwise."""
    if f"{family}.name" not in layer:
        return []
    old, new = (family_member(family, value_of(each, f"{family}.name")) for each in (merged, layer))
    if old is None or new is None:
        return []
    return [
        f"{family}.{name}"
        for name, field in old.model_fields.items()
        if name not in new.model_fields or new.model_fields[name].annotation != field.annotation
    ]


def _truth(layer: Layer, key: str) -> bool | None:
    """Reads a boolean as the settings will. Returns None if it is absent or wrong, which validation reports."""
    try:
        return TypeAdapter(bool).validate_python(value_of(layer, key))
    except ValidationError:
        return None


def _usual_for(task: str, *, demo: bool) -> dict[str, Any]:
    """Returns the options that a task's shipped recipe decodes with, or else the defaults."""
    layers = (merge(read_recipe(name), {}, demo_by_default=demo) for name in shipped("recipes"))
    layer = next((each for each in layers if value_of(each, "task.name") == task), {})
    given = {key.removeprefix("generation."): layer[key].value for key in layer if key.startswith("generation.")}
    return GenerationSettings(**given).model_dump()

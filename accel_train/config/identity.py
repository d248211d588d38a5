"""What makes two runs the same run, and how settings are saved."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import yaml
from pydantic_core import to_jsonable_python

from accel_train.config.keys import FAMILIES
from accel_train.config.privacy import with_folders_marked
from accel_train.config.section import INCIDENTAL, Section
from accel_train.config.settings import Settings
from accel_train.files import fingerprint

Identity = dict[str, Any]


def changed_values(settings: Settings, *, incidental: bool) -> dict[str, Any]:
    """The settings that differ from their defaults, by dotted key."""
    return dict(_changed(settings, "", incidental))


def identify(settings: Settings, digests: Mapping[str, Sequence[str]]) -> Identity:
    """The settings that change the result, with `digests` of the data's content in place of its paths.

    Defaults are left out, so that a run keeps its identity when a later version adds a setting.
    """
    identity = changed_values(settings, incidental=False)
    identity |= {f"{family}.name": getattr(settings, family).name for family in FAMILIES}  # each its class's default
    identity |= {key: identity[key].removeprefix("./") for key in ("model.name", "tokenizer.name") if key in identity}
    if len(settings.stages) > 1:
        identity["stages"] = list(settings.stages)
    if best := settings.checkpoint.best:  # scores from before a resume must compare with those after it
        scoring = ("eval.max_examples", *(() if best.endswith("loss") else ("eval.generate_examples", "generation.")))
        scoring += ("eval.every",) if settings.train.early_stopping else ()
        identity |= {
            key: value for key, value in changed_values(settings, incidental=True).items() if key.startswith(scoring)
        }
    return identity | {key: fingerprint(list(each)) for key, each in digests.items() if each}


def differences(saved: Identity, given: Identity) -> list[str]:
    def describe(key: str) -> str:
        if key in ("data.train", "data.validation"):
            return f"{key} has other content"
        return f"{key} was {saved.get(key, 'the default')} and is now {given.get(key, 'the default')}"

    return [describe(key) for key in sorted(saved | given) if saved.get(key) != given.get(key)]


def as_recipe(settings: Settings, *, saved_in_stage: str | None = None) -> str:
    """YAML that `recipe=` reads back as these settings, less where the run is put. Beside weights, it has a stage."""
    more = {}
    if saved_in_stage is not None:  # weights travel, and may be exported from anywhere
        settings, more = with_folders_marked(settings), {"saved_in_stage": saved_in_stage}
    values = settings.model_dump(mode="json", exclude={"name", "output_dir", "resume"})
    values["stages"] = {
        name: {key: value for key, value in stage.items() if value != {}} for name, stage in values["stages"].items()
    }
    return yaml.safe_dump(values | more, sort_keys=False, allow_unicode=True)


def _changed(value: Any, key: str, incidental: bool) -> Iterator[tuple[str, Any]]:
    prefix = f"{key}." if key else ""
    if isinstance(value, Section):
        for name, field in type(value).model_fields.items():
            if (incidental or INCIDENTAL not in field.metadata) and getattr(value, name) != field.default:
                yield from _changed(getattr(value, name), prefix + name, incidental)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _changed(item, prefix + name, incidental)
    else:
        yield key, to_jsonable_python(value)

"""Decides what makes two runs the same run, and writes settings out as a recipe."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any

import yaml
from pydantic import AfterValidator
from pydantic_core import to_jsonable_python

from accel_train.config.keys import FAMILIES
from accel_train.config.privacy import DATA_KEYS, MODEL_KEYS, with_folders_marked, without_secrets
from accel_train.config.settings import INCIDENTAL, Section, Settings
from accel_train.files import fingerprint
from accel_train.registry import TASKS
from accel_train.urls import bare, is_redacted, is_url, lasting_query

Identity = Annotated[dict[str, Any], AfterValidator(without_secrets)]
"""An identity holds no secret, even when it is read from a checkpoint that did."""
DIGEST = "#digest"
"""A key with this suffix holds a digest of what the value names. If two identities have one, only it is compared."""
PLUGIN_TASK = "plugin_task"
"""Beside weights, this key names the task if it was a plugin's, so that no built-in namesake is taken for it."""
_FROM_PLUGINS = "plugins"
_WITH_WEIGHTS = ("model.name", "distill.teacher")


def changed_values(settings: Settings, *, incidental: bool) -> dict[str, Any]:
    """Returns the settings that differ from their defaults, by dotted key."""
    return dict(_changed(settings, "", incidental))


def identify(settings: Settings, digests: Mapping[str, Sequence[str]]) -> Identity:
    """Returns the settings that change the result, with `digests` of the data's content in place of its paths.

    Defaults are left out, so that a run keeps its identity when a later version adds a setting.
    """
    identity = changed_values(settings, incidental=False)
    identity |= {f"{family}.name": getattr(settings, family).name for family in FAMILIES}  # each its class's default
    identity |= {key: identity[key].removeprefix("./") for key in MODEL_KEYS if key in identity}
    if len(settings.stages) > 1:
        identity["stages"] = list(settings.stages)
    if best := settings.checkpoint.best:  # scores from before a resume must compare with those after it
        is_loss = best.endswith(("loss", "bits_per_byte"))
        scoring = ("eval.max_examples", *(() if is_loss else ("eval.generate_examples", "generation.")))
        scoring += ("eval.every",) if settings.train.early_stopping else ()
        identity |= {
            key: value for key, value in changed_values(settings, incidental=True).items() if key.startswith(scoring)
        }
    identity[_FROM_PLUGINS] = [name for name in FAMILIES if FAMILIES[name].plugin_of(getattr(settings, name).name)]
    contents = {key: fingerprint(list(each)) for key, each in digests.items() if each}
    return without_secrets(identity) | _query_digests(identity) | contents


def short_hash(identity: Identity) -> str:
    """Returns the hash that ends a run's default name."""
    counted = {key: value for key, value in identity.items() if key + DIGEST not in identity and key != _FROM_PLUGINS}
    return fingerprint(counted | ({_FROM_PLUGINS: each} if (each := identity.get(_FROM_PLUGINS)) else {}))[:8]


def differences(saved: Identity, given: Identity) -> list[str]:
    """Describes each difference. A digest on one side only is none: the base may be gone, or the run be older."""
    saved, given = without_secrets(saved), without_secrets(given)
    one_sided = {key for key in saved.keys() ^ given.keys() if key.endswith(DIGEST) or key == _FROM_PLUGINS}
    digested = {key.removesuffix(DIGEST) for key in saved.keys() & given.keys() if key.endswith(DIGEST)}

    def describe(key: str) -> str:
        if key == _FROM_PLUGINS:
            before, now = (" and ".join(each[key]) or "nothing" for each in (saved, given))
            return f"plugins gave its {before} and now give {now}" if saved[key] else f"plugins now give its {now}"
        name = key.removesuffix(DIGEST)
        if key in DATA_KEYS or (key != name and saved.get(name) == given.get(name)):
            other = "now has other weights, config or tokenizer" if name in _WITH_WEIGHTS else "has other content"
            return f"{name} {other}"
        return f"{name} was {saved.get(name, 'the default')} and is now {given.get(name, 'the default')}"

    compared = (saved.keys() | given.keys()) - one_sided - digested
    return [describe(key) for key in sorted(compared) if saved.get(key) != given.get(key)]


def as_recipe(settings: Settings, *, saved_in_stage: str | None = None) -> str:
    """Returns YAML that `recipe=` reads back as these settings, less their secrets, notes and the run's place.

    Beside weights, it has a stage.
    """
    more = {}
    if saved_in_stage is not None:  # weights travel, and may be exported from anywhere
        settings, more = with_folders_marked(settings), {"saved_in_stage": saved_in_stage}
        more |= {PLUGIN_TASK: settings.task.name} if TASKS.plugin_of(settings.task.name) else {}
    values = without_secrets(settings.model_dump(mode="json", exclude={"name", "notes", "output_dir", "resume"}))
    values["stages"] = {
        name: {key: value for key, value in stage.items() if value != {}} for name, stage in values["stages"].items()
    }
    return yaml.safe_dump(values | more, sort_keys=False, allow_unicode=True)


def _query_digests(identity: Identity) -> Identity:
    """Digests the URLs' queries, since a query is hidden whole and yet a part of it may choose the result."""
    return {
        key + DIGEST: fingerprint([bare(value), lasting_query(value)])
        for key, value in identity.items()
        if isinstance(value, str) and is_url(value) and is_redacted(without_secrets(value))
    }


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

"""Settings that are valid one by one, and wrong together."""

from collections.abc import Iterator
from operator import attrgetter

from accel_train.config.identity import changed_values
from accel_train.config.merging import RIVALS
from accel_train.config.settings import Settings
from accel_train.errors import suggest
from accel_train.registry import CALLBACKS, TASKS


def conflicts(settings: Settings, mistaken: set[str]) -> Iterator[str]:
    """The problems. Keys in `mistaken` have been reported already, and stand at their defaults."""
    model = settings.model
    for keys in RIVALS:
        values = attrgetter(*keys)(settings)
        if None not in values:
            yield f"{keys[0]}={values[0]} and {keys[1]}={values[1]} are both given. Give one of them."
        elif values == (None, None) and mistaken.isdisjoint(keys):
            yield f"Neither {keys[0]} nor {keys[1]} is given. Give one of them."
    if model.type and model.pretrained:
        yield f"model.type={model.type} has no pretrained weights. Add model.pretrained=false, or give model.name."
    if model.type and not (settings.tokenizer.name or settings.tokenizer.vocab_size):
        yield f"model.type={model.type} comes with no vocabulary. Give tokenizer.name or tokenizer.vocab_size."
    if model.name and model.pretrained and settings.tokenizer.vocab_size:
        yield (
            f"tokenizer.vocab_size={settings.tokenizer.vocab_size} trains a new tokenizer, which the pretrained "
            f"weights of {model.name} cannot read. Add tokenizer.vocab_size=null or model.pretrained=false."
        )
    if settings.schedule.min_lr > settings.optimizer.lr and "optimizer.lr" not in mistaken:
        yield f"schedule.min_lr={settings.schedule.min_lr} is above the peak, optimizer.lr. Lower it."
    yield from _stage_conflicts(settings)
    yield from _early_stopping_conflicts(settings)
    yield from _unknown_callbacks(settings)
    yield from _unread(settings)


def _stage_conflicts(settings: Settings) -> Iterator[str]:
    shares = {name: stage.share for name, stage in settings.stages.items() if stage.share != 0}
    if settings.stages and not shares:
        yield "Every stage has share 0. Give one of them a share, or add stages=null."
    earlier = dict(list(shares.items())[:-1])
    for name in (name for name, share in earlier.items() if share is None):
        yield f"stages.{name}.share is missing. Only the last stage may leave it out, and takes the rest."
    if sum(share or 0 for share in earlier.values()) > 1 + 1e-9:
        listed = ", ".join(f"stages.{name}.share={share}" for name, share in earlier.items())
        yield f"{listed} add up to more than 1. Lower one of them."


def _early_stopping_conflicts(settings: Settings) -> Iterator[str]:
    if settings.train.early_stopping is None:
        return
    given = f"train.early_stopping={settings.train.early_stopping}"
    if settings.checkpoint.best is None:
        yield f"{given} needs a metric to watch. Add checkpoint.best=eval/loss, or another."
    if not (settings.data.validation or settings.data.validation_fraction):
        yield f"{given} needs validation, and there is none. Give data.validation or data.validation_fraction."
    if settings.eval.every == 0:
        yield f"{given} counts validations, and eval.every=0 has one only at the end. Give eval.every in steps."


def _unknown_callbacks(settings: Settings) -> Iterator[str]:
    trackers = [name for name in settings.log.trackers if name != "auto"]
    for key, kind, names in [("log.trackers", "tracker", trackers), ("callbacks", "callback", settings.callbacks)]:
        for name in names:
            if name not in CALLBACKS.names():
                yield f"{key}={name}: there is no such {kind}. {suggest(name, CALLBACKS.names())}"


def _unread(settings: Settings) -> Iterator[str]:
    task = TASKS[settings.task.name]
    for key, value in changed_values(settings, incidental=True).items():
        if not task.reads(key.split(".", 2)[2] if key.startswith("stages.") else key):
            fields = (f"{column.name}_field" for column in task.schema)
            columns = " and ".join(f"data.{name}" for name in fields if hasattr(settings.data, name))
            remedy = f"It reads {columns}." if key.endswith("_field") else "Remove it."
            yield f"{key}={value}: the task {settings.task.name} has no use for this setting. {remedy}"

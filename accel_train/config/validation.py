"""Validates merged settings, one by one and together, and words each mistake."""

from collections.abc import Iterator
from functools import cache
from operator import attrgetter
from typing import Any

from pydantic import ValidationError, create_model

from accel_train.config.identity import PLUGIN_TASK, changed_values
from accel_train.config.keys import FAMILIES, family_member, key_types, kinds_of, nested, read_value
from accel_train.config.merging import EXCLUSIVE_KEYS
from accel_train.config.privacy import without_secrets
from accel_train.config.recipes import Layer, value_of
from accel_train.config.settings import WHOLE_RUN, Section, Settings, Stage
from accel_train.errors import suggest
from accel_train.registry import CALLBACKS, TASKS

STAGE_KEYS = ("data.weights", "data.max_length", "data.max_target_length", "train.batch_size")
_FROM_TRAINER = {
    "learning_rate": "optimizer.lr",
    "num_train_epochs": "train.epochs",
    "max_steps": "train.steps",
    "warmup_steps": "schedule.warmup",
    "warmup_ratio": "schedule.warmup",
    "per_device_train_batch_size": "train.batch_size, which counts over all processes",
    "gradient_accumulation_steps": "train.micro_batch_size, or train.batch_size for the whole step",
    "model_name_or_path": "model.name",
    "logging_steps": "log.every",
    "eval_steps": "eval.every",
    "save_steps": "checkpoint.every",
    "report_to": "log.trackers",
    **dict.fromkeys(["bf16", "fp16"], "train.precision"),
}
"""These are names from Transformers' `Trainer`, which no match by spelling would find."""


class SettingsValidator:
    """Builds the settings from a merged layer. A wrong key is noted and left out, so that the rest are checked too."""

    def __init__(self, layer: Layer, plugin_advice: str) -> None:
        self.problems: list[str] = []
        self._layer, self._plugin_advice = layer, plugin_advice
        self._members = {family: member for family in FAMILIES if (member := self._member(family))}
        self._types = key_types(Settings, self._members)
        self._model = _settings_type(**self._members)

    def settings(self) -> Settings | None:
        lost = tuple(f"{family}." for family in FAMILIES if family not in self._members)
        own = {key: key for key in self._layer if not key.startswith(("stages.", *lost)) and key != PLUGIN_TASK}
        values = self._read(own, self._types)
        values.setdefault("task.name", "")
        base = self._validate(self._model, values, own, empty_groups=FAMILIES)
        if base is None or lost:
            return None
        names = dict.fromkeys(key.split(".")[1] for key in self._layer if key.startswith("stages."))
        stages = {name: stage for name in names if (stage := self._stage(name, values))}
        settings = Settings.model_construct(**{**dict(base), "stages": stages})
        mistaken = {key for key in own if key not in values}
        self.problems += _conflicts(settings, mistaken)
        if settings.demo and not (settings.data.train or TASKS[settings.task.name].sample):
            self.problems.append(f"The task {settings.task.name} has no sample for a demo. Add data.train=PATH.")
        return settings

    def _member(self, family: str) -> type[Section] | None:
        key = f"{family}.name"
        name = value_of(self._layer, key)
        member = family_member(family, name)
        if member is None:
            offer = suggest(str(name), FAMILIES[family].names())
            self._note(key, f"there is no such {family}. {offer} {self._plugin_advice}")
        elif family == "task" and name == value_of(self._layer, PLUGIN_TASK) and not TASKS.plugin_of(name):
            self._note(key, f"the model was trained on a plugin's task, not the built-in one. {self._plugin_advice}")
            return None
        return member

    def _stage(self, name: str, base: dict[str, Any]) -> Stage | None:
        prefix = f"stages.{name}."
        sources = {key.removeprefix(prefix): key for key in self._layer if key.startswith(prefix)}
        if not sources:
            if self._layer[f"stages.{name}"].value is not None:
                self._note(f"stages.{name}", f"a stage is a group of settings. Did you mean {prefix}share?")
            return None
        for key in [key for key in sources if self._holds_throughout(key)]:
            self._note(sources.pop(key), f"this holds for the whole run, so a stage cannot set it. Give {key}.")
        allowed = {
            key: annotation
            for key, annotation in self._types.items()
            if key in STAGE_KEYS or (key.startswith("task.") and key != "task.name" and not self._holds_throughout(key))
        }
        values = self._read(sources, {"share": float, **allowed}, prefix)
        stage = self._validate(Stage, {"share": values.pop("share", None)}, sources)
        staged = self._validate(self._model, base | values, sources, empty_groups=FAMILIES)
        if stage is None or staged is None:
            return None
        fields = [key.split(".")[:2] for key in values]
        typed = {f"{group}.{field}": getattr(getattr(staged, group), field) for group, field in fields}
        return stage.model_copy(update=nested(typed))

    def _holds_throughout(self, key: str) -> bool:
        """Tells whether a task's option is marked `WHOLE_RUN` or is nested, as a stage replaces only plain values."""
        group, option, *_ = [*key.split("."), ""]
        field = self._members["task"].model_fields.get(option) if group == "task" else None
        return field is not None and (WHOLE_RUN in field.metadata or f"task.{option}" not in self._types)

    def _read(self, sources: dict[str, str], types: dict[str, Any], prefix: str = "") -> dict[str, Any]:
        """Returns the values of the keys that `types` knows. `sources` maps each key to its name in the layer."""
        open_ended = tuple(f"{key}." for key, annotation in types.items() if dict in kinds_of(annotation))
        values = {}
        for key, source in sources.items():
            value = self._layer[source].value
            members = [prefix + each for each in types if each.startswith(f"{key}.")]
            if key in types or key.startswith(open_ended):
                values[key] = read_value(value, types.get(key, Any))
            elif members and value is not None:
                self._note(source, f"this is a group of settings. Choose from {', '.join(members)}.")
            elif not members:
                self._note(source, f"there is no such setting. {_nearest(key, types, prefix)}")
        return values

    def _validate(self, model: Any, values: dict[str, Any], sources: dict[str, str], empty_groups: Any = ()) -> Any:
        """Builds an instance of `model` from the valid ones of `values`; the others are noted and removed."""
        while True:
            try:
                return model.model_validate({group: {} for group in empty_groups} | nested(values))
            except ValidationError as failure:
                reasons: dict[str, list[str]] = {}
                for error in failure.errors():
                    path = ".".join(map(str, error["loc"]))
                    key = next((key for key in values if f"{path}.".startswith(f"{key}.")), path)
                    reason = error["msg"].removeprefix("Value error, ").replace("Input should be", "it should be")
                    if error["type"] == "missing" and key != path:
                        reason = "it needs more values, as a,b"
                    reasons.setdefault(key, []).append(reason.split(", unable to")[0].rstrip("."))
                for key, (first, *others) in reasons.items():
                    alternatives = (each.removeprefix("it should be ") for each in others)
                    self._note(sources.get(key, key), ", or ".join([first, *alternatives]) + ".")
                if not reasons.keys() <= values.keys():
                    return None
                for key in reasons:
                    del values[key]

    def _note(self, key: str, problem: str) -> None:
        given = self._layer.get(key)
        place = f"{given.place}: " if given and given.place else ""
        value = f"={'null' if given.value is None else without_secrets(given.value, key)}" if given else ""
        self.problems.append(f"{place}{key}{value}: {problem}")


@cache
def _settings_type(**members: type[Section]) -> type[Settings]:
    fields: dict[str, Any] = {family: (member, ...) for family, member in members.items()}
    return create_model("Settings", __base__=Settings, **fields)


def _nearest(key: str, types: dict[str, Any], prefix: str) -> str:
    """Suggests a key, preferably a namesake in another group, since `lr=` and `train.lr=` are the usual slips."""
    if ours := _FROM_TRAINER.get(key.rpartition(".")[2]):
        return f"Did you mean {ours}?"
    namesakes = [prefix + each for each in types if each.rpartition(".")[2] == key.rpartition(".")[2]]
    if namesakes:
        return f"Did you mean {' or '.join(namesakes)}?"
    group = [each for each in types if each.startswith(key.rpartition(".")[0] + ".")]
    offer = suggest(prefix + key, [prefix + each for each in group or types])
    return offer if group or prefix or offer.endswith("?") else "`accel-train config` prints all that there are."


def _conflicts(settings: Settings, mistaken: set[str]) -> Iterator[str]:
    """Yields the problems between settings. Keys in `mistaken` are reported already, and stand at their defaults."""
    model = settings.model
    for keys in EXCLUSIVE_KEYS:
        given = [f"{key}={value}" for key in keys if (value := attrgetter(key)(settings)) is not None]
        if len(given) > 1:
            yield f"{' and '.join(given)} are {'both' if len(given) == 2 else 'all'} given. Give one of them."
        elif not given and mistaken.isdisjoint(keys):
            yield f"Neither {' nor '.join(keys)} is given. Give one of them."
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
    yield from _unused_settings(settings)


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


def _unused_settings(settings: Settings) -> Iterator[str]:
    task = TASKS[settings.task.name]
    for key, value in changed_values(settings, incidental=True).items():
        if not task.reads(key.split(".", 2)[2] if key.startswith("stages.") else key):
            fields = (f"{column.name}_field" for column in task.schema)
            columns = " and ".join(f"data.{name}" for name in fields if hasattr(settings.data, name))
            remedy = f"It reads {columns}." if key.endswith("_field") else "Remove it."
            yield f"{key}={value}: the task {settings.task.name} has no use for this setting. {remedy}"

"""The model card is written to be published, so it holds no secret, no file's location and no text of the data."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from accel_train.config.identity import changed_values
from accel_train.config.keys import FAMILIES
from accel_train.config.privacy import DATA_KEYS, LOCAL_KEYS, is_public_name, published, with_folders_marked
from accel_train.config.settings import Settings
from accel_train.console import counted, figure
from accel_train.errors import UserError
from accel_train.metrics.classes import is_detail
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS
from accel_train.runs.checkpoints import TrainState
from accel_train.runs.folder import SETTINGS_FILE
from accel_train.runs.integrity import CARD_FILE
from accel_train.urls import HUB_DATA

if TYPE_CHECKING:
    from accel_train.models.spec import ModelSpec

_PIPELINES = {  # Transformers 5 has none for encoder-decoders
    ModelKind.MASKED: "fill-mask",
    ModelKind.CAUSAL: "text-generation",
    ModelKind.CLASSIFIER: "text-classification",
    ModelKind.TAGGER: "token-classification",
    ModelKind.EMBEDDER: "feature-extraction",
}


def model_card(spec: ModelSpec, settings: Settings, name: str, state: TrainState, metrics: Mapping[str, float]) -> str:
    task = TASKS[settings.task.name](settings.as_saved_in(state.stage), spec.tokenizer, spec.config)
    settings, step = with_folders_marked(settings), state.step
    pipeline = None if task.model_arguments() else _PIPELINES.get(spec.kind)  # it would not pass them
    start = _plain(published("model.name", settings.model.name)) if settings.model.pretrained else "random weights"
    sections = [
        f"---\n{yaml.safe_dump(_metadata(settings, name, pipeline), sort_keys=False)}---",
        f"# {_plain(name)}",
        f"A `{spec.config.model_type}` model, trained by accel-train from {start} for {counted(step, 'step')} "
        f"on the task `{settings.task.name}`.",
        _loading(spec.kind, pipeline),
        task.usage(),
        _data(settings, validated=any(key.startswith("eval/") for key in metrics)),
        _metrics(metrics),
        _settings(settings),
    ]
    return "\n\n".join(filter(None, sections)) + "\n"


def name_in_card(folder: Path) -> str | None:
    return str(name) if (name := card_metadata(folder).get("model_name")) else None


def card_metadata(folder: Path) -> dict[str, Any]:
    """Returns the front matter of the folder's card, which is empty if there is none."""
    from huggingface_hub import metadata_load

    try:
        metadata = metadata_load(folder / CARD_FILE) if (folder / CARD_FILE).is_file() else None
    except (ValueError, yaml.YAMLError) as error:
        raise UserError(f"{folder / CARD_FILE}: its front matter cannot be read ({error}). Correct it.") from None
    return metadata or {}


def _metadata(settings: Settings, name: str, pipeline: str | None) -> dict[str, Any]:
    base = settings.model.name if settings.model.pretrained else None
    datasets = (match[1] for entry in settings.data.train if (match := HUB_DATA.fullmatch(entry)))
    metadata = {
        "model_name": name,
        "library_name": "transformers",
        "pipeline_tag": pipeline,
        "base_model": base if base and is_public_name(base) else None,
        "datasets": list(dict.fromkeys(datasets)),
        "tags": ["accel-train"],
    }
    return {key: value for key, value in metadata.items() if value}


def _loading(kind: ModelKind, pipeline: str | None) -> str:
    code = [
        f"from transformers import {kind.auto_class}, AutoTokenizer{', pipeline' if pipeline else ''}\n",
        f"model = {kind.auto_class}.from_pretrained(folder)",
        "tokenizer = AutoTokenizer.from_pretrained(folder)",
        *([f'pipe = pipeline("{pipeline}", model=model, tokenizer=tokenizer)'] if pipeline else []),
    ]
    return (
        "## How to load it\n\n`folder` is this folder, or its id on the Hub. `accel-train generate`, `eval` and "
        "`serve` take the folder too.\n\n```python\n" + "\n".join(code) + "\n```"
    )


def _data(settings: Settings, *, validated: bool) -> str:
    data = settings.data
    rows = {
        split: ", ".join(map(_plain, published(f"data.{split}", getattr(data, split))))
        for split in ("train", "validation", "test")
    }
    rows["train"] = rows["train"] or "accel-train's built-in sample"
    if validated and not data.validation:
        rows["validation"] = f"held out of the training data ({100 * data.validation_fraction:g}% or less)"
    return _table("Data", ("split", "source"), {split: row for split, row in rows.items() if row})


def _metrics(metrics: Mapping[str, float]) -> str:
    scores = {_plain(key): figure(value) for key, value in metrics.items() if value is not None and not is_detail(key)}
    return _table("Metrics", ("metric", "value"), scores) if scores else ""


def _settings(settings: Settings) -> str:
    values = {f"{family}.name": getattr(settings, family).name for family in FAMILIES}
    values |= changed_values(settings, incidental=True)
    left_out = tuple(f"{key}." for key in (*LOCAL_KEYS, *DATA_KEYS))
    # As JSON each value takes one line, so none can end the block.
    lines = "".join(
        f"{key}: {json.dumps(published(key, value), ensure_ascii=False)}\n"
        for key, value in sorted(values.items())
        if not f"{key}.".startswith(left_out)
    )
    return f"## Settings\n\nThose that are not at their defaults; `{SETTINGS_FILE}` has all.\n\n```yaml\n{lines}```"


def _table(title: str, header: tuple[str, str], rows: Mapping[str, str]) -> str:
    lines = (f"| {left} | {right} |" for left, right in [header, ("---", "---"), *rows.items()])
    return f"## {title}\n\n" + "\n".join(lines)


def _plain(text: str) -> str:
    """Returns it on one line, with nothing left that Markdown would act on."""
    return re.sub(r"[\\`*\[\]<>&|~$]|(?<!\w)_", r"\\\g<0>", " ".join(text.split()))

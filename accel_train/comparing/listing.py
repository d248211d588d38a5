"""Finds runs, and reads what a list shows of each. It reads only the ends of logs, and imports no torch."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import AwareDatetime, BaseModel, ValidationError
from pydantic_core import to_jsonable_python

from accel_train.api import Run
from accel_train.comparing.goal import Goal
from accel_train.config.keys import dotted
from accel_train.config.privacy import shown_settings
from accel_train.config.settings import Settings
from accel_train.console import warn
from accel_train.errors import UserError, first_line
from accel_train.files import expanded
from accel_train.runs.folder import RunFolder

_DEEPEST = 3
"""Runs are looked for this many folders down."""
_DEFAULTS = dotted(
    {
        name: to_jsonable_python(field.default)
        for name, field in Settings.model_fields.items()
        if not field.is_required()
    }
)
"""A run from before a setting existed had its default."""


class Row(BaseModel):
    """This is one run, as `accel-train runs --json` prints it."""

    name: str
    folder: str
    status: str
    step: int = 0
    total_steps: int | None = None
    started: AwareDatetime | None = None
    ended: AwareDatetime | None = None
    seconds: float | None = None
    command: str | None = None
    directory: str | None = None
    notes: str | None = None
    metrics: dict[str, float | int | None] = {}
    """These are the final model's scores or, until there is one, the latest validation's."""
    no_better_than: list[str] = []
    settings: dict[str, Any] = {}

    @classmethod
    def read(cls, path: Path) -> Self:
        """Has all of the run's settings. A damaged log or config costs only what it would have told."""
        folder = RunFolder(path)
        facts = {key: value for key, value in folder.metadata().items() if value is not None}
        row = cls.model_validate({**facts, "folder": str(path), "started": folder.started()})
        row.status = "diverged" if facts.get("sweep", {}).get("diverged") else Run(path).status
        try:
            last = folder.metrics.last()
            row.step = max(row.step, last.get("step", 0))
            row.metrics = _scores(folder, facts, last)
        except UserError as error:
            warn(str(error))
        try:
            row.settings = _settings(folder)
        except (OSError, yaml.YAMLError, AttributeError) as error:
            warn(f"{folder.config} cannot be read, so the run is listed without settings: {first_line(error)}.")
        return row


def list_runs(places: Sequence[str]) -> list[Row]:
    """Returns the runs in and under these folders, oldest first, with the settings that differ between them."""
    rows = []
    for path in _run_folders(places):
        try:
            rows.append(Row.read(path))
        except UserError as error:
            warn(f"{path} is left out. {error}")
        except (OSError, ValidationError, AttributeError, KeyError, TypeError) as error:
            warn(f"{path} is left out, since its run.json cannot be read: {first_line(error)}.")
    known = [row.settings for row in rows if row.settings]
    keys = dict.fromkeys(key for each in known for key in each)
    differing = [key for key in keys if any(_value(each, key) != _value(known[0], key) for each in known)]
    for row in rows:
        row.settings = {key: _value(row.settings, key) for key in differing} if row.settings else {}
    return sorted(rows, key=lambda row: (row.started or datetime.now().astimezone()).timestamp())


def ranked(rows: Sequence[Row], goal: Goal) -> list[Row]:
    """Puts the best first. Runs that have not finished come after those that have, and those with no score last."""

    def place(row: Row) -> tuple[bool, bool, float]:
        merit = goal.merit(row.metrics)
        return merit is None, row.status != "finished", -(merit or 0)

    return sorted(rows, key=place)


def _run_folders(places: Sequence[str]) -> list[Path]:
    for place in places:
        if not expanded(place).exists():
            raise UserError(f"{place} does not exist. Give run folders, or folders that hold them.")
    found: dict[Path, Path] = {}
    for path in (path for place in places for path in _runs_under(expanded(place), _DEEPEST)):
        found.setdefault(path.resolve(), path)
    return list(found.values())


def _runs_under(path: Path, depth: int) -> Iterator[Path]:
    if os.path.isfile(path / "run.json"):  # noqa: PTH113  # `Path.is_file` would raise in a folder of another user's
        yield path
        with suppress(UserError, OSError):  # under another program's run.json there may yet be runs
            if RunFolder(path).exists():
                return
    if depth and os.path.isdir(path):  # noqa: PTH112
        try:
            children = sorted(child for child in path.iterdir() if not child.name.startswith("."))
        except OSError as error:
            warn(f"{path} is left out: {error.strerror}.")
            return
        for child in children:
            yield from _runs_under(child, depth - 1)


def _scores(folder: RunFolder, facts: dict[str, Any], last: dict[str, Any]) -> dict[str, float | int | None]:
    trained = folder.metrics.last('"train/loss":')
    if facts["status"] != "finished":
        scores = folder.metrics.last('"eval/')
    elif "scores" in facts:
        scores = facts["scores"]
    else:  # release 0.1 kept them only in the log, where the test's come last
        step = facts.get("best", facts)["step"]
        scores = folder.metrics.last(f'{{"step": {step}, "eval/') | {k: v for k, v in last.items() if "test/" in k}
    scores = scores | ({"train/loss": trained["train/loss"]} if trained else {})
    return {key: value for key, value in scores.items() if "/" in key and isinstance(value, int | float | None)}


def _settings(folder: RunFolder) -> dict[str, Any]:
    tree = yaml.load(folder.config.read_bytes(), yaml.CSafeLoader)  # Python's own loader takes ten times as long
    return to_jsonable_python(shown_settings(tree))


def _value(settings: dict[str, Any], key: str) -> Any:
    return settings.get(key, _DEFAULTS.get(key))

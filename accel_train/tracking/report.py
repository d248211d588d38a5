"""Renders the report: one HTML page of the curves, scores, samples and settings of some runs."""

import math
import shlex
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from accel_train.config.keys import as_typed
from accel_train.console import figure, printable
from accel_train.metrics.classes import is_detail
from accel_train.runs.scorecard import PrecisionRecall, Scorecard
from accel_train.tracking.charts import FRAME, Chart, Curve, chart, short, unit_chart
from accel_train.tracking.scores import tables, verdicts

SIGNATURE = '<!doctype html>\n<html lang="en" data-generator="accel-train">'
"""Every report begins with this."""
_SECTIONS = {"eval": "Loss and validation", "train": "Optimizer and data", "perf": "Speed and memory"}
_UNCHARTED = ("test/", "eval/examples", "eval/generated_examples")
"""These have one point, or are counts that never change, so only the table of scores shows them."""
_VALIDATIONS_SHOWN = 6


class ClassTable(NamedTuple):
    """Holds one split's scores for each class and, if it has one, its confusion matrix."""

    split: str
    classes: dict[str, dict[str, float]]
    confusion: list[list[float]]
    """It has a row for each true class, and a column for each guess."""

    @classmethod
    def of(cls, split: str, scores: Mapping[str, float]) -> Self:
        classes, prefix = defaultdict[str, dict[str, float]](dict), f"{split}/class/"
        for key in (key for key in scores if key.startswith(prefix) and is_detail(key)):
            name, _, metric = key.removeprefix(prefix).rpartition("/")
            classes[name][metric] = scores[key]
        numbers = range(len(classes) if f"{split}/confusion/0/0" in scores else 0)
        return cls(split, dict(classes), [[scores[f"{split}/confusion/{a}/{b}"] for b in numbers] for a in numbers])


@dataclass(frozen=True)
class History:
    """Holds what a report shows of one run."""

    label: str
    metadata: Mapping[str, Any]
    settings: Mapping[str, Any]
    step: int
    curves: Mapping[str, Curve]
    scores: Mapping[str, float]
    """They are those of the best validation, or else the last one, and those of the test set."""
    stages: Mapping[str, int]
    """It maps each stage to the step after which it begins."""
    samples: Mapping[int, list[dict[str, Any]]]
    """It maps steps to samples, for a few validations across the run, the newest first."""
    scorecards: Sequence[Scorecard]

    @classmethod
    def read(
        cls,
        label: str,
        metadata: Mapping[str, Any],
        settings: Mapping[str, Any],
        metrics: Iterable[dict[str, Any]],
        samples: Iterable[dict[str, Any]],
        scorecards: Sequence[Scorecard] = (),
    ) -> Self:
        """Goes through `metrics` once and keeps only numbers, since there may be a million lines."""
        points: dict[str, array[float]] = defaultdict(lambda: array("d"))
        stages = dict[str, int]()
        scores = dict[str, float]()
        step = 0
        logged = 0
        scored_up_to = metadata["best"]["step"] if metadata.get("best") else math.inf
        for row in metrics:
            step = row.pop("step")
            if "train/stage" in row:
                stages.setdefault(row["train/stage"], logged)  # a stage's last step always has a line
                logged = step
            for name, value in row.items():
                if isinstance(value, int | float):
                    if not is_detail(name):
                        points[name].extend((step, value))
                    if name.startswith("test/") or (step <= scored_up_to and name.startswith("eval/")):
                        scores[name] = value
        curves = {name: Curve.of(*np.frombuffer(pairs).reshape(-1, 2).T) for name, pairs in points.items()}
        step = max(step, metadata["step"])
        return cls(label, metadata, settings, step, curves, scores, stages, _spread(samples), scorecards)

    def by_class(self) -> list[ClassTable]:
        """Returns the details of the validation set and of the test set, where the task gives any."""
        return [table for split in ("eval", "test") if (table := ClassTable.of(split, self.scores)).classes]


def render(runs: Sequence[History]) -> str:
    """Returns the page as HTML."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": figure, "short": short, "path": _path, "quoted": shlex.quote}
    templates.filters |= {"tables": tables, "verdicts": verdicts, "trade_off": _trade_off}
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = {key: [as_typed(run.settings[key]) if key in run.settings else "" for run in runs] for key in keys}
    page = templates.get_template("report.html").render(
        runs=runs,
        frame=FRAME,
        sections=_sections(runs),
        scores=list(dict.fromkeys(name for run in runs for name in run.scores if not is_detail(name))),
        settings=settings,
        differing={key: values for key, values in settings.items() if len(set(values)) > 1},
    )
    return f"{SIGNATURE}\n{printable(page)}\n</html>\n"


def _sections(runs: Sequence[History]) -> dict[str, list[Chart]]:
    sections: dict[str, list[Chart]] = {title: [] for title in _SECTIONS.values()}
    metrics = dict.fromkeys(name for run in runs for name in run.curves if not name.startswith(_UNCHARTED))
    stages, last_step = [run.stages for run in runs], max(run.step for run in runs)
    for metric in metrics:
        curves = {number: run.curves[metric] for number, run in enumerate(runs) if metric in run.curves}
        group = "eval" if metric == "train/loss" else metric.partition("/")[0]
        sections.setdefault(_SECTIONS.get(group, "Other metrics"), []).append(chart(metric, curves, stages, last_step))
    return {title: charts for title, charts in sections.items() if charts}


def _trade_off(curve: PrecisionRecall) -> Chart:
    """Lays out precision by recall. The line's last point is the best one, to be marked."""
    return unit_chart([(recall, precision) for _, precision, recall in [*curve.points, curve.best]])


def _path(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


def _spread(samples: Iterable[dict[str, Any]]) -> dict[int, list[dict[str, Any]]]:
    by_step = defaultdict(list)
    for sample in samples:
        by_step[sample["step"]].append(sample)
    steps = sorted(by_step, reverse=True)
    places = np.linspace(0, len(steps) - 1, min(len(steps), _VALIDATIONS_SHOWN)).round().astype(int)
    return {steps[place]: by_step[steps[place]] for place in places}

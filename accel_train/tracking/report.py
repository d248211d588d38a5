"""Renders the report: one HTML page of the curves, scores, samples and settings of some runs."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from accel_train.console import figure, printable
from accel_train.tracking.charts import FRAME, Chart, Curve, chart, short

SIGNATURE = '<!doctype html>\n<html lang="en" data-generator="accel-train">'
"""Every report begins with this."""
_SECTIONS = {"eval": "Loss and validation", "train": "Optimizer and data", "perf": "Speed and memory"}
_UNCHARTED = ("test/", "eval/examples", "eval/generated_examples")
"""These have one point, or are counts that never change, so only the table of scores shows them."""
_VALIDATIONS_SHOWN = 6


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

    @classmethod
    def read(
        cls,
        label: str,
        metadata: Mapping[str, Any],
        settings: Mapping[str, Any],
        metrics: Iterable[dict[str, Any]],
        samples: Iterable[dict[str, Any]],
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
                    points[name].extend((step, value))
                    if name.startswith("test/") or (step <= scored_up_to and name.startswith("eval/")):
                        scores[name] = value
        curves = {name: Curve.of(*np.frombuffer(pairs).reshape(-1, 2).T) for name, pairs in points.items()}
        return cls(label, metadata, settings, max(step, metadata["step"]), curves, scores, stages, _spread(samples))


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
    templates.filters |= {"figure": figure, "short": short, "path": _path}
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = {key: [_typed(run.settings[key]) if key in run.settings else "" for run in runs] for key in keys}
    page = templates.get_template("report.html").render(
        runs=runs,
        frame=FRAME,
        sections=_sections(runs),
        scores=list(dict.fromkeys(name for run in runs for name in run.scores)),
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


def _path(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


def _typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _spread(samples: Iterable[dict[str, Any]]) -> dict[int, list[dict[str, Any]]]:
    by_step = defaultdict(list)
    for sample in samples:
        by_step[sample["step"]].append(sample)
    steps = sorted(by_step, reverse=True)
    places = np.linspace(0, len(steps) - 1, min(len(steps), _VALIDATIONS_SHOWN)).round().astype(int)
    return {steps[place]: by_step[steps[place]] for place in places}

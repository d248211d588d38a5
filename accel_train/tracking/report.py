"""Renders the report: one HTML page of the curves, scores, samples and settings of some runs."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from accel_train.console import figure, printable
from accel_train.metrics.classes import is_detail

MOST_POINTS = 400
SIGNATURE = '<!doctype html>\n<html lang="en" data-generator="accel-train">'
"""Every report begins with this."""
_SECTIONS = {"eval": "Loss and validation", "train": "Optimizer and data", "perf": "Speed and memory"}
_UNCHARTED = ("test/", "eval/examples", "eval/generated_examples")
"""These have one point, or are counts that never change, so only the table of scores shows them."""
_VALIDATIONS_SHOWN = 6


class Curve(NamedTuple):
    """Holds a metric in at most `MOST_POINTS` points. Where one averages several, `low` and `high` keep the spikes."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def of(cls, steps: np.ndarray, values: np.ndarray) -> Self:
        edges = np.linspace(0, len(steps), min(len(steps), MOST_POINTS) + 1).round().astype(int)
        starts, counts = edges[:-1], np.diff(edges)
        return cls(
            np.add.reduceat(steps, starts) / counts,
            np.add.reduceat(values, starts) / counts,
            np.minimum.reduceat(values, starts),
            np.maximum.reduceat(values, starts),
        )


class Frame(NamedTuple):
    """Gives the size of a chart, and the edges of its plot area."""

    width: int = 340
    height: int = 220
    left: int = 50
    right: int = 328
    top: int = 8
    bottom: int = 196


class Line(NamedTuple):
    """Holds one run's curve in a chart's coordinates."""

    run: int
    points: list[tuple[float, float]]
    band: list[tuple[float, float]]
    """It outlines the lows and highs, and is empty if no point is an average."""
    readings: list[tuple[str, str]]
    """These are the step and the value of each point, formatted for the reader."""


class Mark(NamedTuple):
    """Marks where a stage of a run begins."""

    run: int
    x: float
    stage: str


class Chart(NamedTuple):
    """Holds all that the template needs to draw one metric."""

    metric: str
    logarithmic: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    marks: list[Mark]


FRAME = Frame()


def chart(metric: str, curves: Mapping[int, Curve], stages: Sequence[Mapping[str, int]], last_step: int) -> Chart:
    """Lays out one metric. `curves` and `stages` are indexed by the number of their run."""
    low, high = min(each.low.min() for each in curves.values()), max(each.high.max() for each in curves.values())
    typical = min(np.median(each.mean) for each in curves.values())
    if high - low <= 1e-9 * abs(high):
        low, high = low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1)
    # On a linear axis, a first perplexity or one spike would flatten all the rest.
    y = _Axis(low, high, FRAME.bottom - 6, FRAME.top + 12, logarithmic=bool(low > 0 and high > 30 * typical))
    x = _Axis(0, last_step, FRAME.left, FRAME.right)
    marks = {
        (step, stage): Mark(number, x.places([step])[0], stage)
        for number in sorted(curves, reverse=True)
        for stage, step in stages[number].items()
        if len(stages[number]) > 1
    }
    lines = [_line(number, curve, x, y) for number, curve in curves.items()]
    return Chart(metric, y.logarithmic, x.ticks(finest=1), y.ticks(), lines, list(marks.values()))


def short(value: float, digits: int = 4) -> str:
    """Formats a number briefly, as in 0.5127, 2e-05, 12.5k and 3M."""
    for size, suffix in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e13:
            return f"{value / size:.{max(digits, 4)}g}{suffix}"
    return f"{value:.{digits}g}"


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def places(self, values: Sequence[float] | np.ndarray) -> list[float]:
        scale = np.log10 if self.logarithmic else np.asarray
        return np.interp(scale(values), scale([self.low, self.high]), [self.start, self.end]).round(1).tolist()

    def ticks(self, finest: float = 0) -> list[tuple[float, str]]:
        """Returns the positions and labels of a few round values."""
        if self.logarithmic:
            powers = np.arange(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            values = np.outer(10.0 ** powers[:: 1 + len(powers) // 7], [1, 3] if len(powers) < 5 else [1]).ravel()
            values = values[(self.low <= values) & (values <= self.high)]
        else:
            least = max((self.high - self.low) / 7, finest)
            gap = next(gap for each in (1, 2, 5, 10) if (gap := each * 10 ** math.floor(math.log10(least))) >= least)
            values = float(gap) * np.arange(math.ceil(self.low / gap), math.floor(self.high / gap + 1e-9) + 1)
        return list(zip(self.places(values), (short(value, 6) for value in values), strict=True))


def _line(run: int, curve: Curve, x: _Axis, y: _Axis) -> Line:
    mean, low, high = (
        list(zip(x.places(curve.steps), y.places(values), strict=True))
        for values in (curve.mean, curve.low, curve.high)
    )
    readings = [(f"{step:,.0f}", short(value)) for step, value in zip(curve.steps, curve.mean, strict=True)]
    return Line(run, mean, [] if low == high else low + high[::-1], readings)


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
                    if not is_detail(name):
                        points[name].extend((step, value))
                    if name.startswith("test/") or (step <= scored_up_to and name.startswith("eval/")):
                        scores[name] = value
        curves = {name: Curve.of(*np.frombuffer(pairs).reshape(-1, 2).T) for name, pairs in points.items()}
        return cls(label, metadata, settings, max(step, metadata["step"]), curves, scores, stages, _spread(samples))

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
    templates.filters |= {"figure": figure, "short": short, "path": _path}
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = {key: [_typed(run.settings[key]) if key in run.settings else "" for run in runs] for key in keys}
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

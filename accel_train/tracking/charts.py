"""Lays out the report's charts: where each point, tick and label goes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

MOST_POINTS = 400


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


def unit_chart(points: Sequence[Sequence[float]]) -> Chart:
    """Lays out one line of (x, y) in the square from 0 to 1."""
    x, y = _Axis(0, 1, FRAME.left, FRAME.right), _Axis(0, 1, FRAME.bottom, FRAME.top)
    across, up = np.array(points).T
    line = Line(0, list(zip(x.places(across), y.places(up), strict=True)), [], [])
    return Chart("", False, x.ticks(), y.ticks(), [line], [])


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

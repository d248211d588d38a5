"""What a report shows of one run, read from its files."""

import math
from array import array
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

MOST_POINTS = 400
_VALIDATIONS_SHOWN = 6


class Curve(NamedTuple):
    """At most `MOST_POINTS`. Where one stands for several lines, `low` and `high` keep their spikes in view."""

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


@dataclass(frozen=True)
class History:
    label: str
    facts: Mapping[str, Any]
    settings: Mapping[str, Any]
    step: int
    curves: Mapping[str, Curve]
    scores: Mapping[str, float]
    """The best validation's, or else the last one's, and the test set's."""
    stages: Mapping[str, int]
    """The step after which each begins."""
    samples: Mapping[int, list[dict[str, Any]]]
    """By step, from a few validations across the run, the newest first."""

    @classmethod
    def read(
        cls,
        label: str,
        facts: Mapping[str, Any],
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
        scored_up_to = facts["best"]["step"] if facts.get("best") else math.inf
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
        return cls(label, facts, settings, max(step, facts["step"]), curves, scores, stages, _spread(samples))


def _spread(samples: Iterable[dict[str, Any]]) -> dict[int, list[dict[str, Any]]]:
    by_step = defaultdict(list)
    for sample in samples:
        by_step[sample["step"]].append(sample)
    steps = sorted(by_step, reverse=True)
    places = np.linspace(0, len(steps) - 1, min(len(steps), _VALIDATIONS_SHOWN)).round().astype(int)
    return {steps[place]: by_step[steps[place]] for place in places}

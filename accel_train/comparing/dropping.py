"""Decides whether a trial can still win. The decision follows from the logs alone, so a resumed sweep repeats it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

_FIRST_SHARE, _LAST_SHARE = 0.25, 0.8
"""Earlier a curve says too little, and later too little is left to save."""


class Curve(NamedTuple):
    """Holds a trial's validations, as steps and merits: scores with the sign that makes higher better."""

    points: Sequence[tuple[int, float]]
    total_steps: int
    warmup_steps: int = 0


class Rival(NamedTuple):
    """This is a trial that has finished."""

    name: str
    curve: Curve
    merit: float
    """It is that of the final model."""


def hopeless_at(curve: Curve, rivals: Sequence[Rival]) -> int | None:
    """Returns the first step at which even a hopeful forecast for the trial falls short of the best rival, if any.

    The forecast is the trial's best so far, plus its own pace kept up to its end, plus the most that any rival gained
    from the same share of its training on. Shares compare trials of any length or batch size, and line up their
    cool-downs. A trial that is merely behind is kept: high learning rates often lead only at the end.
    """
    steps, total = [step for step, _ in curve.points], curve.total_steps
    bests = list(accumulate((merit for _, merit in curve.points), max))
    for at, step in enumerate(steps):
        halfway = [before for before in range(at) if 2 * steps[before] <= step]
        gains = [gain for rival in rivals if (gain := _gain_after(rival, step, total)) is not None]
        if halfway and gains and step > curve.warmup_steps and _FIRST_SHARE <= step / total <= _LAST_SHARE:
            pace = max((bests[at] - bests[before]) / (step - steps[before]) for before in (halfway[-1], at - 1))
            if bests[at] + pace * (total - step) + max(0, *gains) < max(rival.merit for rival in rivals):
                return step
    return None


def _gain_after(rival: Rival, step: int, total: int) -> float | None:
    """Returns what the rival gained after its last validation within the share `step / total` of its steps."""
    merits = [merit for own, merit in rival.curve.points if own * total <= step * rival.curve.total_steps]
    return rival.merit - merits[-1] if merits else None

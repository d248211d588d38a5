"""Decides whether a trial can still win. The decision follows from the logs alone, so a resumed sweep repeats it."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise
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

    The forecast adds three things to the trial's best so far. One is its own pace, kept up to its end. One is the most
    that a rival gained after half as large a share of its steps, since a winner may leave its plateau late, or lead
    only after the cool-down. One is the noise, taken as the leader's largest dip. Shares of the steps compare trials of
    any length or batch size.
    """
    if not rivals:
        return None
    leader = max(rivals, key=lambda rival: rival.merit)
    noise = max([0, *(before - after for (_, before), (_, after) in pairwise(leader.curve.points))])
    steps, total = [step for step, _ in curve.points], curve.total_steps
    bests = list(accumulate((merit for _, merit in curve.points), max))
    for at, step in enumerate(steps):
        if step <= curve.warmup_steps or not _FIRST_SHARE <= step / total <= _LAST_SHARE:
            continue
        halfway = bisect_right(steps, step / 2) - 1
        gains = [gain for rival in rivals if (gain := _gain_after(rival, step, 2 * total)) is not None]
        if halfway >= 0 and gains:
            pace = max((bests[at] - bests[before]) / (step - steps[before]) for before in (halfway, at - 1))
            if pace * (total - step) + max(0, *gains) + noise < leader.merit - bests[at]:
                return step
    return None


def _gain_after(rival: Rival, step: int, total: int) -> float | None:
    """Returns what the rival gained after its last validation within the share `step / total` of its steps."""
    merits = [merit for own, merit in rival.curve.points if own * total <= step * rival.curve.total_steps]
    return rival.merit - merits[-1] if merits else None

"""Says how far a score would move on other records of the same kind, from how it moves between groups of these."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np

from accel_train.data.hashing import sample

Row = TypeVar("Row")
Score = Callable[[Sequence[Row]], Mapping[str, float]]

GROUPS = 30
"""The rows are dealt into this many. More would steady an interval's width, and each costs a pass or a scoring."""
_T_95 = {30: 2.042, 15: 2.131, 10: 2.228, 7: 2.365, 5: 2.571, 4: 2.776, 3: 3.182, 2: 4.303, 1: 12.706}
"""These are Student's t by degrees of freedom. Between them it is linear in their inverse."""
_SHARE = re.compile(r"accuracy|f1|precision|recall|auc|rouge|chrf|exact_match|ndcg")
_RANGES = {"pearson": (-1, 1), "spearman": (-1, 1), "perplexity": (1, math.inf)}
_NEVER_NEGATIVE = ("loss", "bits_per_byte", "mae", "cer", "wer")


class Estimate(NamedTuple):
    """It is a score, with a value for each group. Those vary as the terms of a mean with its error would."""

    value: float
    by_group: np.ndarray
    size: float = math.inf
    """A share is worth at most this many rows, even if its groups agree by chance."""
    freedom: float = math.inf
    """Its spread has at most these degrees of freedom, however even the groups look."""

    @classmethod
    def exact(cls, value: float) -> "Estimate":
        return cls(value, np.full(GROUPS, value))

    def minus(self, other: "Estimate") -> "Estimate":
        """Pairs the groups, so that what makes a record hard for both sides cancels."""
        difference = partial(Estimate, self.value - other.value, freedom=min(self.freedom, other.freedom))
        if len(self.by_group) == len(other.by_group):
            return difference(self.by_group - other.by_group)
        if 0 in (self._error, other._error):
            return difference((self if other._error == 0 else other).by_group)
        fewer, more = sorted([self, other], key=lambda each: len(each.by_group))
        spread = np.arange(len(fewer.by_group), dtype=float)  # with no pairs, any values do that have both errors
        return difference(spread * math.hypot(fewer._error, more._error) / _error(spread))

    def interval(self) -> tuple[float, float]:
        """Returns the 95% interval, which is NaN with fewer than two groups."""
        half = max(self._t, _student(self.freedom)) * self._error
        return self.value - half, self.value + half

    def bounded_interval(self, metric: str, rows: int) -> tuple[float, float]:
        """Keeps it to what the metric can be. A share gets Wilson's, which has a width even if all rows are right."""
        value, error, name = self.value, self._error, metric.rpartition("/")[2]
        if _SHARE.search(name) and 0 <= value <= 1 and error >= 0:
            if len(self._defined) < len(self.by_group):  # it is a share of only some rows, at least one a group
                rows = len(self._defined)
            variance = value * (1 - value)
            t = _student(max(1, len(self._defined) - 1))  # Wilson's form already allows for a few wrong rows
            inverse = t**2 * max(error**2 / variance if variance else 1 / rows, 1 / self.size)
            half = math.sqrt(variance * inverse + inverse**2 / 4)
            low, high = ((value + inverse / 2 + each) / (1 + inverse) for each in (-half, half))
            return max(0.0, min(low, value)), min(1.0, max(high, value))
        least, most = _RANGES.get(name, (0 if name in _NEVER_NEGATIVE and value >= 0 else -math.inf, math.inf))
        low, high = np.clip(self.interval(), least, most).tolist()
        return low, high

    @property
    def _defined(self) -> np.ndarray:
        return self.by_group[np.isfinite(self.by_group)]

    @property
    def _error(self) -> float:
        return _error(self._defined)

    @property
    def _t(self) -> float:
        """Has Satterthwaite's degrees of freedom, which are few if a few groups make most of the spread."""
        count, freedom = len(self._defined), max(1.0, len(self._defined) - 1)
        if 0 < self._error < math.inf:
            kurtosis = np.mean(((self._defined - self._defined.mean()) / self._defined.std()) ** 4)
            freedom = min(freedom, 2 * count / (kurtosis - (count - 3) / (count - 1)))
        return _student(freedom)


def jackknife(
    score: Score[Row], rows: Sequence[Row], groups: Sequence[int], most: int | None = None
) -> dict[str, Estimate]:
    """Leaves out each group in turn, which suits any metric. The spread is found on `most` rows, and scaled to all.

    A score that hangs on one group, as the AUC of a class with one record does, gets no interval.
    """
    whole, kept = score(rows), sample(len(rows), most, 0).tolist()
    shrinking, groups = math.sqrt(len(kept) / max(1, len(rows))), [groups[at] for at in kept]
    left = _scores_by_group(score, [rows[at] for at in kept], groups, inside=False)

    def by_group(name: str) -> np.ndarray:
        values = np.array([each.get(name, np.nan) for each in left])
        return shrinking * (len(left) - 1) * (values.mean() - values) if left else values

    with np.errstate(invalid="ignore"):
        return {name: Estimate(value, by_group(name)) for name, value in whole.items()}


def batch_means(score: Score[Row], rows: Sequence[Row], groups: Sequence[int]) -> dict[str, Estimate]:
    """Scores each group alone. It suits a costly metric that is close to a mean over the rows, as ROUGE is."""
    alone = _scores_by_group(score, rows, groups, inside=True)
    return {
        name: Estimate(value, np.array([each.get(name, np.nan) for each in alone]))
        for name, value in score(rows).items()
    }


def _scores_by_group(
    score: Score[Row], rows: Sequence[Row], groups: Sequence[int], *, inside: bool
) -> list[Mapping[str, float]]:
    def part(group: int) -> Mapping[str, float]:
        try:
            return score([row for row, own in zip(rows, groups, strict=True) if (own == group) == inside])
        except (ArithmeticError, ValueError):  # a plugin's metric may be undefined on so few
            return {}

    return [part(group) for group in sorted(set(groups))] if len(set(groups)) > 1 else []


def _student(freedom: float) -> float:
    return float(np.interp(1 / freedom, [1 / each for each in _T_95], [*_T_95.values()]))


def _error(values: np.ndarray) -> float:
    """Returns the standard error of their mean."""
    with np.errstate(over="ignore", invalid="ignore"):
        return float(values.std(ddof=1) / math.sqrt(len(values))) if len(values) > 1 else math.nan

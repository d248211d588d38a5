"""Scores a classifier's or a tagger's outputs class by class. Each is as scikit-learn or seqeval defines it."""

import re
from collections import Counter
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from accel_train.metrics.intervals import Estimate
from accel_train.metrics.ranking import auc

_MOST_DETAILED, _MOST_IN_A_MATRIX = 500, 20
_DETAIL = re.compile(r"((eval|test)/)?(class|confusion)/.+/", re.DOTALL)

Finding = tuple[Hashable, str]
"""A finding is a place, such as a record or a span of one, and its class."""


def is_detail(key: str) -> bool:
    """Tells whether a metric is of one class, or a cell of the confusion matrix. Summaries leave those out."""
    return bool(_DETAIL.match(key))


def f1_scores(found: Collection[Finding], wanted: Collection[Finding], classes: Sequence[str]) -> dict[str, float]:
    """Returns the micro and macro averages, and each class's own scores. What is divided by zero is zero."""
    hits, guesses, support = (Counter(name for _, name in each) for each in (set(found) & set(wanted), found, wanted))
    by_class = {name: _scores(hits[name], guesses[name], support[name]) for name in classes}
    used = [by_class[name]["f1"] for name in classes if guesses[name] or support[name]]
    scores = _scores(hits.total(), guesses.total(), support.total()) | {"f1_macro": float(np.mean(used or [0]))}
    for name, own in by_class.items() if len(classes) <= _MOST_DETAILED else ():
        scores |= {f"class/{name}/{key}": value for key, value in (own | {"support": support[name]}).items()}
    return scores


def confusion_cells(guesses: Sequence[int], truths: Sequence[int], classes: int) -> dict[str, float]:
    """Returns `confusion/<true class>/<guessed class>`, by their numbers."""
    counts, numbers = Counter(zip(truths, guesses, strict=True)), range(classes if classes <= _MOST_IN_A_MATRIX else 0)
    return {f"confusion/{truth}/{guess}": counts[truth, guess] for truth in numbers for guess in numbers}


def macro_auc(scores: np.ndarray, is_right: np.ndarray) -> Mapping[str, float]:
    """Takes [records, classes], and averages each class against the rest, over those that have both kinds of record."""
    areas = [auc(own, flags) for own, flags in zip(scores.T, is_right.T, strict=True) if 0 < flags.sum() < len(flags)]
    return {"auc": float(np.mean(areas))} if areas else {}


def limited_by_rare_classes(estimates: Mapping[str, Estimate]) -> dict[str, Estimate]:
    """Gives the means over classes Kish's effective sample size, and Satterthwaite's degrees of freedom."""
    supports = (each.value for key, each in estimates.items() if is_detail(key) and key.endswith("/support"))
    if not len(counts := np.array([each for each in supports if each])):
        return dict(estimates)
    variance = (1 / counts).sum()
    size, freedom = len(counts) ** 2 / variance, variance**2 / (1 / counts**2 / (counts - 1).clip(1)).sum()
    return {
        key: each._replace(size=size, freedom=freedom) if key in ("auc", "f1_macro") else each
        for key, each in estimates.items()
    }


def _scores(hits: int, guesses: int, support: int) -> dict[str, float]:
    return {
        "precision": hits / max(1, guesses),
        "recall": hits / max(1, support),
        "f1": 2 * hits / max(1, guesses + support),
    }

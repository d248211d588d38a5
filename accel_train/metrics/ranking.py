"""These metrics go by the order of scores: correlations, the area under the ROC curve, and retrieval."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

_CUTOFF = 10
_QUERIES_AT_ONCE = 256


def ranks(values: ArrayLike) -> np.ndarray:
    """Counts from 1. Equal values share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (counts.cumsum() - (counts - 1) / 2)[inverse]


def correlations(guesses: ArrayLike, truths: ArrayLike) -> dict[str, float]:
    """Each is NaN if either side never varies."""
    return {"pearson": _pearson(guesses, truths), "spearman": _pearson(ranks(guesses), ranks(truths))}


def auc(scores: np.ndarray, is_positive: np.ndarray) -> float:
    """Returns the chance that a positive outscores a negative. A tie counts half."""
    positives = int(is_positive.sum())
    wins = ranks(scores)[is_positive].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * (len(scores) - positives)))


def precision_recall(scores: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Returns [cuts, 3]: a threshold below each distinct score, with the precision and the recall above it."""
    distinct, places = np.unique(-scores, return_inverse=True)
    given, hits = np.bincount(places).cumsum(), np.bincount(places, is_positive).cumsum()
    return np.column_stack([(np.append(-distinct[1:], 0) - distinct) / 2, hits / given, hits / hits[-1]])


def retrieval_scores(queries: np.ndarray, documents: np.ndarray, relevant: Sequence[set[int]]) -> dict[str, float]:
    """Ranks all the documents for each query by their dot product. In a tie, a relevant one comes last."""
    recalls, gains, discounts = [], [], 1 / np.log2(np.arange(_CUTOFF) + 2)
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        for scores, own in zip(queries[start : start + _QUERIES_AT_ONCE] @ documents.T, relevant[start:], strict=False):
            others, best_first = np.delete(scores, list(own)), np.sort(scores[list(own)])[::-1][:_CUTOFF]
            places = np.arange(len(best_first)) + (~(others < best_first[:, None])).sum(1)
            recalls.append((places < _CUTOFF).sum() / len(own))
            gains.append(discounts[places[places < _CUTOFF]].sum() / discounts[: len(own)].sum())
    return {f"recall_at_{_CUTOFF}": float(np.mean(recalls)), f"ndcg_at_{_CUTOFF}": float(np.mean(gains))}


def _pearson(one: ArrayLike, other: ArrayLike) -> float:
    return float(np.corrcoef(np.array([one, other]))[0, 1]) if np.ptp(one) and np.ptp(other) else np.nan

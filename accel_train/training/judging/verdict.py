"""Sets a model's scores beside its baselines', and says which of those it has not beaten."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from accel_train.metrics.intervals import Estimate
from accel_train.metrics.ranking import precision_recall
from accel_train.metrics.scorers import sign_of
from accel_train.runs.scorecard import Interval, PrecisionRecall, Score, Scorecard, Shortfall
from accel_train.tasks.base import Task
from accel_train.training.evaluation import Evaluation
from accel_train.training.scoring import Estimates, Prediction, Scoring

STARTS = ("the untrained model", "the base model")
NEGLIGIBLE = 1e-3
"""A lead of under this share of a score is none. Paired records can show one that is far smaller to be real."""
_CURVE_POINTS = 200


def scorecard(evaluation: Evaluation, baselines: Mapping[str, Estimates], worst: list[dict[str, Any]]) -> Scorecard:
    scoring, own = evaluation.scoring, estimates_of(evaluation)
    shortfalls = (_shortfall(scoring, own.all, name, each.all) for name, each in baselines.items())
    return Scorecard(
        split=scoring.dataset.split,
        scores=scores_of(scoring, own, baselines),
        no_better_than=list(filter(None, shortfalls)),
        worst=worst,
        precision_recall=_curve(scoring.dataset.task, evaluation.predictions),
    )


def _shortfall(
    scoring: Scoring, own: Mapping[str, Estimate], baseline: str, other: Mapping[str, Estimate]
) -> Shortfall | None:
    """A model has to be clearly ahead of a trivial answer in each deciding metric.

    Its own start may already be as good as can be in one. So there a clear gain is enough, if it has no clear loss.
    """
    shared = [metric for metric in own if metric in other and np.isfinite(other[metric].value)]
    leads = {metric: _lead(metric, own[metric], other[metric]) for metric in scoring.dataset.task.judged_by(shared)}
    behind = [metric for metric, each in leads.items() if not each.value > NEGLIGIBLE * abs(other[metric].value)]
    unclear = [metric for metric, each in leads.items() if metric in behind or not each.interval()[0] > 0]
    if baseline in STARTS and len(unclear) < len(leads):
        behind = unclear = [metric for metric in behind if leads[metric].interval()[1] < 0]
    return Shortfall(baseline=baseline, metric=(behind or unclear)[0], within_noise=not behind) if unclear else None


def estimates_of(evaluation: Evaluation) -> Estimates:
    return evaluation.scoring.estimates(evaluation.tallies, evaluation.predictions)


def scores_of(scoring: Scoring, own: Estimates, baselines: Mapping[str, Estimates]) -> dict[str, Score]:
    scores, others = {}, {name: each.all for name, each in baselines.items()}
    for metric, estimate in own.all.items():
        records, examples = len(scoring.asked), None
        if metric not in own.of_outputs and scoring.records_of_examples is None:
            records, examples = scoring.record_count, scoring.example_count
        elif metric not in own.of_outputs:
            records = scoring.example_count
        rows = examples or records
        beside = {name: _interval(each[metric], metric, rows) for name, each in others.items() if metric in each}
        model = _interval(estimate, metric, rows)
        scores[metric] = Score(model=model, baselines=beside, records=records, examples=examples)
    return scores


def _lead(metric: str, one: Estimate, other: Estimate) -> Estimate:
    """Returns by how much the first is better."""
    return one.minus(other) if sign_of(metric) > 0 else other.minus(one)


def _interval(estimate: Estimate, metric: str, rows: int) -> Interval:
    low, high = estimate.bounded_interval(metric, rows)
    return Interval(value=estimate.value, low=low, high=high)


def _curve(task: Task, predictions: Sequence[Prediction]) -> PrecisionRecall | None:
    """Returns that of the rarer of two classes, if each record has one, both occur, and the task takes a threshold."""
    references, classes = [each.reference for each in predictions], predictions and predictions[0].output.scores
    if not classes or len(classes) != 2 or set(references) != set(classes):
        return None
    label = min(reversed(list(classes)), key=references.count)
    chances = np.array([(each.output.scores or {})[label] for each in predictions])
    points = precision_recall(chances, np.array([each == label for each in references]))
    _, precision, recall = points.T
    best = points[(precision * recall / (precision + recall).clip(1e-12)).argmax()].tolist()
    roundings = (round(best[0], digits) for digits in range(2, 18))
    best[0] = next((each for each in roundings if (chances > each).sum() == (chances > best[0]).sum()), best[0])
    shown = points[np.unique(np.linspace(0, len(points) - 1, _CURVE_POINTS).round().astype(int))]
    if (setting := task.threshold_setting(label, best[0])) is None:
        return None
    return PrecisionRecall(label=label, points=shown.round(6).tolist(), best=best, setting=setting)

"""Sets a model's scores beside its baselines', and gives the verdict. All ranks call it together."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import TypeVar

import numpy as np

from accel_train.console import hushed, warn
from accel_train.data.corpus import Corpus
from accel_train.distributed.backend import Backend
from accel_train.errors import UserError
from accel_train.metrics.intervals import Estimate
from accel_train.metrics.priors import Prior
from accel_train.metrics.ranking import precision_recall
from accel_train.metrics.scorers import LOWER_IS_BETTER
from accel_train.runs.folder import RunFolder
from accel_train.runs.scorecard import Interval, PrecisionRecall, Score, Scorecard, Shortfall
from accel_train.training.evaluation import Evaluation, Evaluator, Interrupted
from accel_train.training.judging.baselines import trivial_baselines
from accel_train.training.judging.errors import worst_records
from accel_train.training.scoring import Estimates, Prediction, Scoring
from accel_train.training.starting_model import load_starting_weights

T = TypeVar("T")

_STARTS = ("the untrained model", "the base model")
_CURVE_POINTS = 200


def judge(
    evaluator: Evaluator,
    evaluations: Sequence[Evaluation],
    corpus: Corpus,
    prior: Prior | None,
    run: RunFolder | None,
    *,
    with_worst: bool,
) -> list[Scorecard]:
    """Returns a scorecard for each evaluation. The starting model of the `run` takes the backend's weights' place."""
    backend, settings = evaluator.backend, evaluator.settings
    worst = [
        attempted(backend, "The worst records", partial(worst_records, evaluator, each, corpus))
        for each in (evaluations if with_worst else ())
    ]
    start = _STARTS[settings.model.pretrained]
    has_start = settings.eval.baselines and not evaluations[0].scoring.dataset.task.needs_reference()  # it scores zero
    at_start = None
    if run and has_start:
        at_start = attempted(backend, f"The scores of {start}", lambda: _at_start(evaluator, evaluations, run))

    def card(number: int) -> Scorecard:
        evaluation, baselines = evaluations[number], {start: estimates_of(at_start[number])} if at_start else {}
        if settings.eval.baselines:
            trivial = partial(trivial_baselines, evaluation, prior, backend.spec.skeleton)
            baselines = (attempted(None, "The trivial answers", trivial) or {}) | baselines
        made = _scorecard(evaluation, baselines)
        return made.model_copy(update={"worst": (worst and worst[number]) or []})

    cards = partial(attempted, None, "The intervals and baselines", lambda: list(map(card, range(len(evaluations)))))
    return backend.world.on_main(cards) or []


def attempted(backend: Backend | None, what: str, work: Callable[[], T]) -> T | None:
    """Returns None if the work fails, since a model's own scores must not be lost to what is only set beside them.

    With a backend all its ranks do the work, and otherwise this one alone.
    """
    failures: list[Exception] = []
    try:
        with backend.on_failure(failures.append) if backend else nullcontext():
            return work()
    except Exception as error:
        if isinstance(error, Interrupted) or (backend and not failures):  # the ranks are then no longer in step
            raise
        reason = " ".join(error.problems) if isinstance(error, UserError) else f"{type(error).__name__}: {error}"
        warn(f"{what} are left out. {reason}")
        return None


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
    return other.minus(one) if metric.rpartition("/")[2] in LOWER_IS_BETTER else one.minus(other)


def _at_start(evaluator: Evaluator, evaluations: Sequence[Evaluation], run: RunFolder) -> list[Evaluation]:
    with hushed():
        load_starting_weights(evaluator.settings, evaluator.backend, evaluator.backend.spec, run)
    return [evaluator.evaluate(each.scoring.dataset) for each in evaluations]


def _scorecard(evaluation: Evaluation, baselines: Mapping[str, Estimates]) -> Scorecard:
    scoring, own = evaluation.scoring, estimates_of(evaluation)
    shortfalls = (_shortfall(scoring, own.all, name, each.all) for name, each in baselines.items())
    return Scorecard(
        split=scoring.dataset.split,
        scores=scores_of(scoring, own, baselines),
        no_better_than=list(filter(None, shortfalls)),
        precision_recall=_curve(evaluation.predictions) if hasattr(scoring.dataset.task.options, "threshold") else None,
    )


def _shortfall(
    scoring: Scoring, own: Mapping[str, Estimate], baseline: str, other: Mapping[str, Estimate]
) -> Shortfall | None:
    """A model has to be clearly ahead of a trivial answer in each deciding metric.

    Its own start may already be as good as can be in one. So there a clear gain is enough, if it has no clear loss.
    """
    shared = [metric for metric in own if metric in other and np.isfinite(other[metric].value)]
    leads = {metric: _lead(metric, own[metric], other[metric]) for metric in scoring.dataset.task.judged_by(shared)}
    behind = [metric for metric, each in leads.items() if not each.value > 0]
    unclear = [metric for metric, each in leads.items() if metric in behind or each.interval()[0] <= 0]
    if baseline in _STARTS and len(unclear) < len(leads):
        behind = unclear = [metric for metric in behind if leads[metric].interval()[1] < 0]
    return Shortfall(baseline=baseline, metric=(behind or unclear)[0], within_noise=not behind) if unclear else None


def _interval(estimate: Estimate, metric: str, rows: int) -> Interval:
    low, high = estimate.bounded_interval(metric, rows)
    return Interval(value=estimate.value, low=low, high=high)


def _curve(predictions: Sequence[Prediction]) -> PrecisionRecall | None:
    """Returns that of the rarer of two classes, if each record has one of them and both occur."""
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
    setting = f"task.threshold.{label}={best[0]}"
    if not re.fullmatch(r"[\w -]+", label):  # which could not be part of a key
        setting = f"task.threshold={best[0] if label == list(classes)[1] else round(1 - best[0], 15)}"
    return PrecisionRecall(label=label, points=shown.round(6).tolist(), best=best, setting=setting)

"""Gathers what a verdict needs: the worst records, and the baselines' scores. All ranks call it together."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, TypeVar

from accel_train.console import hushed, warn
from accel_train.data.corpus import Corpus
from accel_train.distributed.backend import Backend
from accel_train.errors import UserError
from accel_train.metrics.priors import Prior
from accel_train.runs.folder import RunFolder
from accel_train.runs.scorecard import Scorecard
from accel_train.training.evaluation import Evaluation, Evaluator, Interrupted
from accel_train.training.judging.baselines import trivial_baselines
from accel_train.training.judging.errors import worst_records
from accel_train.training.judging.verdict import STARTS, estimates_of, scorecard
from accel_train.training.starting_model import load_starting_weights

T = TypeVar("T")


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
    worst: list[list[dict[str, Any]]] = [[] for _ in evaluations]
    for rows, evaluation in zip(worst, evaluations if with_worst else (), strict=False):
        rows += attempted(backend, "The worst records", partial(worst_records, evaluator, evaluation, corpus)) or []
    start, at_start = STARTS[settings.model.pretrained], None
    is_the_zero_point = evaluations[0].scoring.dataset.task.needs_reference()
    if run and settings.eval.baselines and not is_the_zero_point:
        at_start = attempted(backend, f"The scores of {start}", partial(_at_start, evaluator, evaluations, run))

    def cards() -> list[Scorecard]:
        made = []
        for number, evaluation in enumerate(evaluations):
            trivial = partial(trivial_baselines, evaluation, prior, backend.spec.skeleton)
            baselines = (attempted(None, "The trivial answers", trivial) if settings.eval.baselines else None) or {}
            if at_start:
                baselines[start] = estimates_of(at_start[number])
            made.append(scorecard(evaluation, baselines, worst[number]))
        return made

    return backend.world.on_main(lambda: attempted(None, "The intervals and baselines", cards)) or []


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


def _at_start(evaluator: Evaluator, evaluations: Sequence[Evaluation], run: RunFolder) -> list[Evaluation]:
    with hushed():
        load_starting_weights(evaluator.settings, evaluator.backend, evaluator.backend.spec, run)
    return [evaluator.evaluate(each.scoring.dataset) for each in evaluations]

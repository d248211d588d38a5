"""Scores two models on the same records, and says whether they differ by more than the choice of records would."""

from __future__ import annotations

import gc
import hashlib
import math
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from accel_train.console import say
from accel_train.data.corpus import Corpus
from accel_train.data.records import chunks
from accel_train.errors import UserError
from accel_train.inference.evaluate import evaluate, scored_corpus, scored_split
from accel_train.inference.saved_model import SavedModel
from accel_train.metrics.intervals import Estimate
from accel_train.metrics.scorers import has_known_sign, sign_of
from accel_train.plan.yardstick import Yardstick
from accel_train.runs.scorecard import Interval, Score
from accel_train.tracking.progress import is_minor
from accel_train.tracking.scores import say_table, scored_on, with_interval

if TYPE_CHECKING:
    from accel_train.tasks.base import Task


class _Side(NamedTuple):
    name: str
    task: Task
    estimates: dict[str, Estimate]
    scores: dict[str, Score]
    yardstick: Yardstick
    of_the_loss: set[str]
    """These metrics come from the loss's pass, rather than from outputs."""


def compare(models: Mapping[str, SavedModel]) -> dict[str, dict[str, Any]]:
    """Takes two by name. Returns each metric's values, the second less the first with its interval, and the better."""
    (name, saved), (other_name, other) = models.items()
    if saved.settings.task.name != other.settings.task.name:
        raise UserError(
            f"{name} is for the task {saved.settings.task.name} and {other_name} for {other.settings.task.name}, so "
            "their scores do not compare. To score both on one task, give each one's model/ folder, and recipe=NAME."
        )
    saved.warn_of(("eval.baselines",), "when two runs are compared, which are each other's baseline")
    settings, lengths = saved.settings, attrgetter("data.max_length", "data.max_target_length", "data.on_too_long")
    alike = {"eval": dict(settings.eval), "train": {"batch_size": settings.train.batch_size}}
    if lengths(settings) != lengths(other.settings):  # or each would skip records of its own
        alike["data"] = {"on_too_long": "truncate"}
    saved, other = (_with(each, alike) for each in (saved, other))
    split, corpora = scored_split(saved), [scored_corpus(saved), scored_corpus(other)]
    if len({_content(corpus, saved) for corpus in corpora}) > 1:
        raise UserError(f"{name} and {other_name} have different {split} records. Give both the same: data.test=FILE.")
    first, second = _scored(name, saved, corpora[0]), _scored(other_name, other, corpora[1])
    shared = _comparable(first, second)
    if not shared:
        raise UserError(
            "These models have no score that compares. Give both the same value of that, or score each alone."
        )
    results = {metric: _compared(metric, first, second) for metric in shared}
    _say(results, first, second, split)
    for each, model in models.items():
        run = model.run if model.folder and model.folder.name == "model" else None
        if run and (unbeaten := run.metadata().get("no_better_than")):
            say(f"{each} ended its run no better than {' or '.join(unbeaten)}.", style="bold yellow")
    return {f"{'test' if split == 'test' else 'eval'}/{metric}": each for metric, each in results.items()}


def _with(saved: SavedModel, groups: Mapping[str, Mapping[str, Any]]) -> SavedModel:
    return replace(saved, request=replace(saved.request, settings=saved.request.settings.replacing(**groups)))


def _comparable(first: _Side, second: _Side) -> list[str]:
    """Returns the metrics that measure the same thing on both sides, and says which do not."""
    one, other = first.yardstick, second.yardstick
    causes = sorted(one.differing(other)) + ["the tokenizer"] * (one.tokenizer != other.tokenizer)
    unitless = {*first.task.chance, *(["bits_per_byte"] if one.cut == other.cut else [])}  # on a fixed scale
    shared = [metric for metric in first.estimates if metric in second.estimates]
    if left_out := [metric for metric in shared if causes and metric in first.of_the_loss - unitless]:
        say(f"The runs differ in {' and '.join(causes)}, so these do not compare: {', '.join(left_out)}.")
    return [metric for metric in shared if metric not in left_out]


def _content(corpus: Corpus, saved: SavedModel) -> bytes:
    hashes = (chunk.hashes().tobytes() for chunk in chunks(corpus.records(scored_split(saved))))
    return hashlib.sha256(b"".join(hashes)).digest()


def _scored(name: str, saved: SavedModel, corpus: Corpus) -> _Side:
    gc.collect()  # or the other model, which has cycles, may still hold its device
    evaluation = evaluate(saved, corpus).evaluation
    from accel_train.training.judging.verdict import estimates_of, scores_of

    dataset, own = evaluation.scoring.dataset, estimates_of(evaluation)
    scores, yardstick = scores_of(evaluation.scoring, own, {}), Yardstick.of(dataset, saved.settings)
    return _Side(name, dataset.task, own.all, scores, yardstick, own.of_counts.keys() - own.of_outputs.keys())


def _compared(metric: str, first: _Side, second: _Side) -> dict[str, Any]:
    difference = second.estimates[metric].minus(first.estimates[metric])
    low, high = difference.interval()
    better = None
    if (low > 0 or high < 0) and (has_known_sign(metric) or metric in first.task.judged_by(first.estimates)):
        better = second if sign_of(metric) * difference.value > 0 else first
    if math.isclose(first.estimates[metric].value, second.estimates[metric].value, rel_tol=1e-6):  # only rounding
        better = None
    return {
        "first": first.scores[metric].model.value,
        "second": second.scores[metric].model.value,
        "difference": Interval(value=difference.value, low=low, high=high).model_dump(),
        "better": better and better.name,
    }


def _say(results: Mapping[str, Mapping[str, Any]], first: _Side, second: _Side, split: str) -> None:
    deciding = first.task.judged_by(results)
    say(
        f"Scores on {scored_on(first.scores[next(iter(deciding or results))], split)}, with 95% intervals:",
        style="bold",
    )
    rows = [
        [
            metric,
            *map(with_interval, [first.scores[metric].model, second.scores[metric].model]),
            with_interval(Interval(**each["difference"])),
            each["better"] or ("within noise" if has_known_sign(metric) or metric in deciding else ""),
        ]
        for metric, each in results.items()
        if not is_minor(metric)
    ]
    say_table([["", first.name, second.name, "second − first", "better"], *rows])
    for metric in deciding:
        if better := results[metric]["better"]:
            say(f"By {metric}, {better} is better, and the difference is more than noise.", style="bold")
        else:
            say(f"By {metric}, the difference is within noise: these records cannot tell the two apart.", style="bold")

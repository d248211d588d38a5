"""Gives each record's own loss beside its outputs, so that a model's errors can be read."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np

from accel_train.console import track
from accel_train.data.batch import Batch, concatenate
from accel_train.data.corpus import Corpus
from accel_train.data.hashing import Ints, key_of, sample
from accel_train.data.places import current_places
from accel_train.data.sampler import split_step
from accel_train.data.tokens.cache import TokenCache
from accel_train.distributed.hardware import explaining_oom
from accel_train.models.networks.base import Network
from accel_train.plan.dataset import Dataset, Part
from accel_train.tasks.base import Task, has_own_loss
from accel_train.training.evaluation import Evaluation, Evaluator, predicting
from accel_train.training.scoring import KEY, Prediction, Scoring, one_for_each_record

_WORST_KEPT, _CHARACTERS_KEPT = 20, 2000
_EXAMPLES_OF_A_LONG_RECORD = 2
_TOKENS_AT_ONCE = 1 << 20


def every_record(evaluator: Evaluator, evaluation: Evaluation, corpus: Corpus) -> list[dict[str, Any]]:
    """Returns a row for each question of each record of the data set, in their order."""
    numbers = np.arange(evaluation.scoring.record_count)
    losses = record_losses(evaluator, evaluation.scoring, numbers)
    return [row for _, row in _rows(evaluator, evaluation, corpus, numbers, losses)]


def worst_records(evaluator: Evaluator, evaluation: Evaluation, corpus: Corpus) -> list[dict[str, Any]]:
    """Returns a row for each of the records with the highest loss, among as many as outputs are made for."""
    scoring = evaluation.scoring
    numbers = scoring.asked
    if not scoring.scores_outputs:
        numbers = sample(scoring.record_count, scoring.settings.eval.generate_examples, KEY)
    losses = record_losses(evaluator, scoring, numbers, _EXAMPLES_OF_A_LONG_RECORD)
    worst = np.array(sorted(sorted(losses, key=losses.__getitem__)[-_WORST_KEPT:]), np.int64)
    rows = []
    for _, turns in groupby(_rows(evaluator, evaluation, corpus, worst, losses), itemgetter(0)):
        rows.append(min((row for _, row in turns), key=lambda row: row["output"] == row["reference"]))  # a wrong one
    rows.sort(key=lambda row: -row["loss"])
    texts = ("place", "input", "output", "reference")
    return [{key: _abridged(str(row[key])) for key in texts} | {"loss": row["loss"]} for row in rows]


def record_losses(evaluator: Evaluator, scoring: Scoring, numbers: Ints, most: int | None = None) -> dict[int, float]:
    """Returns the mean loss of each record that has one, on `most` of its examples. A step's loss gives none."""
    backend, task, world = evaluator.backend, scoring.dataset.task, evaluator.backend.world
    if scoring.objective.spans_step or not len(numbers):
        return {}
    own, limit = numbers[world.rank :: world.size], evaluator.memory.limit(scoring.dataset)
    limit = replace(limit, examples=1) if has_own_loss(task) else limit  # which is only ever a batch's sum
    records = track(zip(own.tolist(), scoring.records(own), strict=True), "Scoring each record", len(own))
    examples = ((number, batch) for number, (part, at) in records for batch in _examples(scoring, part, at, most))
    totals = defaultdict[int, np.ndarray](lambda: np.zeros(2))
    with predicting(backend, evaluator.signalled) as network:
        for chunk in _chunks(examples):
            for places in split_step(np.array([batch.token_count for _, batch in chunk]), 1, limit)[0]:
                owners, batches = zip(*(chunk[place] for place in places), strict=True)
                with explaining_oom(len(batches)):
                    losses = _losses(task, network, batches, backend.hardware.device)
                for number, batch, loss in zip(owners, batches, losses, strict=True):
                    totals[number] += loss, batch.weight
    means = {number: float(loss / weight) for number, (loss, weight) in totals.items() if weight}
    return {number: mean for each in world.gather(means) for number, mean in each.items() if math.isfinite(mean)}


def _examples(scoring: Scoring, part: Part, number: int, most: int | None) -> Iterator[Batch]:
    """Yields a batch for each of a record's examples. A record of a stream is cut into blocks of its own."""
    task, key = scoring.dataset.task, KEY
    if (examples := one_for_each_record(part)) is not None:
        indices = examples.records.find(number)
    else:
        cache = TokenCache.in_memory(task.encode([part.cache.records()[number]]))
        part, key = Part(None, part.name, cache, task.examples(cache)), key_of(KEY, number)
        indices = np.arange(len(part.examples))[:most]
    dataset = Dataset(scoring.dataset.split, task, (part,))
    return (dataset.collate(index, key) for index in indices[:, None])


def _losses(task: Task, network: Network, batches: tuple[Batch, ...], device: Any) -> list[float]:
    inputs = network.load(concatenate(batches), device)
    if has_own_loss(task):
        return [float(task.loss(network, inputs)[0])]
    firsts = np.cumsum([0, *(len(batch.tokens.lengths) for batch in batches[:-1])])
    return np.add.reduceat(task.sequence_losses(network, inputs).float().cpu().numpy(), firsts).tolist()


def _chunks(examples: Iterable[tuple[int, Batch]]) -> Iterator[list[tuple[int, Batch]]]:
    chunk, tokens = [], 0
    for number, batch in examples:
        chunk.append((number, batch))
        if (tokens := tokens + batch.token_count) > _TOKENS_AT_ONCE:
            yield chunk
            chunk, tokens = [], 0
    if chunk:
        yield chunk


def _rows(
    evaluator: Evaluator, evaluation: Evaluation, corpus: Corpus, numbers: Ints, losses: dict[int, float]
) -> list[tuple[int, dict[str, Any]]]:
    scoring, wanted = evaluation.scoring, set(numbers.tolist())
    predictions = [each for each in evaluation.predictions if each.number in wanted]
    predictions += evaluator.predictions(scoring, np.setdiff1d(numbers, scoring.asked))
    current = current_places(corpus, scoring.dataset.split)

    def row(each: Prediction) -> dict[str, Any]:
        place = current(each.record.place)
        return {"place": place, **each.as_texts(), "loss": losses.get(each.number), **each.output.as_json()}

    return [(each.number, row(each)) for each in sorted(predictions, key=lambda each: each.number)]


def _abridged(text: str) -> str:
    return (
        text if len(text) <= _CHARACTERS_KEPT else f"{text[: _CHARACTERS_KEPT // 2]} … {text[-_CHARACTERS_KEPT // 2 :]}"
    )

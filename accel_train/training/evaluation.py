"""Scores a model on a data set, and gets its outputs. The ranks share the work, and each example counts once."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from accel_train.console import track
from accel_train.data.examples import WholeRecords
from accel_train.data.hashing import Ints, key_of, sample
from accel_train.data.records import Record
from accel_train.errors import UserError
from accel_train.generation.predictor import Predictor
from accel_train.metrics.loading import Scorer, load_metric
from accel_train.models.kinds import ModelKind
from accel_train.plan.dataset import Dataset
from accel_train.tasks.base import Counts, Task
from accel_train.training.engine import Engine, out_of_memory

SAMPLES_KEPT = 8
_KEY = 0
"""Not from the seed: every run is scored on the same examples, with the same masks."""
_INPUTS_PER_BATCH = 16


class Prediction(NamedTuple):
    input: str
    output: str
    reference: str


class Evaluation(NamedTuple):
    metrics: dict[str, float]
    predictions: list[Prediction]


class Evaluator:
    def __init__(self, engine: Engine, task: Task, signalled: Callable[[], bool] = lambda: False) -> None:
        """Loads the metrics now, so that one which cannot work is refused before any training."""
        self._engine, self._settings, self._signalled = engine, engine.blueprint.settings.eval, signalled
        extra = [load_metric(name) for name in self._settings.metrics]
        if extra and not self._settings.generate_examples:
            raise UserError("eval.metrics score outputs, and eval.generate_examples=0 makes none. Raise that.")
        if self._settings.generate_examples and not engine.has_room_to_predict():
            raise UserError(
                f"eval.generate_examples={self._settings.generate_examples} needs the whole model on each device, "
                "and it does not fit beside the shards. Add eval.generate_examples=0."
            )
        self._scorers: list[Scorer] = [*task.scorers(), *extra] if self._settings.generate_examples else []

    def metric_names(self, dataset: Dataset) -> Iterator[str]:
        """What `evaluate` will give, the quickest to find first. Most are found by scoring one example."""
        yield "eval/loss"
        yield from self._metrics(dataset, 1, [])
        yield from self._metrics(dataset, 1, [Prediction("a", "a", "a")])

    def evaluate(self, dataset: Dataset, *, predict_all: bool = False) -> Evaluation:
        """Validation takes the samples that the settings ask for; a test set is taken whole."""
        most = None if dataset.split == "test" else self._settings.max_examples
        total = sum(len(part.cache.records()) for part in dataset.parts)
        for_loss = _records_for_loss(dataset, most)
        if not self._scorers:
            scored = sample(total, min(self._settings.generate_examples, SAMPLES_KEPT), _KEY)
        elif dataset.task.kind is ModelKind.CLASSIFIER and for_loss is not None:  # a label costs no more than a loss
            scored = for_loss
        else:
            scored = sample(total, None if dataset.split == "test" else self._settings.generate_examples, _KEY)
        chosen = np.arange(total) if predict_all else scored
        questions = [dataset.task.question(record) for record in _records(dataset, chosen)]
        outputs, _ = predict(
            self._engine, dataset.task, [asked for asked, _ in questions], chosen.tolist(), self._signalled
        )
        predictions = [
            Prediction(input_text(dataset.task, asked), output, reference)
            for (asked, reference), output in zip(questions, outputs, strict=True)
        ]
        metrics = self._metrics(dataset, most, [predictions[at] for at in np.searchsorted(chosen, scored)])
        if self._scorers and (for_loss is None or not np.array_equal(for_loss, scored)):
            examples = sum(min(len(part.examples), most or len(part.examples)) for part in dataset.parts)
            metrics |= {f"{_prefix(dataset)}/examples": examples, f"{_prefix(dataset)}/generated_examples": len(scored)}
        return Evaluation(metrics, predictions)

    def _counts(self, dataset: Dataset, most: int | None) -> Counts:
        engine, totals = self._engine, defaultdict[str, Any](float)
        batches = engine.micro_batches(
            dataset, sample(len(dataset.examples), most, _KEY), _KEY, engine.capacity(dataset)
        )
        for batch, examples in track(batches, "Scoring"):
            if engine.world.any(self._signalled()):
                raise Interrupted
            with out_of_memory(max(1, examples)):
                loss, counts = engine.score(dataset.task, batch)
            totals["weight"] += batch.weight
            for name, tensor in {"loss": loss, **counts}.items():
                totals[name] += tensor.cpu().double().numpy()
        ranks = engine.world.gather(dict(totals))
        return {name: np.sum([each[name] for each in ranks], axis=0) for name in totals}

    def _metrics(self, dataset: Dataset, most: int | None, predictions: Sequence[Prediction]) -> dict[str, float]:
        """Each source is scored as if it were alone, on `most` of its examples."""
        sources = [each for each in dataset.apart() if len(each.examples)]
        counts = [self._counts(each, most) for each in sources]

        def score() -> dict[str, float]:
            pooled = _pooled(counts, [len(each.examples) for each in sources], most)
            metrics = {"loss": float(pooled["loss"] / pooled["weight"]), **dataset.task.metrics(pooled)}
            for each, own in zip(sources, counts, strict=True):
                if (part := each.parts[0]).source is not None:
                    metrics[f"{part.name}/loss"] = float(own["loss"] / (own["weight"] or np.nan))
            for scorer in self._scorers:
                metrics |= scorer([each.output for each in predictions], [each.reference for each in predictions])
            return metrics

        return {f"{_prefix(dataset)}/{name}": value for name, value in self._engine.world.on_main(score).items()}


def _prefix(dataset: Dataset) -> str:
    return "test" if dataset.split == "test" else "eval"


def _records_for_loss(dataset: Dataset, most: int | None) -> Ints | None:
    """The numbers of the records that the loss is taken on, counting through the parts, if each is one example."""
    numbers, before = [], 0
    for part in dataset.parts:
        if type(part.examples) is not WholeRecords:
            return None
        numbers.append(before + part.examples.records[sample(len(part.examples), most, _KEY)])
        before += len(part.cache.records())
    return np.concatenate(numbers)


def _pooled(counts: Sequence[Counts], sizes: Sequence[int], most: int | None) -> Counts:
    """The sources' counts together. A sample stands for its whole source, so that a small one does not weigh more."""
    scales = [size / min(size, most or size) for size in sizes]
    pooled = {
        name: sum(scale / min(scales) * each[name] for scale, each in zip(scales, counts, strict=True))
        for name in counts[0]
    }
    return pooled | {"weight": pooled["weight"] or np.nan}


def _records(dataset: Dataset, numbers: Ints) -> Iterator[Record]:
    """Those with these ascending numbers, counting through all the parts."""
    for part in dataset.parts:
        records = part.cache.records()
        yield from (records[number] for number in numbers[numbers < len(records)])
        numbers = numbers[numbers >= len(records)] - len(records)


class Interrupted(Exception):
    """An evaluation was given up, on all ranks, because one was told to stop."""


def input_text(task: Task, record: Record) -> str:
    return "\t".join(map(task.encoder.text, record.values.values()))


def predict(
    engine: Engine,
    task: Task,
    inputs: Sequence[Record],
    numbers: Sequence[int],
    signalled: Callable[[], bool] = lambda: False,
) -> tuple[list[str], int]:
    """The task's output for each input, and how many inputs were truncated.

    What is sampled for an input follows from the seed and its number.
    """
    if not inputs:
        return [], 0
    settings, world = engine.blueprint.settings, engine.world
    size = _INPUTS_PER_BATCH if settings.train.micro_batch_size == "auto" else settings.train.micro_batch_size
    by_length = sorted(range(len(inputs)), key=lambda place: -len(input_text(task, inputs[place])))
    own, truncated = by_length[world.rank :: world.size], 0
    outputs: dict[int, str] = {}

    def heed_signal(*_: object) -> None:
        if signalled():
            raise Interrupted

    with (
        out_of_memory(size, "; or, in training, eval.generate_examples=0"),
        engine.predicting() as network,
        network.model.get_input_embeddings().register_forward_pre_hook(heed_signal),  # at every token
        suppress(Interrupted),
    ):
        for places in track([own[start : start + size] for start in range(0, len(own), size)], "Generating"):
            seeds = [key_of(settings.seed, numbers[place]) for place in places]
            predictor = Predictor(network, engine.hardware.device, settings.generation, seeds)
            outputs |= dict(zip(places, task.predict(predictor, [inputs[place] for place in places]), strict=True))
            truncated += len(predictor.truncated)
    if world.any(signalled()):
        raise Interrupted
    gathered = {place: output for each in world.gather(outputs) for place, output in each.items()}
    return [gathered[place] for place in range(len(inputs))], sum(world.gather(truncated))

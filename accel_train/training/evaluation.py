"""Scores a model on a data set, and gets its outputs. The ranks share the work, and each example counts once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from accel_train.config.settings import Settings
from accel_train.console import track
from accel_train.data.batch import Batch
from accel_train.data.examples import GroupedRecords, WholeRecords
from accel_train.data.hashing import Ints, key_of, permute, sample
from accel_train.data.records import Record
from accel_train.data.tokens.byte_counts import ByteCounter
from accel_train.distributed.backend import Backend
from accel_train.distributed.hardware import explaining_oom
from accel_train.errors import UserError
from accel_train.generation.predictor import Predictor
from accel_train.metrics.scorers import Scorer, load_metric
from accel_train.models.kinds import ModelKind
from accel_train.models.networks.base import Inputs, Network
from accel_train.plan.dataset import Dataset
from accel_train.plan.memory import MemoryPlanner
from accel_train.tasks.base import Counts, Task, overrides
from accel_train.tasks.outputs import Output, as_output
from accel_train.training.objective import Features, Objective, Sums, add_up, checked_loss
from accel_train.training.step import gather_features

SAMPLES_KEPT = 8
_KEY = 0
"""It does not come from the seed, so that every run is scored on the same examples, with the same masks."""
_INPUTS_PER_BATCH = 16
_IS_TEXT, _TEXT_LOSS, _BYTES = "_is_text", "_text_loss", "_bytes"


class Interrupted(Exception):
    """An evaluation was given up, on all ranks, because one was told to stop."""


class Prediction(NamedTuple):
    """It holds a model's output for a record, between that record's input and its reference."""

    input: str
    output: Output
    reference: str
    record: Record

    def as_texts(self) -> dict[str, str]:
        return {"input": self.input, "output": self.output.text, "reference": self.reference}


class Evaluation(NamedTuple):
    """It holds a data set's metrics, and the predictions that were made for them."""

    metrics: dict[str, float]
    predictions: list[Prediction]


class Evaluator:
    """Takes the loss on a data set's examples, and scores the outputs for its records."""

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        memory: MemoryPlanner,
        task: Task,
        signalled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Loads the metrics now, so that one which cannot work is refused before any training."""
        self._settings, self._backend, self._memory, self._signalled = settings, backend, memory, signalled
        extra, count = [load_metric(name) for name in settings.eval.metrics], settings.eval.generate_examples
        if extra and not count:
            raise UserError("eval.metrics score outputs, and eval.generate_examples=0 makes none. Raise that.")
        self._scorers: list[Scorer] = [*task.scorers(), *extra] if count else []
        self._task_scores = bool(count) and overrides(task, "score_outputs")
        has_bits = task.kind is ModelKind.CAUSAL and not overrides(task, "loss", "step_loss")
        self._byte_counter = ByteCounter(task.tokenizer) if has_bits else None

    def metric_names(self, dataset: Dataset) -> Iterator[str]:
        """Yields what `evaluate` will give, the quickest to find first. Most are found by scoring one example."""
        yield "eval/loss"
        if overrides(dataset.task, "step_loss", "score_outputs"):  # which one example may not satisfy
            yield from self.evaluate(dataset).metrics
        else:
            yield from self._metrics(dataset, 1, [])
            yield from self._metrics(dataset, 1, [Prediction("a", Output("a"), "a", Record({}, ""))])

    def evaluate(self, dataset: Dataset, *, predict_all: bool = False) -> Evaluation:
        """Scores the samples of a validation set that the settings ask for, or the whole of a test set."""
        settings, task, is_test = self._settings.eval, dataset.task, dataset.split == "test"
        most = None if is_test else settings.max_examples
        total = sum(len(part.cache.records()) for part in dataset.parts)
        for_loss, has_scores = _records_for_loss(dataset, most), bool(self._scorers) or self._task_scores
        if not has_scores:
            scored = sample(total, min(settings.generate_examples, SAMPLES_KEPT), _KEY)
        elif task.kind in (ModelKind.CLASSIFIER, ModelKind.EMBEDDER) and for_loss is not None:
            scored = for_loss  # such an output costs no more than a loss
        else:
            scored = sample(total, None if is_test else settings.generate_examples, _KEY)
        chosen = np.arange(total) if predict_all else scored
        predictions = self._predictions(task, list(_records(dataset, chosen)), chosen.tolist())
        metrics = self._metrics(dataset, most, [predictions[at] for at in np.searchsorted(chosen, scored)])
        if has_scores and (for_loss is None or not np.array_equal(for_loss, scored)):
            examples = sum(min(len(part.examples), most or len(part.examples)) for part in dataset.parts)
            metrics |= {f"{_prefix(dataset)}/examples": examples, f"{_prefix(dataset)}/generated_examples": len(scored)}
        return Evaluation(metrics, predictions)

    def _predictions(self, task: Task, records: Sequence[Record], numbers: Sequence[int]) -> list[Prediction]:
        questions = [task.question(record) for record in records]
        inputs = [asked for asked, _ in questions]
        outputs, _ = predict(self._settings, self._backend, task, inputs, numbers, self._signalled)
        return [
            Prediction(input_text(task, asked), output, reference, record)
            for (asked, reference), output, record in zip(questions, outputs, records, strict=True)
        ]

    def _metrics(self, dataset: Dataset, most: int | None, predictions: Sequence[Prediction]) -> dict[str, float]:
        """Scores each source as if it were alone, on `most` of its examples, and then all together."""
        sources = [each for each in dataset.apart() if len(each.examples)]
        counts, outputs = [self._counts(each, most) for each in sources], [each.output for each in predictions]

        def score() -> dict[str, float]:
            pooled, bits = dict(_pooled(counts, [len(each.examples) for each in sources], most)), {}
            if self._byte_counter:
                bits["bits_per_byte"] = pooled.pop(_TEXT_LOSS) / np.log(2) / (pooled.pop(_BYTES) or np.nan)
            try:
                metrics = {"loss": float(pooled["loss"] / pooled["weight"]), **bits, **dataset.task.metrics(pooled)}
            except KeyError as name:
                raise UserError(f"The task's metrics reads {name}, which is not among its loss's counts.") from name
            for each, own in zip(sources, counts, strict=True):
                if (part := each.parts[0]).source is not None:
                    metrics[f"{part.name}/loss"] = float(own["loss"] / (own["weight"] or np.nan))
            for scorer in self._scorers:
                metrics |= scorer([each.text for each in outputs], [each.reference for each in predictions])
            if self._task_scores and outputs:
                metrics |= dataset.task.score_outputs(outputs, [each.record for each in predictions])
            return {f"{_prefix(dataset)}/{name}": float(value) for name, value in metrics.items()}

        return self._backend.world.on_main(score)

    def _counts(self, dataset: Dataset, most: int | None) -> Counts:
        """Adds up the task's loss and counts. A loss on whole steps is taken on steps of the training's size."""
        objective = (_DecoderScoring if self._byte_counter else Objective)(dataset.task)
        indices = sample(len(dataset.examples), most, _KEY)
        size = len(indices)
        if objective.spans_step:  # a file's neighbours may be alike, and a training step's are not
            indices, size = indices[permute(np.arange(size), size, _KEY)], self._settings.train.batch_size
        with self._backend.evaluating():
            steps = (indices[start : start + size] for start in range(0, len(indices), size))
            own = add_up(track((sums for step in steps for sums in self._sums(objective, dataset, step)), "Scoring"))
        return add_up(self._backend.world.gather(own))

    def _sums(self, objective: Objective, dataset: Dataset, indices: Ints) -> Iterator[dict[str, Any]]:
        """Yields this rank's sums for each of a step's micro-batches, and then those of the step as a whole."""
        backend, world, features = self._backend, self._backend.world, []
        limit = self._memory.limit(dataset)
        for batch, examples in dataset.micro_batches(indices, _KEY, limit, world.rank, world.size):
            if world.any(self._signalled()):
                raise Interrupted
            marked, totals = self._with_totals(batch)
            with explaining_oom(max(1, examples)):
                _, sums, own = backend.forward(objective.forward, backend.network.load(marked, backend.hardware.device))
            if examples:
                features.append(own)
                yield {name: each.cpu().numpy() for name, each in sums.items()} | totals
        if objective.spans_step and (whole := gather_features(backend, features)) and world.is_main:
            yield {name: each.cpu().numpy() for name, each in objective.step_loss(whole, 1)[1].items()}

    def _with_totals(self, batch: Batch) -> tuple[Batch, dict[str, Any]]:
        """Returns the batch, which for a decoder marks the labels that are text, and the divisors of its losses."""
        totals = {"weight": np.float64(batch.weight)}
        if self._byte_counter is None:
            return batch, totals
        sizes, is_text = self._byte_counter.count(batch.tokens.values[batch.rows], batch.targets)
        weights = np.ones(len(sizes), np.float32) if batch.weights is None else batch.weights
        return replace(batch, extras={**batch.extras, _IS_TEXT: is_text}), totals | {_BYTES: sizes @ weights}


class _DecoderScoring(Objective):
    """Adds to the usual cross-entropy the part of it that is on text, rather than on special tokens."""

    def forward(self, network: Network, inputs: Inputs) -> tuple[Tensor, Sums, Features]:
        losses, guesses = network.scores(inputs)
        losses = losses * inputs.weights
        counts = {**self.task.count(guesses, inputs), _TEXT_LOSS: (losses * inputs.extras[_IS_TEXT]).sum()}
        return *checked_loss("loss", (losses.sum(), counts)), {}


def predict(
    settings: Settings,
    backend: Backend,
    task: Task,
    inputs: Sequence[Record],
    numbers: Sequence[int],
    signalled: Callable[[], bool] = lambda: False,
) -> tuple[list[Output], int]:
    """Returns the task's output for each input, and how many inputs were truncated.

    What is sampled for an input follows from the seed and its number.
    """
    if not inputs:
        return [], 0
    world = backend.world
    size = _INPUTS_PER_BATCH if settings.train.micro_batch_size == "auto" else settings.train.micro_batch_size
    by_length = sorted(range(len(inputs)), key=lambda place: -len(input_text(task, inputs[place])))
    own, truncated = by_length[world.rank :: world.size], 0
    outputs: dict[int, Output] = {}

    def heed_signal(*_: object) -> None:
        if signalled():
            raise Interrupted

    with (
        explaining_oom(size, "; or, in training, eval.generate_examples=0"),
        backend.predicting() as network,
        network.model.get_input_embeddings().register_forward_pre_hook(heed_signal),  # at every token
        suppress(Interrupted),
    ):
        for places in track([own[start : start + size] for start in range(0, len(own), size)], "Generating"):
            seeds = [key_of(settings.seed, numbers[place]) for place in places]
            predictor = Predictor(network, backend.hardware.device, settings.generation, seeds)
            predicted = task.predict(predictor, [inputs[place] for place in places])
            if len(predicted) != len(places):
                raise UserError(
                    f"The task's predict gave {len(predicted)} outputs for {len(places)} inputs. Give one each."
                )
            outputs |= dict(zip(places, map(as_output, predicted), strict=True))
            truncated += len(predictor.truncated)
    if world.any(signalled()):
        raise Interrupted
    gathered = {place: output for each in world.gather(outputs) for place, output in each.items()}
    return [gathered[place] for place in range(len(inputs))], sum(world.gather(truncated))


def input_text(task: Task, record: Record) -> str:
    return "\t".join(map(task.encoder.text, record.values.values()))


def _prefix(dataset: Dataset) -> str:
    return "test" if dataset.split == "test" else "eval"


def _records_for_loss(dataset: Dataset, most: int | None) -> Ints | None:
    """Returns the numbers of the records that the loss is taken on, through all parts, if each is one example."""
    numbers, before = [], 0
    for part in dataset.parts:
        if type(part.examples) not in (WholeRecords, GroupedRecords):
            return None
        assert isinstance(part.examples, WholeRecords)
        numbers.append(before + part.examples.records[sample(len(part.examples), most, _KEY)])
        before += len(part.cache.records())
    return np.concatenate(numbers)


def _pooled(counts: Sequence[Counts], sizes: Sequence[int], most: int | None) -> Counts:
    """Adds up the sources' counts. A sample stands for its whole source, so that a small one does not weigh more."""
    scales = [size / min(size, most or size) for size in sizes]
    pooled = add_up(
        {name: scale / min(scales) * value for name, value in each.items()}
        for scale, each in zip(scales, counts, strict=True)
    )
    return pooled | {"weight": pooled["weight"] or np.nan}


def _records(dataset: Dataset, numbers: Ints) -> Iterator[Record]:
    """Yields those with these ascending numbers, counting through all the parts."""
    for part in dataset.parts:
        records = part.cache.records()
        yield from (records[number] for number in numbers[numbers < len(records)])
        numbers = numbers[numbers >= len(records)] - len(records)

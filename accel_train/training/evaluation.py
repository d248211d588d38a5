"""Runs a model on a data set, for its counts and outputs. The ranks share the work, and each example counts once."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import NamedTuple

from accel_train.config.settings import Settings
from accel_train.console import track
from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints, key_of
from accel_train.data.records import Record
from accel_train.data.sampler import split_step
from accel_train.data.tokens.byte_counts import ByteCounter
from accel_train.distributed.backend import Backend
from accel_train.distributed.hardware import explaining_oom
from accel_train.errors import UserError
from accel_train.generation.predictor import Predictor
from accel_train.metrics.scorers import Scorer, load_metric
from accel_train.models.kinds import ModelKind
from accel_train.models.networks.base import Network
from accel_train.plan.dataset import Dataset
from accel_train.plan.memory import MemoryPlanner
from accel_train.tasks.base import Counts, Task, overrides
from accel_train.tasks.outputs import Output, as_output
from accel_train.training.objective import Features
from accel_train.training.scoring import KEY, Prediction, Scoring, Tallies, on_host, tallied
from accel_train.training.step import gather_features

_INPUTS_PER_BATCH = 16

Answer = Callable[[Sequence[Record], Sequence[int]], Sequence[Output]]
"""It takes inputs and a number for each, and returns their outputs."""


class Interrupted(Exception):
    """An evaluation was given up, on all ranks, because one was told to stop."""


class Evaluation(NamedTuple):
    """It holds a data set's metrics, and what they were made from."""

    scoring: Scoring
    metrics: dict[str, float]
    tallies: Tallies
    predictions: list[Prediction]


class Evaluator:
    """Takes the loss on a data set's examples, and gets the outputs for its records."""

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        memory: MemoryPlanner,
        dataset: Dataset,
        signalled: Callable[[], bool] = lambda: False,
    ) -> None:
        """Loads a data set's metrics now, so that one which cannot work is refused before any training."""
        self.settings, self.backend, self.memory, self.signalled = settings, backend, memory, signalled
        self._extra, task = [load_metric(name) for name in settings.eval.metrics], dataset.task
        if self._extra and not settings.eval.generate_examples:
            raise UserError("eval.metrics score outputs, and eval.generate_examples=0 makes none. Raise that.")
        self._scorers: dict[str, list[Scorer]] = {}
        self._scorers_of(dataset)
        has_bits = task.kind is ModelKind.CAUSAL and not overrides(task, "loss", "step_loss")
        self._byte_counter = ByteCounter(task.tokenizer) if has_bits else None

    def metric_names(self, dataset: Dataset) -> Iterator[str]:
        """Yields what `evaluate` will give, the quickest to find first. Most are found by scoring one example."""
        yield "eval/loss"
        if overrides(dataset.task, "step_loss", "score_outputs"):  # which one example may not satisfy
            yield from self.evaluate(dataset).metrics
            return
        scoring = replace(self._scoring(dataset), settings=self.settings.replacing(eval={"max_examples": 1}))
        tallies = self._tallies(scoring)
        yield from self._metrics(scoring, tallies, [])
        yield from self._metrics(scoring, tallies, [Prediction("a", Output("a"), "a", Record({}, ""), 0)])

    def evaluate(self, dataset: Dataset) -> Evaluation:
        """Scores the samples of a validation set that the settings ask for, or the whole of a test set."""
        scoring = self._scoring(dataset)
        predictions, tallies = self.predictions(scoring, scoring.asked), self._tallies(scoring)
        return Evaluation(scoring, self._metrics(scoring, tallies, predictions), tallies, predictions)

    def predictions(self, scoring: Scoring, numbers: Ints) -> list[Prediction]:
        def answer(inputs: Sequence[Record], seeds: Sequence[int]) -> list[Output]:
            return predict(self.settings, self.backend, scoring.dataset.task, inputs, seeds, self.signalled)[0]

        return answered(scoring, numbers, answer)

    def _scoring(self, dataset: Dataset) -> Scoring:
        return Scoring(self.settings, dataset, self._scorers_of(dataset), self._byte_counter)

    def _scorers_of(self, dataset: Dataset) -> list[Scorer]:
        """A task may choose them by a split's records, as it does for calls to tools."""
        if dataset.split not in self._scorers and self.settings.eval.generate_examples:
            self._scorers[dataset.split] = [*dataset.task.scorers(), *self._extra]
        return self._scorers.get(dataset.split, [])

    def _metrics(self, scoring: Scoring, tallies: Tallies, predictions: Sequence[Prediction]) -> dict[str, float]:
        return self.backend.world.on_main(lambda: scoring.metrics(tallies, predictions))

    def _tallies(self, scoring: Scoring) -> Tallies:
        sums = self._sums_of_steps if scoring.objective.spans_step else self._sums
        every = (
            ((number, group), counts)
            for number, (source, steps) in enumerate(zip(scoring.sources, scoring.steps, strict=True))
            for group, counts in sums(scoring, source, steps)
        )
        with self.backend.evaluating():
            own = tallied(track(every, "Scoring"))
        return tallied(item for each in self.backend.world.gather(own) for item in each.items())

    def _sums(self, scoring: Scoring, source: Dataset, steps: list[tuple[int, Ints]]) -> Iterator[tuple[int, Counts]]:
        """Yields this rank's counts. The groups' micro-batches are dealt out together, so few ranks run fillers."""
        world, limit = self.backend.world, self.memory.limit(source)
        ranks = -(-world.size // len(steps))
        work = [
            (group, indices[places])
            for group, indices in steps
            for own in map(split_step(source.examples.lengths(indices), ranks, limit).__getitem__, range(ranks))
            for places in own
            if len(places)
        ]
        for turn in range(world.rank, len(work) + -len(work) % world.size, world.size):
            group, indices = work[turn] if turn < len(work) else (None, work[-1][1][-1:])
            counts, _ = self._forward(scoring, source.collate(indices, KEY), len(indices))
            if group is not None:
                yield group, counts

    def _sums_of_steps(
        self, scoring: Scoring, source: Dataset, steps: list[tuple[int, Ints]]
    ) -> Iterator[tuple[int, Counts]]:
        """Does the same for a loss on whole steps, which the first rank takes from all the ranks' features."""
        world, limit = self.backend.world, self.memory.limit(source)
        for group, indices in steps:
            features = []
            for batch, examples in source.micro_batches(indices, KEY, limit, world.rank, world.size):
                counts, own = self._forward(scoring, batch, examples)
                if examples:
                    features.append(own)
                    yield group, counts
            if (whole := gather_features(self.backend, features)) and world.is_main:
                yield group, on_host(scoring.objective.step_loss(whole, 1)[1])

    def _forward(self, scoring: Scoring, batch: Batch, examples: int) -> tuple[Counts, Features]:
        backend = self.backend
        if backend.world.any(self.signalled()):
            raise Interrupted
        marked, totals = scoring.with_totals(batch)
        with explaining_oom(max(1, examples)):
            inputs = backend.network.load(marked, backend.hardware.device)
            _, sums, features = backend.forward(scoring.objective.forward, inputs)
        return on_host(sums) | totals, features


def answered(scoring: Scoring, numbers: Ints, answer: Answer) -> list[Prediction]:
    """Asks all the questions of the records with these ascending numbers."""
    task, records = scoring.dataset.task, (part.cache.records()[at] for part, at in scoring.records(numbers))
    asked = [
        (number, key_of(number, turn) if turn else number, record, *question)
        for number, record in zip(numbers.tolist(), records, strict=True)
        for turn, question in enumerate(task.questions(record))
    ]
    outputs = answer([given for *_, given, _ in asked], [seed for _, seed, *_ in asked])
    return [
        Prediction(input_text(task, given), output, reference, record, number)
        for (number, _, record, given, reference), output in zip(asked, outputs, strict=True)
    ]


@contextmanager
def predicting(backend: Backend, signalled: Callable[[], bool]) -> Iterator[Network]:
    """Yields a network that each rank runs at its own pace. A signal to any of them ends the block on all."""

    def heed_signal(*_: object) -> None:
        if signalled():
            raise Interrupted

    with (
        backend.predicting() as network,
        network.model.get_input_embeddings().register_forward_pre_hook(heed_signal),  # at every token
        suppress(Interrupted),
    ):
        yield network
    if backend.world.any(signalled()):
        raise Interrupted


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
    remedy = "; or, in training, eval.generate_examples=0"
    with explaining_oom(size, remedy), predicting(backend, signalled) as network:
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
    gathered = {place: output for each in world.gather(outputs) for place, output in each.items()}
    return [gathered[place] for place in range(len(inputs))], sum(world.gather(truncated))


def input_text(task: Task, record: Record) -> str:
    return "\t".join(map(task.encoder.text, record.values.values()))

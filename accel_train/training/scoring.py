"""Chooses what of a data set is scored, and turns what a model made of that into metrics. It runs no model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from accel_train.config.settings import Settings
from accel_train.data.batch import Batch
from accel_train.data.examples import Blocks, GroupedRecords, WholeRecords
from accel_train.data.hashing import Ints, permute, sample
from accel_train.data.records import Record
from accel_train.data.tokens.byte_counts import ByteCounter
from accel_train.errors import UserError
from accel_train.metrics.classes import is_detail, limited_by_rare_classes
from accel_train.metrics.intervals import GROUPS, Estimate, batch_means, jackknife
from accel_train.metrics.scorers import Scorer
from accel_train.models.kinds import ModelKind
from accel_train.models.networks.base import Inputs, Network
from accel_train.plan.dataset import Dataset, Part
from accel_train.tasks.base import Counts, overrides
from accel_train.tasks.outputs import Output
from accel_train.training.objective import Features, Objective, Sums, add_up, checked_loss

SAMPLES_KEPT = 8
KEY = 0
"""It does not come from the seed, so that every run is scored on the same examples, with the same masks."""
_MOST_JACKKNIFED, _MOST_RANKED = 10_000, 1000
"""Outputs are scored once for each group, so an interval takes only so many. Retrieval costs their square."""
_IS_TEXT, _TEXT_LOSS, _BYTES = "_is_text", "_text_loss", "_bytes"

Tallies = Mapping[tuple[int, int], Counts]
"""These are the totals of a model's counts, by source and group."""


class Prediction(NamedTuple):
    """It holds a model's output for a record, between that record's input and its reference."""

    input: str
    output: Output
    reference: str
    record: Record
    number: int
    """This is the record's, counting through the data set's parts. A chat has a prediction for each answer."""

    def as_texts(self) -> dict[str, str]:
        return {"input": self.input, "output": self.output.text, "reference": self.reference}


@dataclass(frozen=True)
class Scoring:
    """The same settings choose the same examples and records for any model, so scores can be compared in pairs."""

    settings: Settings
    dataset: Dataset
    scorers: Sequence[Scorer]
    byte_counter: ByteCounter | None

    @cached_property
    def sources(self) -> list[Dataset]:
        return [each for each in self.dataset.apart() if len(each.examples)]

    @cached_property
    def objective(self) -> Objective:
        return (_DecoderScoring if self.byte_counter else Objective)(self.dataset.task)

    @cached_property
    def steps(self) -> list[list[tuple[int, Ints]]]:
        """Gives each source's examples, a few at a time, with the group that they count in, for intervals."""
        numbers = count()
        return [[(next(numbers) % GROUPS, step) for step in self._steps(each)] for each in self.sources]

    @property
    def example_count(self) -> int:
        return sum(len(indices) for steps in self.steps for _, indices in steps)

    @cached_property
    def record_count(self) -> int:
        return sum(len(part.cache.records()) for part in self.dataset.parts)

    @cached_property
    def records_of_examples(self) -> Ints | None:
        """Gives the numbers of the records that the loss is taken on, if each is one example."""
        numbers, before = [], 0
        for part in self.dataset.parts:
            if (examples := one_for_each_record(part)) is None:
                return None
            numbers.append(before + examples.records[sample(len(examples), self._most, KEY)])
            before += len(part.cache.records())
        return np.concatenate(numbers)

    @cached_property
    def asked(self) -> Ints:
        """Gives the numbers of the records whose outputs are scored or, if none are, of a few samples."""
        wanted = self.settings.eval.generate_examples
        if not self.scores_outputs:
            return sample(self.record_count, min(wanted, SAMPLES_KEPT), KEY)
        is_cheap = self.dataset.task.kind in (ModelKind.CLASSIFIER, ModelKind.EMBEDDER)  # no dearer than a loss
        if is_cheap and self.records_of_examples is not None:
            return self.records_of_examples
        return sample(self.record_count, None if self.dataset.split == "test" else wanted, KEY)

    @property
    def scores_outputs(self) -> bool:
        return bool(self.scorers) or self._task_scores

    def records(self, numbers: Ints) -> Iterator[tuple[Part, int]]:
        """Yields the part of each of these ascending records, and its number there."""
        for part in self.dataset.parts:
            size = len(part.cache.records())
            yield from ((part, number) for number in numbers[numbers < size].tolist())
            numbers = numbers[numbers >= size] - size

    def with_totals(self, batch: Batch) -> tuple[Batch, dict[str, Any]]:
        """Returns the batch, which for a decoder marks the labels that are text, and the divisors of its losses."""
        totals = {"weight": np.float64(batch.weight)}
        if self.byte_counter is None:
            return batch, totals
        sizes, is_text = self.byte_counter.count(batch.tokens.values[batch.rows], batch.targets)
        weights = np.ones(len(sizes), np.float32) if batch.weights is None else batch.weights
        return replace(batch, extras={**batch.extras, _IS_TEXT: is_text}), totals | {_BYTES: sizes @ weights}

    def metrics(self, tallies: Tallies, predictions: Sequence[Prediction]) -> dict[str, float]:
        """Returns them under their keys in the log."""
        metrics = self._of_counts([*tallies.items()]) | self._of_texts(predictions) | self._of_outputs(predictions)
        if self.scores_outputs and not np.array_equal(self.records_of_examples, self.asked):  # type: ignore[arg-type]
            metrics |= {"examples": self.example_count, "generated_examples": len(self.asked)}
        prefix = "test" if self.dataset.split == "test" else "eval"
        return {f"{prefix}/{name}": value for name, value in metrics.items()}

    def estimates(self, tallies: Tallies, predictions: Sequence[Prediction], *, constant: bool = False) -> "Estimates":
        """Returns the main metrics of whichever of the two there are. A record's predictions stay in one group.

        A `constant` answer does as well on any record of a class, so a rare class leaves no doubt about it.
        """
        of_counts = jackknife(self._of_counts, [*tallies.items()], [group for _, group in tallies]) if tallies else {}
        places = np.searchsorted(self.asked, [each.number for each in predictions])
        groups = (permute(places, len(self.asked), KEY) % GROUPS).tolist()
        most = _MOST_RANKED if self.dataset.task.kind is ModelKind.EMBEDDER else _MOST_JACKKNIFED
        of_outputs = batch_means(self._of_texts, predictions, groups)
        of_outputs |= jackknife(self._of_outputs, predictions, groups, most)
        both = of_counts | of_outputs if constant else limited_by_rare_classes(of_counts | of_outputs)
        return Estimates(*({key: both[key] for key in each if not is_detail(key)} for each in (of_counts, of_outputs)))

    def _steps(self, source: Dataset) -> list[Ints]:
        """Mixes a file's neighbours, which may be alike. Blocks stay in order, so a document's fall in one group."""
        indices = sample(len(source.examples), self._most, KEY)
        mixed = indices[permute(np.arange(len(indices)), len(indices), KEY)]
        if self.objective.spans_step:  # such a loss depends on the size of a step
            return np.split(mixed, range(size := self.settings.train.batch_size, len(mixed), size))
        steps = np.array_split(indices if isinstance(source.examples, Blocks) else mixed, min(GROUPS, len(indices)))
        return list(map(np.sort, steps))

    def _of_counts(self, tallies: Sequence[tuple[tuple[int, int], Counts]]) -> dict[str, float]:
        """Scores all the sources together, and each one's loss. A sample stands for its whole source."""
        sizes = [len(each.examples) for each in self.sources]
        scales = [size / min(size, self._most or size) for size in sizes]
        counts = [add_up(each for (source, _), each in tallies if source == number) for number in range(len(sizes))]
        pooled = add_up(
            {name: scale / min(scales) * value for name, value in each.items()}
            for scale, each in zip(scales, counts, strict=True)
        )
        pooled["weight"], bits = pooled["weight"] or np.nan, {}
        if self.byte_counter:
            bits["bits_per_byte"] = pooled.pop(_TEXT_LOSS) / np.log(2) / (pooled.pop(_BYTES) or np.nan)
        try:
            metrics = {"loss": pooled["loss"] / pooled["weight"], **bits, **self.dataset.task.metrics(pooled)}
        except KeyError as name:
            raise UserError(f"The task's metrics reads {name}, which is not among its loss's counts.") from name
        for each, own in zip(self.sources, counts, strict=True):
            if own and (part := each.parts[0]).source is not None:
                metrics[f"{part.name}/loss"] = own["loss"] / (own["weight"] or np.nan)
        return _floats(metrics)

    def _of_texts(self, predictions: Sequence[Prediction]) -> dict[str, float]:
        outputs, references = [each.output.text for each in predictions], [each.reference for each in predictions]
        return _floats({name: value for scorer in self.scorers for name, value in scorer(outputs, references).items()})

    def _of_outputs(self, predictions: Sequence[Prediction]) -> dict[str, float]:
        if not (self._task_scores and predictions):
            return {}
        outputs, records = [each.output for each in predictions], [each.record for each in predictions]
        return _floats(self.dataset.task.score_outputs(outputs, records))

    @property
    def _most(self) -> int | None:
        return None if self.dataset.split == "test" else self.settings.eval.max_examples

    @property
    def _task_scores(self) -> bool:
        return bool(self.settings.eval.generate_examples) and overrides(self.dataset.task, "score_outputs")


class Estimates(NamedTuple):
    """These are one model's metrics, apart by what they were taken on: examples, or records' outputs."""

    of_counts: dict[str, Estimate]
    of_outputs: dict[str, Estimate]

    @property
    def all(self) -> dict[str, Estimate]:
        return self.of_counts | self.of_outputs


class _DecoderScoring(Objective):
    """Adds to the usual cross-entropy the part of it that is on text, rather than on special tokens."""

    def forward(self, network: Network, inputs: Inputs) -> tuple[Tensor, Sums, Features]:
        losses, guesses = network.scores(inputs)
        losses = losses * inputs.weights
        counts = {**self.task.count(guesses, inputs), _TEXT_LOSS: (losses * inputs.extras[_IS_TEXT]).sum()}
        return *checked_loss("loss", (losses.sum(), counts)), {}


def tallied(sums: Iterable[tuple[tuple[int, int], Counts]]) -> Tallies:
    """Adds up those that have the same source and group."""
    tallies: dict[tuple[int, int], Counts] = {}
    for key, counts in sums:
        tallies[key] = add_up([tallies.get(key, {}), counts])
    return dict(sorted(tallies.items()))


def on_host(sums: Sums) -> dict[str, Any]:
    return {name: each.cpu().numpy() for name, each in sums.items()}


def one_for_each_record(part: Part) -> WholeRecords | None:
    """Returns the part's examples, if no record makes more than one and none is made of several."""
    examples = part.examples
    return examples if type(examples) is WholeRecords or type(examples) is GroupedRecords else None


def _floats(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {name: float(value) for name, value in metrics.items()}

"""Scores the answers that need no model, on the very examples and records that a model was scored on."""

import io
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from accel_train.console import warn
from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints, sample
from accel_train.data.records import Record
from accel_train.files import write_bytes
from accel_train.generation.predictor import Predictor
from accel_train.metrics.intervals import Estimate
from accel_train.metrics.priors import Prior
from accel_train.models.networks.base import Inputs, Network
from accel_train.plan.dataset import Dataset
from accel_train.tasks.base import Counts, has_own_loss, has_standard_labels
from accel_train.tasks.outputs import Output, as_output
from accel_train.training.evaluation import Evaluation, answered
from accel_train.training.scoring import KEY, Estimates, Scoring, on_host, tallied

_CPU = torch.device("cpu")
_PRIOR_TOKENS = 4_000_000
_EXAMPLES_AT_ONCE = 256
_COMMON = 0.05
"""A reference that this share of the records have is an answer worth trying for all."""


def find_prior(dataset: Dataset) -> Prior | None:
    """Counts the targets of a sample of the examples."""
    if has_own_loss(dataset.task) and not has_standard_labels(dataset.task):
        return None  # its targets may mean anything, and a vocabulary's logits for so many examples would not fit
    size = len(dataset.examples)
    typical = dataset.examples.lengths(sample(size, 1000, KEY)).mean()
    indices = sample(size, 1 + int(_PRIOR_TOKENS / max(1, typical)), KEY)
    targets = np.concatenate([batch.targets for batch in _batches(dataset, indices)])
    if dataset.split != "train" and not dataset.task.kind.has_labels:
        targets = np.delete(targets, np.unique(targets, return_index=True)[1])  # so that no token predicts itself
    return dataset.task.prior(targets)


def write_prior(file: Path, prior: Prior) -> None:
    np.savez_compressed(content := io.BytesIO(), name=prior.name, logits=prior.logits)
    write_bytes(file, content.getvalue())


def read_prior(file: Path) -> Prior | None:
    with suppress(OSError, ValueError, EOFError, KeyError, BadZipFile), np.load(file) as saved:
        return Prior(str(saved["name"]), saved["logits"])
    return None


def trivial_baselines(evaluation: Evaluation, prior: Prior | None, skeleton: PreTrainedModel) -> dict[str, Estimates]:
    scoring, task = evaluation.scoring, evaluation.scoring.dataset.task
    baselines = {}
    if prior:
        try:
            baselines[prior.name] = _of_prior(scoring, _Blind(skeleton, prior.logits))
        except NotImplementedError:
            warn(f"The task's loss needs more of a model than its logits, so {prior.name} is left out.")
    for name, outputs in _trivial_outputs(evaluation).items():
        pairs = zip(evaluation.predictions, map(as_output, outputs), strict=True)
        baselines[name] = scoring.estimates({}, [each._replace(output=output) for each, output in pairs])
    if task.chance:
        baselines["chance"] = Estimates({name: Estimate.exact(value) for name, value in task.chance.items()}, {})
    return baselines


def _of_prior(scoring: Scoring, network: Network) -> Estimates:
    task = scoring.dataset.task.without_threshold()  # under which the commonest class might never be given
    scoring = replace(scoring, dataset=replace(scoring.dataset, task=task))

    def counts(batch: Batch) -> Counts:
        marked, totals = scoring.with_totals(batch)
        return on_host(scoring.objective.forward(network, network.load(marked, _CPU))[1]) | totals

    def answer(inputs: Sequence[Record], seeds: Sequence[int]) -> list[Output]:
        predictor = partial(Predictor, network, _CPU, scoring.settings.generation)
        spans = (slice(at, at + _EXAMPLES_AT_ONCE) for at in range(0, len(inputs), _EXAMPLES_AT_ONCE))
        return [as_output(each) for span in spans for each in task.predict(predictor(seeds[span]), inputs[span])]

    with torch.no_grad():
        tallies = tallied(
            ((number, group), counts(batch))
            for number, (source, steps) in enumerate(zip(scoring.sources, scoring.steps, strict=True))
            for group, indices in steps
            for batch in _batches(source, indices)
        )
        labels = scoring.scores_outputs and task.kind.has_labels  # one token over and over is no text
        return scoring.estimates(tallies, answered(scoring, scoring.asked, answer) if labels else [], constant=True)


def _trivial_outputs(evaluation: Evaluation) -> dict[str, Sequence[str | Output]]:
    scoring, predictions, task = evaluation.scoring, evaluation.predictions, evaluation.scoring.dataset.task
    if not predictions:
        return {}
    records = {each.number: each.record for each in predictions}.values()
    outputs = dict(task.trivial_outputs([given for record in records for given, _ in task.questions(record)]))
    if not scoring.scores_outputs:
        if outputs:
            warn(f"No metric scores outputs, so {' and '.join(outputs)} is left out. Give the task score_outputs.")
        return {}
    [(commonest, count)] = Counter(each.reference for each in predictions).most_common(1)
    if task.reads("generation.") and count >= max(2, _COMMON * len(predictions)):
        outputs["the commonest answer"] = [commonest] * len(predictions)
    return outputs


def _batches(dataset: Dataset, indices: Ints) -> Iterator[Batch]:
    for start in range(0, len(indices), _EXAMPLES_AT_ONCE):
        yield dataset.collate(indices[start : start + _EXAMPLES_AT_ONCE], KEY)


class _Blind(Network):
    """It gives the same logits at every label, so a task scores it as it would a model."""

    def __init__(self, skeleton: PreTrainedModel, logits: np.ndarray) -> None:
        super().__init__(skeleton)
        self._logits = torch.from_numpy(logits).float()

    @property
    def head(self) -> None:
        return None

    def arguments(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        return {}

    def forward(self, inputs: Inputs) -> Tensor:
        return self._logits.expand(len(inputs.rows), -1)

    def scores(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        return -self._logits.log_softmax(0)[inputs.targets], self._logits.argmax().expand(len(inputs.rows))

"""Runs a task's `predict` without the model, to learn what the task does not say.

With no tokens, that shows whether an input is sound, how long it is and what is to be decoded; with the tokens so far,
the text so far.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.records import Record
from accel_train.generation.decoding import Job, jobs_of
from accel_train.generation.predictor import Predictor, T
from accel_train.generation.prompt import Prompt
from accel_train.models.networks.base import Inputs
from accel_train.tasks.outputs import Output, as_output


class Predicts(Protocol):
    """This is the part of a task that a dry run uses."""

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> Sequence[str | Output]: ...


@dataclass
class TokenCounts:
    """Counts the tokens of one input and its output."""

    read: int = 0
    cut_off: int = 0
    positions: int = 0
    written: int = 0


class NeedsModel(Exception):
    """Stops a task where it asks for a prompt to be decoded or, with no job, for a forward pass."""

    def __init__(self, job: Job | None = None) -> None:
        self.job = job


@dataclass(frozen=True)
class DryRunPredictor(Predictor):
    """Measures one input, and returns the outputs that it was handed. When it has none, it stops the task."""

    outputs: list[list[int]] = field(default_factory=list)
    """Each call of `generate` takes the next."""
    size: TokenCounts = field(default_factory=TokenCounts)
    runs_forward: bool = False
    """With this, only decoding stops the task."""
    results: dict[Hashable, tuple[Sequence[Record], Any]] | None = None
    """These are the inputs and results of `once`, which all copies share."""

    def remembering(self) -> Self:
        """Returns a copy for one request, which prepares each input once however often it is replayed."""
        return replace(self, results={})

    def run(self, task: Predicts, record: Record) -> Output | Job | None:
        """Returns the task's output, or what it needs decoded first, or None if it needs a forward pass.

        It raises what the task would for this input.
        """
        try:
            [output] = task.predict(self, [record])
        except NeedsModel as need:
            return need.job
        return as_output(output)

    def replay(self, task: Predicts, record: Record, outputs: Sequence[list[int]]) -> Output | Job | None:
        """Runs the task again with these outputs, and leaves `size` as it is."""
        return replace(self, outputs=list(outputs), size=TokenCounts()).run(task, record)

    def once(self, method: Callable[..., T], inputs: Sequence[Record], *arguments: Hashable) -> T:
        if self.results is None:
            return super().once(method, inputs, *arguments)
        key = method, tuple(map(id, inputs)), arguments
        if key not in self.results:  # the inputs are kept, so that no others can get their ids
            self.results[key] = tuple(inputs), super().once(method, inputs, *arguments)
        return self.results[key][1]

    def cut(self, inputs: Ragged, most: Ints | int) -> Ragged:
        kept = super().cut(inputs, most)
        self.size.cut_off += len(inputs.values) - len(kept.values)
        return kept

    def _loaded(self, batch: Batch) -> list[Inputs]:
        return super()._loaded(batch) if self.runs_forward else [self.load(batch)]

    def load(self, batch: Batch) -> Inputs:
        if self.runs_forward:
            return super().load(batch)
        self.size.read, self.size.written = len(batch.tokens.values), len(batch.rows)
        self.size.positions = int(batch.position_ids.max(initial=0)) + 1
        raise NeedsModel

    def generate(self, prompts: Sequence[Prompt], end_ids: Sequence[int], banned_ids: Sequence[int]) -> list[list[int]]:
        if self.outputs:
            return [self.outputs.pop(0)]
        self.size.read, self.size.positions = len(prompts[0].ids), max(prompts[0].position_ids, default=0) + 1
        raise NeedsModel(jobs_of(prompts, self.generation, self.seeds, end_ids, banned_ids)[0])

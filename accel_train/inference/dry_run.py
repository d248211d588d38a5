"""Runs a task's `predict` without the model, to learn what the task does not say.

With no tokens, that shows whether an input is sound and how long it is; with the tokens so far, the text so far.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.records import Record
from accel_train.generation.predictor import Predictor
from accel_train.generation.prompt import Prompt
from accel_train.tasks.base import Task
from accel_train.tasks.outputs import as_output


@dataclass
class TokenCounts:
    """Counts the tokens of one input and its output."""

    read: int = 0
    cut_off: int = 0
    positions: int = 0
    written: int = 0


class _NeedsModel(Exception):
    pass


@dataclass(frozen=True)
class DryRunPredictor(Predictor):
    """Measures one input, and returns the outputs that it was handed. When it has none, it stops the task."""

    outputs: list[list[int]] = field(default_factory=list)
    size: TokenCounts = field(default_factory=TokenCounts)

    def run(self, task: Task, record: Record) -> str | None:
        """Returns the task's output, or None if that needs the model. It raises what the task would for this input."""
        with suppress(_NeedsModel):
            return as_output(task.predict(self, [record])[0]).text
        return None

    def cut(self, inputs: Ragged, most: Ints | int) -> Ragged:
        kept = super().cut(inputs, most)
        self.size.cut_off += len(inputs.values) - len(kept.values)
        return kept

    def _loaded(self, batch: Batch) -> NoReturn:
        self.load(batch)

    def load(self, batch: Batch) -> NoReturn:
        self.size.read, self.size.written = len(batch.tokens.values), len(batch.rows)
        self.size.positions = int(batch.position_ids.max(initial=0)) + 1
        raise _NeedsModel

    def generate(self, prompts: Sequence[Prompt], end_ids: Sequence[int], banned_ids: Sequence[int]) -> list[list[int]]:
        if self.outputs:
            return [self.outputs.pop()]
        self.size.read, self.size.positions = len(prompts[0].ids), max(prompts[0].position_ids, default=0) + 1
        raise _NeedsModel

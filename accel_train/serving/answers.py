"""One choice of a request, from its input to the last piece of its text.

A task says only how whole inputs become whole outputs. The rest is learned by running its `predict` on a stand-in for
the model: with no tokens, whether the input is sound and how long it is; with the tokens so far, the text so far.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from accel_train.config.generation import GenerationSettings
from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints, key_of
from accel_train.data.ragged import Ragged
from accel_train.data.schema import Record
from accel_train.inference.predictor import Predictor
from accel_train.inference.prompt import Prompt
from accel_train.inference.search import Search
from accel_train.serving.asks import ApiError, Ask
from accel_train.tasks.base import Task
from accel_train.training.engine import Engine


@dataclass
class Size:
    """In tokens."""

    read: int = 0
    cut_off: int = 0
    positions: int = 0
    written: int = 0


class Piece(NamedTuple):
    """More of one choice's text. Its last piece has a reason, and its final size."""

    choice: int
    text: str
    reason: Literal["stop", "length"] | None
    size: Size


@dataclass
class Order:
    """A request, as it passes between the server's thread and the model's."""

    ask: Ask
    generation: GenerationSettings
    seed: int
    emit: Callable[[Piece | ApiError], object]
    is_open: bool = True

    def fail(self, error: ApiError) -> None:
        self.is_open = False
        self.emit(error)


class _NeedsModel(Exception):
    pass


@dataclass(frozen=True)
class _StandIn(Predictor):
    """Measures one input, and gives the outputs that it was handed. When it has none, the task goes no further."""

    outputs: list[list[int]] = field(default_factory=list)
    size: Size = field(default_factory=Size)

    def cut(self, inputs: Ragged, most: Ints | int) -> Ragged:
        kept = super().cut(inputs, most)
        self.size.cut_off += len(inputs.values) - len(kept.values)
        return kept

    def guess(self, batch: Batch) -> list[int]:
        self.size.read, self.size.written = len(batch.tokens.values), len(batch.rows)
        self.size.positions = int(batch.position_ids.max(initial=0)) + 1
        raise _NeedsModel

    def generate(self, prompts: Sequence[Prompt], end_ids: Sequence[int], banned_ids: Sequence[int]) -> list[list[int]]:
        if self.outputs:
            return [self.outputs.pop()]
        self.size.read, self.size.positions = len(prompts[0].ids), max(prompts[0].position_ids, default=0) + 1
        raise _NeedsModel


def check_input(engine: Engine, task: Task, record: Record) -> None:
    """Raises what the task would, given this input, and does not run the model."""
    with suppress(_NeedsModel):
        task.predict(
            _StandIn(engine.network, engine.hardware.device, engine.blueprint.settings.generation, [0]), [record]
        )


class Answer:
    def __init__(self, engine: Engine, task: Task, order: Order, choice: int, record: Record) -> None:
        """Raises what the task would, given this input."""
        self.order, self.record, self.seed = order, record, key_of(order.seed, choice)
        self._engine, self._task, self._choice = engine, task, choice
        self._sent, self._is_finished, self._ran_out = "", False, False
        self.size = Size()
        self._replay([], self.size)
        # Beams change their minds, and a text with gaps is filled in its middle: neither is known before its end.
        is_watched = (order.ask.stream or bool(order.ask.stop)) and order.generation.beams == 1
        self._grows_at_end = is_watched and self._text([]) == ""

    @property
    def is_wanted(self) -> bool:
        return self.order.is_open and not self._is_finished

    def follow(self, search: Search) -> None:
        """Called after each token of the batch. Says what is new, and stops a search that is of no more use."""
        if self.is_wanted and not search.drafts:
            self._ran_out = len(search.output) == search.max_tokens
            self.size.written = len(search.output) + (not self._ran_out)  # with the end token
            if (text := self._text(search.output)) is not None:
                self.finish(text)
        elif self.is_wanted and self._grows_at_end:
            self.size.written = len(search.drafts[0].tokens)
            self._grow(self._text(search.drafts[0].tokens) or "")
        if search.drafts and not self.is_wanted:
            search.stop()

    def finish(self, text: str) -> None:
        if self.is_wanted:
            self._is_finished = True
            end = min((text.index(stop) for stop in self.order.ask.stop if stop in text), default=None)
            self._send(text[:end], "length" if self._ran_out and end is None else "stop")

    def _grow(self, text: str) -> None:
        ask = self.order.ask
        if text.endswith("\ufffd"):  # in the middle of a character
            return
        if any(stop in text for stop in ask.stop):
            self.finish(text)
        elif ask.stream:
            certain = len(text) - max(map(len, ask.stop), default=1) + 1  # the rest may be the start of a stop
            if certain > len(self._sent):
                self._send(text[:certain], None)

    def _send(self, text: str, reason: Literal["stop", "length"] | None) -> None:
        self.order.emit(Piece(self._choice, text[len(self._sent) :], reason, self.size))
        self._sent = text

    def _text(self, tokens: list[int]) -> str | None:
        """None if the task needs more of the model than these tokens."""
        return self._replay([tokens], Size())

    def _replay(self, outputs: list[list[int]], size: Size) -> str | None:
        network, device = self._engine.network, self._engine.hardware.device
        stand_in = _StandIn(network, device, self.order.generation, [self.seed], outputs=outputs, size=size)
        with suppress(_NeedsModel):
            return self._task.predict(stand_in, [self.record])[0]
        return None

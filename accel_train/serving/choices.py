"""Follows each choice of a request, from its input to the end of its text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from accel_train.config.settings import GenerationSettings
from accel_train.data.hashing import key_of
from accel_train.data.records import Record
from accel_train.distributed.backend import Backend
from accel_train.generation.decoding import BeamSearch
from accel_train.inference.dry_run import DryRunPredictor, TokenCounts
from accel_train.serving.protocol import ApiError, Delta, RequestBody
from accel_train.tasks.base import Task


@dataclass
class PendingRequest:
    """Carries a request between the server's thread and the model's."""

    body: RequestBody
    generation: GenerationSettings
    seed: int
    emit: Callable[[Delta | ApiError], object]
    is_open: bool = True

    def fail(self, error: ApiError) -> None:
        if self.is_open:
            self.is_open = False
            self.emit(error)


class Choice:
    """Turns one completion's tokens into text as they come, and applies the request's stop strings."""

    def __init__(self, backend: Backend, task: Task, pending: PendingRequest, index: int, record: Record) -> None:
        """Measures the input, and raises what the task would for it."""
        self.pending, self.record, self.seed = pending, record, key_of(pending.seed, index)
        self._backend, self._task, self._index = backend, task, index
        self._sent, self._is_finished, self._ran_out = "", False, False
        self.size = TokenCounts()
        self._replay([], self.size)
        # Beams change their minds, and a text with gaps is filled in its middle: neither is known before its end.
        is_watched = (pending.body.stream or bool(pending.body.stop)) and pending.generation.beams == 1
        self._grows_at_end = is_watched and self._text([]) == ""

    @property
    def is_wanted(self) -> bool:
        return self.pending.is_open and not self._is_finished

    def follow(self, search: BeamSearch) -> None:
        """Sends what is new after each token of the batch, and stops a search that is no longer needed."""
        if self.is_wanted and not search.beams:
            self._ran_out = len(search.output) == search.max_tokens
            self.size.written = len(search.output) + (not self._ran_out)  # with the end token
            if (text := self._text(search.output)) is not None:
                self.finish(text)
        elif self.is_wanted and self._grows_at_end:
            self.size.written = len(search.beams[0].tokens)
            self._grow(self._text(search.beams[0].tokens) or "")
        if search.beams and not self.is_wanted:
            search.stop()

    def finish(self, text: str) -> None:
        if self.is_wanted:
            self._is_finished = True
            end = min((text.index(stop) for stop in self.pending.body.stop if stop in text), default=None)
            self._send(text[:end], "length" if self._ran_out and end is None else "stop")

    def _grow(self, text: str) -> None:
        body = self.pending.body
        if text.endswith("\ufffd"):  # in the middle of a character
            return
        if any(stop in text for stop in body.stop):
            self.finish(text)
        elif body.stream:
            certain = len(text) - max(map(len, body.stop), default=1) + 1  # the rest may be the start of a stop
            if certain > len(self._sent):
                self._send(text[:certain], None)

    def _send(self, text: str, reason: Literal["stop", "length"] | None) -> None:
        self.pending.emit(Delta(self._index, text[len(self._sent) :], reason, self.size))
        self._sent = text

    def _text(self, tokens: list[int]) -> str | None:
        """Returns the text of these tokens, or None if the task needs more of the model."""
        return self._replay([tokens], TokenCounts())

    def _replay(self, outputs: list[list[int]], size: TokenCounts) -> str | None:
        network, device = self._backend.network, self._backend.hardware.device
        dry_run = DryRunPredictor(network, device, self.pending.generation, [self.seed], outputs=outputs, size=size)
        return dry_run.run(self._task, self.record)

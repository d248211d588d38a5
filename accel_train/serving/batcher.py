"""The model's thread answers waiting requests in batches, and follows each choice from its input to its end."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Thread
from typing import Any, Literal

from accel_train.config.settings import GenerationSettings
from accel_train.console import warn
from accel_train.data.hashing import key_of
from accel_train.data.records import Record
from accel_train.distributed.backend import Backend
from accel_train.errors import UserError
from accel_train.generation.decoding import BeamSearch, decoding_steps
from accel_train.generation.predictor import Predictor
from accel_train.generation.prompt import Prompt
from accel_train.inference.dry_run import DryRunPredictor, TokenCounts
from accel_train.models.structure import position_limit
from accel_train.serving.protocol import ApiError, Delta, RequestBody
from accel_train.tasks.base import Task
from accel_train.tasks.outputs import as_output

MAX_WAITING = 1024
_BATCH_INPUTS, _BATCH_TOKENS = 32, 2**15
_STOPPING_SECONDS = 2

_log = logging.getLogger(__name__)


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

    def finish(self, text: str, vector: Sequence[float] | None = None) -> None:
        if self.is_wanted:
            self._is_finished = True
            end = min((text.index(stop) for stop in self.pending.body.stop if stop in text), default=None)
            self._send(text[:end], "length" if self._ran_out and end is None else "stop", vector)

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

    def _send(self, text: str, reason: Literal["stop", "length"] | None, vector: Sequence[float] | None = None) -> None:
        self.pending.emit(Delta(self._index, text[len(self._sent) :], reason, self.size, vector))
        self._sent = text

    def _text(self, tokens: list[int]) -> str | None:
        """Returns the text of these tokens, or None if the task needs more of the model."""
        return self._replay([tokens], TokenCounts())

    def _replay(self, outputs: list[list[int]], size: TokenCounts) -> str | None:
        network, device = self._backend.network, self._backend.hardware.device
        dry_run = DryRunPredictor(network, device, self.pending.generation, [self.seed], outputs=outputs, size=size)
        return dry_run.run(self._task, self.record)


@dataclass(frozen=True)
class _StreamingPredictor(Predictor):
    """Shows each choice its tokens as they come."""

    choices: Sequence[Choice] = ()

    def generate(self, prompts: Sequence[Prompt], end_ids: Sequence[int], banned_ids: Sequence[int]) -> list[list[int]]:
        limits = [choice.pending.generation.max_new_tokens for choice in self.choices]
        options: dict[str, Any] = {"end_ids": end_ids, "banned_ids": banned_ids, "max_new_tokens": limits}
        with self.network.stock() as model:
            for searches in decoding_steps(model, prompts, self.generation, seeds=self.seeds, **options):
                for choice, search in zip(self.choices, searches, strict=True):
                    choice.follow(search)
        return [search.output for search in searches]


class Batcher:
    """Queues requests, and decodes together the choices that have the same generation settings."""

    def __init__(self, backend: Backend, task: Task, token_limit: int, batch_size: int | Literal["auto"]) -> None:
        self._backend, self.task, self.token_limit = backend, task, token_limit
        self._batch_size = _BATCH_INPUTS if batch_size == "auto" else batch_size
        self._arrivals: SimpleQueue[PendingRequest | None] = SimpleQueue()
        self._waiting: list[Choice] = []
        self._is_running = False
        self._thread = Thread(target=self._work, name="model", daemon=True)

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @contextmanager
    def running(self) -> Iterator[None]:
        self._is_running = True
        self._thread.start()
        try:
            yield
        finally:
            self._is_running = False
            self._arrivals.put(None)
            self._thread.join(_STOPPING_SECONDS)

    def submit(self, pending: PendingRequest) -> None:
        if self._arrivals.qsize() + len(self._waiting) >= MAX_WAITING:
            raise ApiError(429, "Too many requests are waiting. Try again later.", code="rate_limit_exceeded")
        self._arrivals.put(pending)

    def _work(self) -> None:
        while self._is_running:
            # Admitting no more than could soon be answered keeps a flood of arrivals from starving the batches.
            if not self._waiting or (not self._arrivals.empty() and len(self._waiting) < MAX_WAITING):
                if pending := self._arrivals.get():
                    self._admit(pending)
            else:
                self._answer(self._next_batch())

    def _admit(self, pending: PendingRequest) -> None:
        """Queues all of a request's choices or none, so that a bad input is found before it shares a batch."""
        with _failing(pending):
            records = [record for record in pending.body.inputs(self.task) for _ in range(pending.body.n)]
            self._waiting += [
                self._checked(Choice(self._backend, self.task, pending, index, record))
                for index, record in enumerate(records)
            ]

    def _checked(self, choice: Choice) -> Choice:
        size, data, positions = choice.size, self.task.data, position_limit(self._backend.network.model)
        if size.read + size.cut_off > self.token_limit:
            limit = f"this server's {self.token_limit}"
        elif positions and size.positions > positions:
            limit = f"the model's {positions} positions"
        elif size.cut_off and data.on_too_long != "truncate":
            limit = f"the server's data.max_length={data.max_length}, with data.on_too_long={data.on_too_long}"
        else:
            if size.cut_off:
                warn(f"An input of {size.read + size.cut_off} tokens is cut to data.max_length={data.max_length}.")
            return choice
        message = f"{choice.record.place}: {size.read + size.cut_off} tokens are more than {limit}. Shorten it."
        raise ApiError(400, message, param=choice.record.place, code="context_length_exceeded")

    def _next_batch(self) -> list[Choice]:
        """Takes the choice that has waited longest, and those that can go with it."""
        batch, rest = list[Choice](), list[Choice]()
        for choice in self._waiting:
            if choice.is_wanted:
                (batch if not batch or self._fits(choice, batch) else rest).append(choice)
        self._waiting = rest
        return batch

    def _fits(self, choice: Choice, batch: list[Choice]) -> bool:
        padded = max(each.size.read for each in [*batch, choice]) * (len(batch) + 1)
        return len(batch) < self._batch_size and padded <= _BATCH_TOKENS and _batch_key(choice) == _batch_key(batch[0])

    def _answer(self, batch: list[Choice]) -> None:
        if len(batch) > 1:
            try:
                self._predict(batch)
            except Exception as error:
                warn(f"A batch of {len(batch)} failed ({error!r}), so each input is tried alone.")
        for choice in batch:
            if choice.is_wanted:
                with _failing(choice.pending):
                    self._predict([choice])

    def _predict(self, batch: list[Choice]) -> None:
        device = self._backend.hardware.device
        generation = batch[0].pending.generation
        seeds = [one.seed for one in batch]
        with self._backend.predicting() as network:
            predictor = _StreamingPredictor(network, device, generation, seeds, choices=batch)
            outputs = self.task.predict(predictor, [choice.record for choice in batch])
        for choice, output in zip(batch, map(as_output, outputs), strict=True):
            choice.finish(output.text, output.vector)


def _batch_key(choice: Choice) -> dict[str, Any]:
    """Returns the settings that a batch shares: all but the limit, the seed and the stops."""
    return choice.pending.generation.in_effect() | {"max_new_tokens": None}


@contextmanager
def _failing(pending: PendingRequest) -> Iterator[None]:
    """Turns any error inside into the failure of this request, and of no other."""
    try:
        yield
    except ApiError as error:
        pending.fail(error)
    except UserError as error:
        pending.fail(ApiError(400, str(error)))
    except Exception:
        _log.exception("A request failed.")
        pending.fail(ApiError(500, "The model failed on this request. The server's log says why."))

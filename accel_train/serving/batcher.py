"""Runs the model's thread, which answers waiting requests in batches."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Thread
from typing import Any, Literal

from accel_train.console import warn
from accel_train.distributed.backend import Backend
from accel_train.errors import UserError
from accel_train.generation.decoding import decoding_steps
from accel_train.generation.predictor import Predictor
from accel_train.generation.prompt import Prompt
from accel_train.models.structure import position_limit
from accel_train.serving.choices import Choice, PendingRequest
from accel_train.serving.protocol import ApiError
from accel_train.tasks.base import Task
from accel_train.tasks.outputs import as_output

MAX_WAITING = 1024
_BATCH_INPUTS, _BATCH_TOKENS = 32, 2**15
_STOPPING_SECONDS = 2

_log = logging.getLogger(__name__)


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
        for choice, output in zip(batch, outputs, strict=True):
            choice.finish(as_output(output).text)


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

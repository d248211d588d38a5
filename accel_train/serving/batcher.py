"""The model's thread checks each request that arrives, and takes all of them forward a step at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue
from threading import Thread

from accel_train.config.settings import Settings
from accel_train.console import warn
from accel_train.data.tokens.encoding import Encoder
from accel_train.distributed.backend import Backend
from accel_train.inference.dry_run import DryRunPredictor, NeedsModel
from accel_train.models.structure import position_limit
from accel_train.serving.choice import Choice, PendingRequest, Served, failing
from accel_train.serving.protocol import ApiError, ChatCompletionRequest
from accel_train.serving.raw_prompts import RawCompletion
from accel_train.serving.scheduler import BATCH_TOKENS, Scheduler, in_turn
from accel_train.serving.token_texts import TokenTexts
from accel_train.serving.tool_choice import call_opening
from accel_train.tasks.base import Task
from accel_train.tasks.outputs import as_output

MAX_WAITING = 1024
_BATCH_INPUTS = 32
_STOPPING_SECONDS = 2


class Batcher:
    """Queues requests. In each round it admits some, makes one batch of forward passes, and takes a decoding step."""

    def __init__(self, backend: Backend, task: Task, settings: Settings, token_limit: int) -> None:
        self._backend, self.task, self.token_limit = backend, task, token_limit
        size = settings.train.micro_batch_size
        self._batch_size = _BATCH_INPUTS if size == "auto" else size
        self._positions = position_limit(backend.network.model)
        self._dry_run = DryRunPredictor(backend.network, backend.hardware.device, settings.generation, [0])
        self._encoder = Encoder(task.tokenizer, parse_special_tokens=True)
        self.texts, self._raw = TokenTexts(self._encoder), RawCompletion(task, self._dry_run, self._encoder)
        self._scheduler = Scheduler(self._batch_size)
        self._arrivals: SimpleQueue[PendingRequest | None] = SimpleQueue()
        self._choices: list[Choice] = []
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
        if self._arrivals.qsize() + self._waiting >= MAX_WAITING:
            raise ApiError(429, "Too many requests are waiting. Try again later.", code="rate_limit_exceeded")
        self._arrivals.put(pending)

    @property
    def _waiting(self) -> int:
        return len(self._choices) - self._scheduler.running

    @property
    def _has_arrivals(self) -> bool:
        """Admitting no more than could soon be answered keeps a flood of arrivals from starving the batches."""
        return not self._arrivals.empty() and self._waiting < MAX_WAITING

    def _work(self) -> None:
        with self._backend.predicting():
            while self._is_running:
                if not self._choices:
                    self._admit(self._arrivals.get())
                for _ in range(self._arrivals.qsize()):
                    if self._has_arrivals:
                        self._admit(self._arrivals.get())
                self._forward(self._next_batch())
                self._decode()

    def _admit(self, pending: PendingRequest | None) -> None:
        """Queues all of a request's choices or none, so that a bad input is found before it shares a batch."""
        if pending is None:  # it only wakes the thread
            return
        with failing(pending):
            body, options = pending.body, pending.body.options
            records = [record for record in body.inputs(self.task) for _ in range(body.n)]
            if isinstance(body, ChatCompletionRequest) and body.offered_tools:
                options = replace(options, forced_ids=call_opening(body, self.task, self._dry_run, self._encoder))
            task = self._raw if body.is_raw(self.task) else self.task
            served = Served(task, options, self._dry_run.remembering(), self.texts, self._positions)
            self._choices += [self._checked(Choice(served, pending, *each)) for each in enumerate(records)]

    def _checked(self, choice: Choice) -> Choice:
        size, data, positions = choice.size, self.task.data, self._positions
        if size.read + size.cut_off > self.token_limit:
            limit = f"this server's {self.token_limit}"
        elif positions and size.positions > positions:
            limit = f"the model's {positions} positions"
        elif size.cut_off and data.on_too_long != "truncate":
            limit = f"the server's data.max_length={data.max_length}, with data.on_too_long={data.on_too_long}"
        else:
            if size.cut_off:
                warn(f"An input of {size.read + size.cut_off} tokens is cut to data.max_length={data.max_length}.")
            choice.begin()
            return choice
        message = f"{choice.record.place}: {size.read + size.cut_off} tokens are more than {limit}. Shorten it."
        raise ApiError(400, message, param=choice.record.place, code="context_length_exceeded")

    def _decode(self) -> None:
        """Takes steps until there is other work, since changing to the stock model and back visits every module."""
        if any(choice.decoding for choice in self._wanted()):
            with self._backend.network.stock() as model:
                self._scheduler.step(model, self._choices)
                while self._is_running and not self._has_arrivals and _only_decode(self._wanted()):
                    self._scheduler.step(model, self._choices)
        self._scheduler.drop_unwanted()

    def _wanted(self) -> list[Choice]:
        self._choices = [choice for choice in self._choices if choice.is_wanted]
        return self._choices

    def _next_batch(self) -> list[Choice]:
        """Takes the choice whose turn it is for a forward pass, and those that can go with it."""
        batch: list[Choice] = []
        for _, choice in in_turn(choice for choice in self._wanted() if choice.decoding is None):
            if len(batch) == self._batch_size:
                break
            padded = max(each.size.read for each in [*batch, choice]) * (len(batch) + 1)
            if not batch or (padded <= BATCH_TOKENS and _run_alike(choice, batch[0])):
                batch.append(choice)
        return batch

    def _forward(self, batch: list[Choice]) -> None:
        if len(batch) > 1:
            network, device, seeds = self._backend.network, self._backend.hardware.device, [one.seed for one in batch]
            predictor = DryRunPredictor(network, device, batch[0].pending.generation, seeds, runs_forward=True)
            try:
                outputs = list(zip(batch, self.task.predict(predictor, [each.record for each in batch]), strict=True))
                for choice, output in outputs:
                    choice.take(as_output(output))
            except NeedsModel:  # the task goes on to decode, which each choice has to ask for itself
                pass
            except Exception as error:
                warn(f"A batch of {len(batch)} failed ({error!r}), so each input is tried alone.")
        for choice in batch:
            if choice.is_wanted:
                with failing(choice.pending):
                    choice.run_forward()


def _only_decode(choices: list[Choice]) -> bool:
    return bool(choices) and all(choice.decoding for choice in choices)


def _run_alike(one: Choice, other: Choice) -> bool:
    """Tells whether one call of `predict` serves both. A choice that has been decoded has its own tokens to replay."""
    settings = [each.pending.generation.in_effect() | {"max_new_tokens": None} for each in (one, other)]
    return settings[0] == settings[1] and not (one.outputs or other.outputs)

"""Holds a conversation with a chat model: its history, and each answer as it is written."""

import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from accel_train.console import counted, say, warn
from accel_train.data.hashing import key_of
from accel_train.data.records import Record
from accel_train.errors import UserError
from accel_train.generation.decoding import Decoding, Job, decode
from accel_train.inference.dry_run import DryRunPredictor, TokenCounts
from accel_train.inference.loading import load_model
from accel_train.inference.saved_model import SavedModel
from accel_train.plan.model import build_task
from accel_train.tasks.base import Task
from accel_train.tasks.outputs import Output

Message = dict[str, str]


class Conversation:
    """Keeps the turns so far. When they outgrow the model's context the oldest go, and the system prompt stays."""

    def __init__(self, task: Task, dry_run: DryRunPredictor, seed: int, system: str | None) -> None:
        self._task, self._dry_run, self._seed, self._answers = task, dry_run, seed, 0
        self._system: list[Message] = []
        self._turns: list[Message] = []
        self.set_system(system)

    def clear(self) -> None:
        self._turns = []

    def set_system(self, text: str | None) -> None:
        """Starts afresh with this system prompt. One that the template has no place for is refused."""
        system = [{"role": "system", "content": text}] if text else []
        self._task.conversation([*system, {"role": "user", "content": "Hello"}], "The system prompt")
        self._system, self._turns = system, []

    def answer(self, text: str, show: Callable[[str], object]) -> str | None:
        """Shows the answer piece by piece, and returns why it was cut short, if it was.

        The history keeps as much as was shown, even if Ctrl-C ends the answer.
        """
        dry_run = replace(self._dry_run.remembering(), seeds=[key_of(self._seed, self._answers)])
        turns, record = self._fitted([*self._turns, {"role": "user", "content": text}], dry_run)
        outputs, shown, ran_out = list[list[int]](), "", False

        def grow(whole: str) -> None:
            nonlocal shown
            new, shown = whole[len(shown) :], whole
            show(new)

        def follow(decodings: Sequence[Decoding]) -> None:
            nonlocal ran_out
            search = decodings[0].search
            ran_out = len(search.best.tokens) == search.max_tokens
            output = dry_run.replay(self._task, record, [*outputs, search.best.tokens]) if search.width == 1 else None
            if isinstance(output, Output) and not output.text.endswith("\ufffd"):  # in the middle of a character
                grow(output.text)

        self._answers += 1
        try:
            while isinstance(result := replace(dry_run, runs_forward=True).replay(self._task, record, outputs), Job):
                prompt, settings, seed, ends, banned = result
                with dry_run.network.stock() as model:
                    outputs += decode(
                        model, [prompt], settings, end_ids=ends, seeds=[seed], banned_ids=banned, after_step=follow
                    )
            assert result is not None
            grow(result.text)
        finally:
            if shown:
                self._turns = [*turns, {"role": "assistant", "content": shown}]
        limit = f"generation.max_new_tokens={dry_run.generation.max_new_tokens}"
        return f"The answer was cut off, by {limit} or by the end of the model's positions." if ran_out else None

    def _fitted(self, turns: list[Message], dry_run: DryRunPredictor) -> tuple[list[Message], Record]:
        """Returns the latest turns that leave room for an answer, and the task's input for them."""
        data, positions = self._task.data, dry_run.longest
        room = min(dry_run.generation.max_new_tokens, positions // 2) if positions else 0
        for first in range(0, len(turns), 2):
            record = self._task.conversation([*self._system, *turns[first:]], "The message")
            replace(dry_run, size=(size := TokenCounts())).run(self._task, record)
            if not size.cut_off and (not positions or size.positions + room <= positions):
                break
        too_long = f"The message takes {size.read + size.cut_off} tokens, and data.max_length is {data.max_length}"
        if size.cut_off and data.on_too_long != "truncate":
            raise UserError(f"{too_long}. Shorten it, or start again with more, or with data.on_too_long=truncate.")
        if size.cut_off:
            warn(f"{too_long}, so it is cut.")
        if first:
            say(f"The context is full, so the model forgets the oldest {counted(first // 2, 'exchange')}.", "dim")
        return turns[first:], record


@contextmanager
def conversation_with(saved: SavedModel, system: str | None) -> Iterator[Conversation]:
    """Loads the model. What is sampled differs each time, unless `seed` was typed."""
    settings, backend = saved.settings, load_model(saved)
    seed = settings.seed if "seed" in saved.request.typed else secrets.randbits(63)
    with backend.predicting() as network:
        dry_run = DryRunPredictor(network, backend.hardware.device, settings.generation, [seed])
        yield Conversation(build_task(backend.spec, settings), dry_run, seed, system)

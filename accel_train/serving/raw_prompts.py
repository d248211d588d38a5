"""Continues a prompt that the client has prepared itself: token ids, or a text that holds its own chat template."""

from collections.abc import Sequence
from functools import cached_property

from accel_train.data.records import Record
from accel_train.data.tokens.encoding import Encoder, PromptTokens, encode_prompt
from accel_train.generation.decoding import Job
from accel_train.generation.predictor import Predictor
from accel_train.generation.prompt import Continuation, Prompt, as_prompt
from accel_train.inference.dry_run import DryRunPredictor
from accel_train.models.kinds import ModelKind, end_ids
from accel_train.tasks.base import Task, overrides


def raw_record(prompt: str | list[int], place: str) -> Record:
    return Record({"prompt": prompt}, place)


class RawCompletion:
    """Takes the place of a task's `predict`. It cuts and bans nothing, so the model behaves as the stock one does."""

    def __init__(self, task: Task, dry_run: DryRunPredictor, encoder: Encoder) -> None:
        """`encoder` reads the special tokens that a text spells."""
        self._task, self._dry_run, self._encoder = task, dry_run, encoder

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[str]:
        prompts, continuations = predictor.once(self._prompts, inputs, predictor.generation.max_new_tokens > 0)
        outputs = predictor.generate(prompts, self._end_ids, [])
        return list(map(Continuation.text, continuations, outputs))

    def _prompts(self, inputs: Sequence[Record], is_continued: bool) -> tuple[list[Prompt], list[Continuation]]:
        tokens = [self._tokens(record.values["prompt"], is_continued) for record in inputs]
        continued = tokens if self._task.kind is ModelKind.CAUSAL else [each._replace(ids=[]) for each in tokens]
        prompts = [as_prompt(each, self._encoder) for each in tokens]
        return prompts, [Continuation(each, self._encoder) for each in continued]

    def _tokens(self, prompt: object, is_continued: bool) -> PromptTokens:
        if isinstance(prompt, list):
            return PromptTokens(prompt, owes_space=False)
        text, encoder = str(prompt), self._encoder
        ids, owes_space = encode_prompt(encoder.backend, text) if is_continued else (encoder.ids(text), False)
        return PromptTokens(ids if ids[: len(self._start)] == self._start else self._start + ids, owes_space)

    @cached_property
    def _start(self) -> list[int]:
        """Gives the start token, if both the tokenizer and the template begin with one."""
        start = self._encoder.frame().gaps[0]
        return start if self._chat and list(self._chat.prompt.ids[: len(start)]) == start else []

    @cached_property
    def _end_ids(self) -> list[int]:
        of_turns = self._chat.end_ids if self._chat else ()
        ids = [self._task.tokenizer.eos_token_id, *end_ids(self._task.config), *of_turns]
        return [token for token in dict.fromkeys(ids) if token is not None]

    @cached_property
    def _chat(self) -> Job | None:
        """Gives what the task would decode for a short chat."""
        if not overrides(self._task, "conversation"):
            return None
        record = self._task.conversation([{"role": "user", "content": "Hello"}], "prompt")
        job = self._dry_run.replay(self._task, record, [])
        return job if isinstance(job, Job) else None

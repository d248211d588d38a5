"""Defines the task of causal language modelling, and its options."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import numpy as np

from accel_train.config.settings import WHOLE_RUN, PositiveCount, TaskOptions
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus
from accel_train.data.examples import Blocks
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.records import Column, Record
from accel_train.data.tokens.cache import TokenCache
from accel_train.data.tokens.encoding import PromptTokens, encode_prompt
from accel_train.errors import UserError
from accel_train.generation.prompt import Continuation, Prompt, as_prompt
from accel_train.models.kinds import ModelKind, end_ids
from accel_train.registry import TASKS
from accel_train.tasks.base import Task

if TYPE_CHECKING:
    from accel_train.generation.predictor import Predictor

_QUESTION_TOKENS, _ANSWER_TOKENS = 4, 60


class CausalOptions(TaskOptions):
    """Holds the options of `task.name=causal_lm`."""

    stride: PositiveCount | None = None
    """Starts a training block every this many tokens. A stride below the block's length makes blocks overlap."""
    isolate_documents: bool = False
    """Keeps attention, positions and labels within each document of a block."""
    bos_token: Annotated[str | None, WHOLE_RUN] = None
    """Begins each document with this token instead of the tokenizer's own. A new token is added to the vocabulary."""
    eos_token: Annotated[str | None, WHOLE_RUN] = None
    """Ends each document with this token instead of the tokenizer's own."""
    unk_token: Annotated[str | None, WHOLE_RUN] = None
    """Uses this as the unknown token instead of the tokenizer's own."""


@TASKS.register("causal_lm")
class CausalLanguageModelling(Task[CausalOptions, Blocks]):
    """Trains a decoder to predict the next token, on blocks of a stream of documents."""

    Options = CausalOptions
    kind = ModelKind.CAUSAL
    schema = (Column("text", ("tweet", "full_text", "content", "body", "document")),)
    sample = "tweets.jsonl"
    validation_options = {"stride": None}  # noqa: RUF012

    def customise(self, corpus: Corpus | None) -> None:
        self.set_special_tokens(
            self.options.model_dump(include={"bos_token", "eos_token", "unk_token"}, exclude_none=True)
        )
        self.token_id("eos")

    def markers(self) -> list[int]:
        return [self._start, self.token_id("eos")]

    def encoding_options(self) -> list[int | None]:
        return [self.tokenizer.bos_token_id, self.tokenizer.eos_token_id]

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        start = [] if self._start == self.token_id("eos") else [self._start]
        texts = self.encoder.column(records, "text", markers=self.markers())
        return {"text": Ragged.joined(start, texts, [self.token_id("eos")])}

    def examples(self, cache: TokenCache) -> Blocks:
        self.require_length("max_length", 2)
        size, stride = self.data.max_length, self.options.stride
        if stride and stride > size:
            raise UserError(
                f"task.stride={stride} would skip the text between blocks of data.max_length={size}. Lower it."
            )
        return Blocks(cache, size, stride or size, shortest=2)

    def collate(self, examples: Blocks, indices: Ints, key: int) -> Batch:
        tokens = examples.rows(indices)
        if self.options.isolate_documents:
            tokens = tokens.split_at(examples.document_starts(indices).values)
        predicted = np.flatnonzero(tokens.column > 0)
        return Batch(tokens, predicted - 1, tokens.values[predicted])

    def question(self, record: Record) -> tuple[Record, str]:
        pieces = self.encoder.opening(record.values["text"], _QUESTION_TOKENS + _ANSWER_TOKENS)
        given = min(_QUESTION_TOKENS, self.data.max_length // 2)
        return record._replace(values={"text": "".join(pieces[:given])}), "".join(pieces[given:])

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[str]:
        """Returns what follows each input, up to the end of its document."""
        ends = list(dict.fromkeys([self.token_id("eos"), *end_ids(self.config)]))
        never = {self.tokenizer.bos_token_id, self.tokenizer.unk_token_id, self.tokenizer.pad_token_id} - {*ends, None}
        prompts, continuations = predictor.once(self._prompts, inputs, predictor.generation.max_new_tokens > 0)
        return list(map(Continuation.text, continuations, predictor.generate(prompts, ends, sorted(never))))

    def usage(self) -> str:
        start = self.tokenizer.convert_ids_to_tokens(self._start)
        return f"Begin a prompt with `{start}`. A document ends at `{self.tokenizer.eos_token}`."

    def _prompts(self, inputs: Sequence[Record], is_continued: bool) -> tuple[list[Prompt], list[Continuation]]:
        """A text that is only scored keeps its last space, since no token follows to begin with it."""
        texts = [self._prompt_tokens(record, is_continued) for record in inputs]
        prompts = [as_prompt(each._replace(ids=[self._start, *each.ids]), self.encoder) for each in texts]
        return prompts, [Continuation(each, self.encoder) for each in texts]

    def _prompt_tokens(self, record: Record, is_continued: bool) -> PromptTokens:
        """Returns a prompt's tokens without any start token. An end token stays, as a part of what is continued."""
        text = record.values["text"]
        if is_continued and isinstance(text, str) and text[-1:].isspace():
            ids, owes_space = encode_prompt(self.encoder.backend, text)
        else:
            [ids], owes_space = self.encoder.column([record], "text", markers=()).tolist(), False
        return PromptTokens(ids[1:] if ids[:1] == [self._start] else ids, owes_space)

    @property
    def _start(self) -> int:
        """This token comes before a document. If there is no start token, it is the end of the previous one."""
        return self.token_id("eos" if self.tokenizer.bos_token_id is None else "bos")

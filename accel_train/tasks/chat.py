"""Defines the task of instruction tuning, and its options."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator

from accel_train.config.settings import WHOLE_RUN, Settings, TaskOptions
from accel_train.console import say, warn
from accel_train.data.batch import Batch
from accel_train.data.chat.columns import CHATS, OPEN_CHATS
from accel_train.data.chat.messages import Chat, answers, as_json, read_messages
from accel_train.data.chat.template import DEFAULT_TEMPLATE, ChatTemplate
from accel_train.data.chat.tokenizer import ChatTokenizer, Tokens
from accel_train.data.chat.turns import example_pieces
from accel_train.data.corpus import Corpus
from accel_train.data.examples import SplitRecords, WholeRecords
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.records import BadRecord, Record, Schema
from accel_train.data.tokens.cache import TokenCache
from accel_train.files import expanded
from accel_train.generation.prompt import as_prompt
from accel_train.models.kinds import ModelKind, end_ids
from accel_train.registry import TASKS
from accel_train.tasks.base import Task

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from accel_train.generation.predictor import Predictor

_CHATS_AT_ONCE = 500  # the tokenizer's objects take some 100 bytes a token


class ChatOptions(TaskOptions):
    """Holds the options of `task.name=chat`."""

    loss_on: Literal["assistant", "last"] = "assistant"
    """Every answer in a chat, or only the last."""
    chat_template: Annotated[str | None, WHOLE_RUN] = None
    """A Jinja template, or the path of a file that holds one; by default the tokenizer's own."""
    template_kwargs: Annotated[dict[str, Any], WHOLE_RUN] = Field(default={})
    """Variables for the template, such as `task.template_kwargs.enable_thinking=false`."""
    special_tokens: Annotated[list[str], WHOLE_RUN] = Field(default=[])
    """Markers of the template, such as `<|im_end|>`, that are made special tokens. New ones get embeddings."""

    @field_validator("chat_template")
    @classmethod
    def _read_file(cls, value: str | None) -> str | None:
        """Replaces a path with its text, so that a run goes by the template's content and outlives its file."""
        if value is None or _is_jinja(value):
            return value
        try:
            text = expanded(value).read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"this is neither a Jinja template nor a UTF-8 file that can be read ({error})") from None
        if not _is_jinja(text):
            raise ValueError("the file holds no Jinja template")
        return text


@TASKS.register("chat")
class InstructionTuning(Task[ChatOptions, WholeRecords]):
    """Tunes a decoder on instructions: it reads whole chats, and is scored on the assistant's part."""

    Options = ChatOptions
    kind = ModelKind.CAUSAL
    schema = CHATS
    sample = "chats.jsonl"
    reference = "messages"

    def __init__(self, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        super().__init__(settings, tokenizer, config)
        self._pretrained = settings.model.pretrained
        self._parse_special_tokens = settings.tokenizer.parse_special_tokens is True
        self._warns = settings.tokenizer.parse_special_tokens is False

    @classmethod
    def reads(cls, key: str) -> bool:
        return key != "data.max_target_length" and super().reads(key)

    def customise(self, corpus: Corpus | None) -> None:
        self.refuse_unread_text(corpus, any_prose=False)  # chats come with all kinds of notes
        self.tokenizer.add_tokens(self.options.special_tokens, special_tokens=True)
        if not (self.options.chat_template or self.tokenizer.chat_template):
            self.token_id("eos")
            say("The tokenizer has no chat template, so turns begin with User: and Assistant:. See task.chat_template.")
            self.tokenizer.chat_template = DEFAULT_TEMPLATE
        self.tokenizer.chat_template = self._template.with_defaults()
        if not self._pretrained:  # such a model's ids follow its tokenizer's
            self.set_special_tokens({"eos_token": self._template.end_of_turn})
        elif self._end_ids != end_ids(self.config):
            self.config.eos_token_id = self._end_ids

    def markers(self) -> list[int]:
        """Searches the template's output as well as its source, since it may put a marker together from parts."""
        text = " ".join([self._template.source, *self._template.samples(), *self.options.special_tokens])
        return sorted(number for token, number in self.tokenizer.get_added_vocab().items() if token in text)

    def encoding_options(self) -> Any:
        return [
            self.tokenizer.chat_template,
            self.tokenizer.special_tokens_map,
            self.options.model_dump(),
            self._end_ids,
        ]

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        """Splits each example into `source`, which comes before the first scored token, and `target`, the rest."""
        chats, parts = list[Tokens](), list[list[int]]()
        for start in range(0, len(records), _CHATS_AT_ONCE):
            made = list(map(self._pieces, records[start : start + _CHATS_AT_ONCE]))
            parts += [[0] * len(examples) for examples in made]
            chats += self._tokens.encode([pieces for examples in made for pieces in examples])
        ids, scored = Ragged.of([each.ids for each in chats]), Ragged.of([each.scored for each in chats])
        begun = scored.running_total() > 0
        columns = {"source": ids.where(~begun), "target": ids.where(begun), "scored": scored.where(begun)}
        return {SplitRecords.PARTS: Ragged.of(parts), **columns}

    def examples(self, cache: TokenCache) -> WholeRecords:
        sides = {"chat": self.side("max_length", ["source", "target"], 0)}
        return SplitRecords(cache, sides, skip=self.data.on_too_long == "skip")

    def collate(self, examples: WholeRecords, indices: Ints, key: int) -> Batch:
        cache, records = examples.cache, examples.records[indices]
        return self._batch(cache, records, cache["target"].lengths(records))

    def _batch(self, cache: TokenCache, records: Ints, after: Ints) -> Batch:
        """Cuts each chat to fit, as one whose answer has `after` tokens."""
        before, limit = cache["source"].lengths(records), self.data.max_length
        # A chat loses its end. If that would leave no label, its prompt makes room for the answer instead.
        room = np.where(before < limit, before, limit - np.minimum(after, limit // 2))
        prompts = _shortened(cache["source"].rows(records, before), room)
        tokens = Ragged.joined(prompts, cache["target"].rows(records, limit - room))
        scored = Ragged.joined(prompts.like(0), cache["scored"].rows(records, limit - room))
        predicted = np.flatnonzero((scored.values == 1) & (tokens.column > 0))
        return Batch(tokens, predicted - 1, tokens.values[predicted])

    def input_schema(self) -> Schema:
        return OPEN_CHATS

    def question(self, record: Record) -> tuple[Record, str]:
        return self._question(Chat.of(record))

    def _question(self, chat: Chat) -> tuple[Record, str]:
        *earlier, last = chat.messages
        if last["role"] != "assistant" or not earlier:
            return chat.as_input(), ""
        calls = as_json(last["tool_calls"]) if "tool_calls" in last else ""
        return chat.before(-1).as_input(), last["content"] + calls

    def conversation(
        self, messages: Sequence[Mapping[str, Any]], place: str, tools: Sequence[Mapping[str, Any]] = ()
    ) -> Record:
        try:
            chat = Chat(read_messages([dict(each) for each in messages]), list(map(dict, tools)) or None, place)
        except BadRecord as bad:
            raise BadRecord(bad.reason, bad.remedy, place) from None
        self._template.prompt(chat)  # refused now, it fails no other input of its batch
        return chat.as_input()

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[str]:
        chats = [self._tokens.prompt(self._template.prompt(Chat.of(record))) for record in inputs]
        whole = Ragged.of([each.ids for each in chats])
        rows = _shortened(whole, predictor.cut(whole, self.data.max_length).lengths).tolist()
        prompts = [as_prompt(chat._replace(ids=ids), self.encoder) for chat, ids in zip(chats, rows, strict=True)]
        outputs = predictor.generate(prompts, self._end_ids, [])
        hidden = not self._parse_special_tokens  # a model that was taught to write them is shown doing so
        return [
            self.tokenizer.decode(ids, skip_special_tokens=hidden, clean_up_tokenization_spaces=False).strip()
            for ids in outputs
        ]

    def usage(self) -> str:
        return (
            f"The tokenizer holds the chat template. An answer ends at `{self._template.end_of_turn}`.\n\n```python\n"
            'from transformers import pipeline\n\nchat = pipeline("text-generation", model=folder)\n'
            'print(chat([{"role": "user", "content": "Hello!"}])[0]["generated_text"][-1]["content"])\n```'
        )

    def _pieces(self, record: Record) -> list[list[str]]:
        return self._pieces_of(Chat.of(record))

    def _pieces_of(self, chat: Chat) -> list[list[str]]:
        scored = answers(chat.messages)
        if self.options.loss_on == "last":  # later messages would change no loss, and might have this one rewritten
            chat, scored = chat.before(scored[-1] + 1), scored[-1:]
        self._warn_of_special_tokens(" ".join(chat.messages[index]["content"] for index in scored), chat.place)
        return example_pieces(self._template, chat, scored)

    def _warn_of_special_tokens(self, answer: str, place: str) -> None:
        """Warns once, since a model that marks its reasoning with special tokens would learn to spell them out."""
        if self._warns and (typed := self._tokens.special.search(answer)):
            self._warns = False
            warn(
                f"{place}: {typed[0]} in an answer is learned as plain text, here and in other chats. "
                "If it is meant as the special token, add tokenizer.parse_special_tokens=true."
            )

    @cached_property
    def _tokens(self) -> ChatTokenizer:
        return ChatTokenizer(self.tokenizer, parse_special_tokens=self._parse_special_tokens)

    @cached_property
    def _template(self) -> ChatTemplate:
        ids = [self.tokenizer.eos_token_id, *end_ids(self.config)]
        eos = [token.content for number, token in self.tokenizer.added_tokens_decoder.items() if number in ids]
        return ChatTemplate(self.tokenizer, self._tokens, self.options.chat_template, self.options.template_kwargs, eos)

    @cached_property
    def _end_ids(self) -> list[int]:
        return self.tokenizer.convert_tokens_to_ids(self._template.ends)


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _shortened(prompts: Ragged, most: Ints) -> Ragged:
    """Cuts the middle out of long prompts, since a template's opening and its cue for the answer must both stay."""
    head, tail = most // 2, most - most // 2
    return prompts.where(
        (prompts.column < head[prompts.row]) | (prompts.column >= (prompts.lengths - tail)[prompts.row])
    )

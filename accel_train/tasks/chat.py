"""Defines the task of instruction tuning, and its options."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from pydantic import Field, field_validator

from accel_train.config.settings import WHOLE_RUN, Settings, TaskOptions
from accel_train.console import say, warn
from accel_train.data.batch import Batch
from accel_train.data.chat.calls import CallFormat
from accel_train.data.chat.columns import CHATS, OPEN_CHATS
from accel_train.data.chat.messages import Chat, Message, answers, as_json, read_messages, read_objects
from accel_train.data.chat.template import DEFAULT_TEMPLATE, ChatTemplate
from accel_train.data.chat.tokenizer import ChatTokenizer, Tokens
from accel_train.data.chat.turns import example_pieces
from accel_train.data.corpus import SPLITS, Corpus
from accel_train.data.examples import LengthLimit, SplitRecords, WholeRecords
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.data.records import BadRecord, Record, Schema
from accel_train.data.tokens.cache import TokenCache
from accel_train.files import expanded
from accel_train.generation.prompt import as_prompt
from accel_train.metrics.calls import call_scorer
from accel_train.metrics.scorers import Scorer
from accel_train.models.kinds import ModelKind, end_ids
from accel_train.registry import TASKS
from accel_train.tasks.base import Task
from accel_train.tasks.outputs import Output, ToolCall

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from accel_train.generation.predictor import Predictor

_CHATS_AT_ONCE = 500  # the tokenizer's objects take some 100 bytes a token


class ChatOptions(TaskOptions):
    """Holds the options of `task.name=chat`."""

    loss_on: Literal["assistant", "last"] = "assistant"
    """Trains on every answer of the assistant, or only on the last one in each chat."""
    chat_template: Annotated[str | None, WHOLE_RUN] = None
    """Replaces the tokenizer's chat template with this Jinja text or file."""
    template_kwargs: Annotated[dict[str, Any], WHOLE_RUN] = Field(default={})
    """Sets the template's variables, as in `task.template_kwargs.enable_thinking=false`."""
    special_tokens: Annotated[list[str], WHOLE_RUN] = Field(default=[])
    """Makes these markers of the template, such as `<|im_end|>`, special tokens. New ones get embeddings."""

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
        self._caches: list[TokenCache] = []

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
        self.tokenizer.chat_template = self._template.with_defaults(self._tool_preamble(corpus))
        if not self._pretrained:  # such a model's ids follow its tokenizer's
            self.set_special_tokens({"eos_token": self._template.end_of_turn})
        elif self._end_ids != end_ids(self.config):
            self.config.eos_token_id = self._end_ids

    def _tool_preamble(self, corpus: Corpus | None) -> str:
        """Gives tools to a tokenizer's template that has none, unless the data is known to have none either."""
        if self.options.chat_template or not (preamble := self._template.tool_preamble()):
            return ""
        if corpus is None:
            return preamble

        def find() -> bool:
            sources = ((split, source) for split in SPLITS for source in range(len(corpus.names(split))))
            return any(self._uses_tools(each) for own in sources for each in corpus.first_records(*own, sys.maxsize))

        if not corpus.remembered(["tools", *map(corpus.key, SPLITS)], find):
            return ""
        say("The data has tools or calls that the chat template would leave out, so it is extended to write them.")
        return preamble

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
        self._caches.append(cache)  # whose records decide the scorers
        return self._examples(cache, {"chat": self.side("max_length", ["source", "target"], 0)})

    def _examples(self, cache: TokenCache, sides: Mapping[str, LengthLimit]) -> WholeRecords:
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
        chat = self._chat(record)
        *earlier, last = chat.messages
        if last["role"] != "assistant" or not earlier:
            return chat.as_input(), ""
        return chat.before(-1).as_input(), self._reference(last)

    def questions(self, record: Record) -> list[tuple[Record, str]]:
        """Asks for each answer that the loss scores, after the turns that really came before it."""
        chat = self._chat(record)
        return [(chat.before(at).as_input(), self._reference(chat.messages[at])) for at in self._scored(chat)]

    def _reference(self, answer: Message) -> str:
        """Returns an answer as the model should write it."""
        if "tool_calls" not in answer:
            return answer["content"]
        with suppress(BadRecord):
            return self._template.answer_text({key: answer[key] for key in ("role", "content", "tool_calls")})
        return answer["content"] + as_json(answer["tool_calls"])

    def scorers(self) -> list[Scorer]:
        """Scores the calls, if the records that it has made examples of have tools or calls."""
        if not self._has_tools:
            return []
        if not self._call_format:
            warn("The calls that this chat template writes cannot be read back, so they stay text and are not scored.")
        return [call_scorer(self._call_format)] if self._call_format else []

    def judged_by(self, metrics: Collection[str]) -> Sequence[str]:
        deciding = [name for name in ("loss", "call_accuracy") if name in metrics]
        return deciding or super().judged_by([name for name in metrics if name != "no_call_accuracy"])

    def trivial_outputs(self, inputs: Sequence[Record]) -> dict[str, list[str]]:
        return {"never calling a tool": [""] * len(inputs)} if self._has_tools and self._call_format else {}

    @property
    def _has_tools(self) -> bool:
        return any(self._uses_tools(record) for cache in self._caches for record in cache.records())

    def conversation(
        self, messages: Sequence[Mapping[str, Any]], place: str, tools: Sequence[Mapping[str, Any]] = ()
    ) -> Record:
        try:
            offered = read_objects(list(map(dict, tools)), "tools")
            chat = Chat(read_messages(list(map(dict, messages))), offered or None, place)
        except BadRecord as bad:
            raise BadRecord(bad.reason, bad.remedy, place) from None
        self._template.prompt(chat)  # refused now, it fails no other input of its batch
        return chat.as_input()

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[Output]:
        asked = list(map(Chat.of, inputs))
        chats = [self._tokens.prompt(self._template.prompt(chat)) for chat in asked]
        whole = Ragged.of([each.ids for each in chats])
        rows = _shortened(whole, predictor.cut(whole, self.data.max_length).lengths).tolist()
        prompts = [as_prompt(chat._replace(ids=ids), self.encoder) for chat, ids in zip(chats, rows, strict=True)]
        outputs = predictor.generate(prompts, self._end_ids, [])
        return [self._output(ids, chat) for ids, chat in zip(outputs, asked, strict=True)]

    def _output(self, ids: list[int], chat: Chat) -> Output:
        """Special tokens that mark calls are shown only in a text that has a call, or tries to."""
        if self._call_format:
            text = self._tokens.decode(ids, shown=self._call_format.written)
            content, calls, unfinished = self._call_format.read(text, chat.tools or ())
            if calls or unfinished or self._call_format.opens(text):
                made = [ToolCall(*call) for call in calls]
                return Output(text, tool_calls=made or None, content=content, unfinished=unfinished)
        text = self._tokens.decode(ids)
        return Output(text, content=text)

    def usage(self) -> str:
        return (
            f"The tokenizer holds the chat template. An answer ends at `{self._template.end_of_turn}`.\n\n```python\n"
            'from transformers import pipeline\n\nchat = pipeline("text-generation", model=folder)\n'
            'print(chat([{"role": "user", "content": "Hello!"}])[0]["generated_text"][-1]["content"])\n```'
        )

    def _chat(self, record: Record) -> Chat:
        """Returns the chat whose answers the model should give."""
        return Chat.of(record)

    def _uses_tools(self, record: Record) -> bool:
        return Chat.of(record).uses_tools

    def _scored(self, chat: Chat) -> list[int]:
        return answers(chat.messages)[-1 if self.options.loss_on == "last" else 0 :]

    def _pieces(self, record: Record) -> list[list[str]]:
        return self._pieces_of(Chat.of(record))

    def _pieces_of(self, chat: Chat) -> list[list[str]]:
        scored = self._scored(chat)
        if self.options.loss_on == "last":  # later messages would change no loss, and might have this one rewritten
            chat = chat.before(scored[-1] + 1)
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
    def _call_format(self) -> CallFormat | None:
        return CallFormat.of(self._template)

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

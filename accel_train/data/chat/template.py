"""Applies a chat template, and refuses a chat of which it would leave something out."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib.resources import files
from inspect import signature
from itertools import accumulate
from typing import Any

from accel_train.data.chat.messages import (
    REASONING_COLUMNS,
    REASONING_KEYS,
    Chat,
    Message,
    as_json,
    functions_called,
    with_arguments,
)
from accel_train.data.chat.tokenizer import ChatTokenizer
from accel_train.data.records import BadRecord
from accel_train.data.tokens.special_tokens import any_of
from accel_train.errors import UserError

DEFAULT_TEMPLATE = (
    "{{ bos_token if bos_token != eos_token }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n"
    "{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
"""This serves a model that has no template. It needs no new token, whose embedding would have to be learned."""

OTHER_TEMPLATE = "give another task.chat_template"

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\b")
_SIGN = "\ud801"  # half a surrogate pair, which no valid text holds
_QUESTION = {"role": "user", "content": "A question"}
_ANSWER = {"role": "assistant", "content": "An answer"}
_PROBE = Chat([_QUESTION, _ANSWER], None, "task.chat_template")
_RULE = {"role": "system", "content": "A rule"}
_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}, "required": []}
_TOOL = {"type": "function", "function": {"name": "a_tool", "description": "A tool", "parameters": _PARAMETERS}}
_CALL = {"id": "123456789", "type": "function", "function": {"name": "a_call", "arguments": {"key": "value"}}}
_FOR_THE_MODEL = {
    *REASONING_COLUMNS,
    *("name", "tool_calls", "tool_plan", "tool_responses", "tools", "functions", "reasoning_details"),
    *("refusal", "context", "documents", "citations", "attachments", "files"),
    *("mask", "masked", "loss_mask", "loss_weight"),
}
"""These keys of a message change what it says or how it is learned. Others, such as an id, may go unused."""


class ChatTemplate:
    """Renders chats with a Jinja template, and learns how it ends an answer by trying it on small ones."""

    def __init__(
        self, tokenizer: Any, tokens: ChatTokenizer, text: str | None, variables: Mapping[str, Any], eos: Sequence[str]
    ) -> None:
        """With no `text` it is the tokenizer's own. `eos` are the tokens at which the model stops as it is."""
        self._tokenizer, self._tokens, self._text, self._variables, self._eos = tokenizer, tokens, text, variables, eos
        own = text or tokenizer.chat_template
        self.source: str = "".join(own.values()) if isinstance(own, dict) else own
        reserved = {"messages", *signature(tokenizer.apply_chat_template).parameters} - {"tools", "documents"}
        self._options = set(re.findall(r"[^\W\d]\w*", self.source)) - reserved
        for name in variables:
            if name not in self._options:
                raise UserError(f"task.template_kwargs.{name}: the chat template has no such option. Remove it.")

    def with_defaults(self, preamble: str = "") -> str | dict[str, str]:
        """Returns the template to save, which writes the same for a caller who passes none of its variables."""
        defaults = "".join(
            f"{{% if {name} | default(none) is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
            for name, value in self._variables.items()
        )
        own, before = self._text or self._tokenizer.chat_template, defaults + preamble
        return {name: before + text for name, text in own.items()} if isinstance(own, dict) else before + own

    def tool_preamble(self) -> str:
        """Returns Jinja that, put before the template, writes the tools or the calls that it passes over, if any."""
        offered = replace(_PROBE, tools=[_TOOL])
        # Some templates take no calls beside a text, and some no answer without one.
        answers = (_ANSWER | {"content": text, "tool_calls": [_CALL]} for text in ("", _ANSWER["content"]))
        verdicts = {self._writes(offered.with_message(1, answer), "a_call") for answer in answers} - {None}
        tools, calls = self._writes(offered, "a_tool") is False, verdicts == {False}
        if not (tools or calls):
            return ""
        system = bool(self._writes(replace(_PROBE, messages=[_RULE, _QUESTION]), _RULE["content"]))
        switches = f"tools={as_json(tools)}, calls={as_json(calls)}, system={as_json(system)}"
        source = files(__package__).joinpath("tool_use.jinja").read_text("utf-8")
        return f"{{%- set tool_use = namespace({switches}) %}}\n{source}"

    def answer_text(self, answer: Message) -> str:
        """Returns what a model writes for an answer with calls, less its end of turn and what opens every answer."""
        chat = replace(_PROBE, tools=[_TOOL])
        plain = self.render(chat).rpartition(_ANSWER["content"])[0]
        prompt = self.render(chat.before(1), add_generation_prompt=True)
        text = self.render(chat.with_message(1, answer))
        for before in (plain, prompt):
            if text.startswith(before := before.rstrip()):
                text = text.removeprefix(before)
                ends = [match.start() for match in self.ending.finditer(text)]
                return text[: next(iter(ends[len(self.ending.findall(as_json(answer))) :]), None)].strip()
        raise BadRecord("the chat template's prompt is not what it writes before a call", place=chat.place)

    @cached_property
    def end_of_turn(self) -> str:
        """Gives the first special token after an answer."""
        _, found, after = self.render(_PROBE).rpartition(_ANSWER["content"])
        if not found:
            raise UserError(f"The chat template leaves out the assistant's messages. Correct it, or {OTHER_TEMPLATE}.")
        if not (token := self._tokens.special.search(after)):
            raise UserError(
                f"The chat template ends an answer with {after!r}, which has no special token for the model to stop "
                "at. Name its markers in task.special_tokens, or give a task.chat_template that ends each answer "
                "with {{ eos_token }}."
            )
        return token[0]

    @cached_property
    def ends(self) -> list[str]:
        """Lists the tokens that end an answer. Some templates have another for a call to a tool."""
        return list(dict.fromkeys([self.end_of_turn, *map(str.strip, self._next_openings.values()), *self._eos]))

    @cached_property
    def ending(self) -> re.Pattern[str]:
        return any_of(self.ends)

    def samples(self) -> Iterator[str]:
        """Yields what the template writes for some plain chats, as far as it takes them."""
        for messages in ([], [_RULE]):
            with suppress(BadRecord):
                chat = replace(_PROBE, messages=[*messages, *_PROBE.messages])
                yield self.render(chat)
                yield self.render(chat.before(-1), add_generation_prompt=True)

    def prompt(self, chat: Chat) -> str:
        """Returns the text that the next answer follows."""
        chat = self.prepared(chat)
        self.checked(chat)
        return self.render(chat, add_generation_prompt=True)

    def prepared(self, chat: Chat) -> Chat:
        """Returns the chat as the template is given it."""
        masked = self._tokens.masked
        messages = [self._unframed(each, index, chat.place) for index, each in enumerate(masked(chat.messages))]
        return replace(chat, messages=messages, tools=masked(chat.tools), variables=masked(chat.variables))

    def render(self, chat: Chat, **options: Any) -> str:
        has_calls = any("tool_calls" in each for each in chat.messages)
        if has_calls and self._takes_arguments_as_text:
            chat = replace(chat, messages=list(map(_with_json_arguments, chat.messages)))
        text, last = self._applied(chat, **options), chat.messages[-1]
        if last["role"] != "assistant" or options.get("add_generation_prompt") or not self._next_openings:
            return text
        role = "tool" if "tool_calls" in last and "tool" in self._next_openings else "user"
        return text.rstrip() + self._next_openings[role]

    def checked(self, chat: Chat) -> str:
        """Renders a chat, or refuses it: a template silently passes over what it does not know, such as tool calls."""
        text = self.render(chat)
        if lost := list(self._losses(chat, text)):
            columns = ",".join(dict.fromkeys(chat.columns[key] for key, _ in lost if key in chat.columns))
            remedy = f"Leave it unread with data.ignore_columns={columns}" if columns else "Remove that from the chat"
            reason = f"the chat template leaves out {' and '.join(what for _, what in lost[:3])}"
            raise BadRecord(reason, f"{remedy}, or {OTHER_TEMPLATE}", chat.place)
        return text

    def marked_starts(self, chat: Chat, text: str) -> dict[int, int]:
        """Returns where the assistant's messages start, by index, if `{% generation %}` marks each of them."""
        # Transformers reports those places only along with its own tokens, so the tag is made to write a sign.
        source = self._tokenizer.get_chat_template(self._text, chat.tools)
        signed = _GENERATION_TAG.sub(r"\g<0> %}{{ answer_sign }}{% set _ = none", source)
        if signed == source:
            return {}
        parts = self.render(chat, chat_template=signed, answer_sign=_SIGN).split(_SIGN)
        own = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if "".join(parts) != text or len(parts) != len(own) + 1:
            return {}
        return dict(zip(own, accumulate(map(len, parts)), strict=False))

    def _unframed(self, message: Message, index: int, place: str) -> Message:
        """Strips from a message a start or an end token that the template is about to write again."""
        content = message["content"]
        if not self._tokens.special.search(content):
            return message
        if message["role"] == "user" and self._question_opening and self._question_opening in content:
            reason = f"message {index + 1} has been through the chat template already, and would get its markers twice"
            raise BadRecord(reason, "Give the plain messages, or train on the whole text with recipe=causal_lm", place)
        if index == 0 and (start := self._tokenizer.bos_token) and self.render(_PROBE).startswith(start):
            content = content.removeprefix(start)
        if message["role"] == "assistant":
            content = re.sub(rf"(?:(?:{self.ending.pattern})\s*)+\Z", "", content)
        return message | {"content": content}

    @cached_property
    def _next_openings(self) -> dict[str, str]:
        """Gives the token that opens each role's turn, if an answer ends only there, as in GLM's template."""

        def after_answer(*more: Message) -> str:
            with suppress(BadRecord):
                text = self._applied(replace(_PROBE, messages=[*_PROBE.messages, *more]))
                return text.partition(_ANSWER["content"])[2]
            return ""

        if after_answer().strip():
            return {}
        opening = re.compile(rf"\s*(?:{self._tokens.special.pattern})")
        found = {role: opening.match(after_answer(_QUESTION | {"role": role})) for role in ("user", "tool")}
        return {role: match[0] for role, match in found.items() if match} if found["user"] else {}

    @cached_property
    def _question_opening(self) -> str:
        """Gives what the template writes before a question, from its last special token there, unless that is bos."""
        before = self.render(_PROBE).rpartition(_QUESTION["content"])[0]
        starts = [match.start() for match in self._tokens.special.finditer(before)]
        opening = before[starts[-1] :].strip() if starts else ""
        return "" if opening == self._tokenizer.bos_token else opening

    @cached_property
    def _takes_arguments_as_text(self) -> bool:
        """Tells whether the template pastes a call's arguments in, and so fails on an object or writes it as Python."""
        arguments = {"key": "value"}

        def written(given: object) -> str:
            with suppress(BadRecord):
                return self._applied(_PROBE.with_message(1, _ANSWER | {"tool_calls": [with_arguments(_CALL, given)]}))
            return ""

        from_object = written(arguments)
        return (not from_object or repr(arguments) in from_object) and as_json(arguments) in written(as_json(arguments))

    def _losses(self, chat: Chat, text: str) -> Iterator[tuple[str, str]]:
        """Yields the name of each thing that has no effect on the text, and how to speak of it."""
        if chat.tools and not self._differs(replace(chat, tools=None), text):
            yield "tools", "the tools"
        for name, value in chat.variables.items():
            if name not in self._options and value not in ("", []):
                yield name, f"the argument {name}"
        for index, message in enumerate(chat.messages):
            for key in _doubtful(message, text):
                # An answer is tried as the last message, since a template may well shorten it after that.
                tried = chat.before(index + 1) if message["role"] == "assistant" else chat
                dropped = REASONING_KEYS if key in REASONING_KEYS else (key,)
                without = {"content": ""} | {name: value for name, value in message.items() if name not in dropped}
                if not self._differs(tried.with_message(index, without), self.render(tried)):
                    yield key, f"the {key} of message {index + 1} ({message['role']})"

    def _writes(self, chat: Chat, word: str) -> bool | None:
        """Tells whether the word is in the chat's text, or returns None if the template fails on the chat."""
        try:
            return word in self.render(chat)
        except BadRecord:
            return None

    def _differs(self, chat: Chat, text: str) -> bool:
        try:
            return self.render(chat) != text
        except BadRecord:  # what the template cannot do without, it reads
            return True

    def _applied(self, chat: Chat, **options: Any) -> str:
        tools = {"tools": chat.tools} if chat.tools else {}
        own = {name: value for name, value in chat.variables.items() if name in self._options}
        arguments = {"chat_template": self._text, **self._variables, **own, **tools, **options}
        try:
            return self._tokenizer.apply_chat_template(chat.messages, tokenize=False, **arguments)
        except Exception as error:  # a template is a program, and may fail in any way
            reason = f"the chat template fails: {str(error).rstrip('.')}"
            raise BadRecord(reason, f"Correct the one at fault, or {OTHER_TEMPLATE}", chat.place) from None


def _doubtful(message: Message, text: str) -> Iterator[str]:
    """Yields the keys of a message that are meant for the model, and not plainly in `text`."""
    if message["content"].strip() not in text:
        yield "content"
    # A tool's result follows its call, so most templates have no use for its name.
    meant = _FOR_THE_MODEL - {"name"} if message["role"] == "tool" else _FOR_THE_MODEL
    yield from (key for key, value in message.items() if key in meant and value != "")


def _with_json_arguments(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    pairs = zip(message["tool_calls"], functions_called(message), strict=True)
    return message | {"tool_calls": [with_arguments(call, as_json(own.get("arguments", {}))) for call, own in pairs]}

"""Applies a chat template, and works out which of the text is the assistant's."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from inspect import signature
from itertools import accumulate, pairwise
from typing import Any

from accel_train.data.chat.messages import Chat, Message
from accel_train.data.chat.tokens import ChatTokenizer
from accel_train.data.schema import BadRecord
from accel_train.errors import UserError

DEFAULT_TEMPLATE = (
    "{{ bos_token if bos_token != eos_token }}"
    "{% for message in messages %}"
    "{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' }}\n\n"
    "{% endfor %}"
    "{{ 'Assistant:\\n' if add_generation_prompt }}"
)
"""For a model that has none. It needs no new token, whose embedding would have to be learned."""

_GENERATION_TAG = re.compile(r"\{%[-+]?\s*generation\b")
_SIGN = "\ud801"  # half a surrogate pair, which no valid text holds
_PROBE = "An answer"
_OTHER_TEMPLATE = "give another task.chat_template"


class ChatTemplate:
    def __init__(
        self, tokenizer: Any, tokens: ChatTokenizer, text: str | None, variables: Mapping[str, Any], eos: Sequence[str]
    ) -> None:
        """With no `text` it is the tokenizer's own. `eos` are the tokens at which the model stops as it is."""
        self._tokenizer, self._tokens, self._text, self._variables, self._eos = tokenizer, tokens, text, variables, eos
        own = text or tokenizer.chat_template
        source = "".join(own.values()) if isinstance(own, dict) else own
        reserved = {"messages", *signature(tokenizer.apply_chat_template).parameters} - {"tools", "documents"}
        for name in variables:
            if name in reserved or not (name.isidentifier() and re.search(rf"\b{name}\b", source)):
                raise UserError(f"task.template_kwargs.{name}: the chat template has no such option. Remove it.")

    def with_defaults(self) -> str | dict[str, str]:
        """The template to save: it writes the same for a caller who passes none of its variables."""
        defaults = "".join(
            f"{{% if {name} | default(none) is none %}}{{% set {name} = {value!r} %}}{{% endif %}}\n"
            for name, value in self._variables.items()
        )
        own = self._text or self._tokenizer.chat_template
        return {name: defaults + text for name, text in own.items()} if isinstance(own, dict) else defaults + own

    @cached_property
    def end_of_turn(self) -> str:
        """The first special token after an answer."""
        messages = [{"role": "user", "content": "A question"}, {"role": "assistant", "content": _PROBE}]
        _, found, after = self._render(Chat(messages, None, "task.chat_template")).rpartition(_PROBE)
        if not found:
            raise UserError(f"The chat template leaves out the assistant's messages. Correct it, or {_OTHER_TEMPLATE}.")
        if not (token := self._tokens.special.search(after)):
            raise UserError(
                f"The chat template ends an answer with {after!r}, which has no special token for the model to stop "
                "at. Name its markers in task.special_tokens, or give a task.chat_template that ends each answer "
                "with {{ eos_token }}."
            )
        return token[0]

    @cached_property
    def ends(self) -> list[str]:
        """The tokens that end an answer. Some templates have another for a call to a tool."""
        return list(dict.fromkeys([self.end_of_turn, *self._eos]))

    def prompt(self, chat: Chat) -> str:
        """The text that the next answer follows."""
        chat = self._masked(chat)
        self._refuse_losses(chat, self._render(chat))
        return self._render(chat, add_generation_prompt=True)

    def pieces(self, chat: Chat, answers: Sequence[int]) -> list[str]:
        """The chat's text, cut before and after each of these messages' own words and end of turn."""
        chat = self._masked(chat)
        text = self._render(chat)
        self._refuse_losses(chat, text)
        marked, bounds = self._marked_starts(chat, text), [0]
        for index in answers:
            start, own = (marked[index], text) if marked else self._as_written(chat, index, text)
            end = self._end(chat, index, own, start)
            if start < bounds[-1] or not text.startswith(own[:end]):
                raise BadRecord(
                    f"the chat template rewrites message {index + 1}, or those before it, once others follow, so the "
                    "assistant's tokens cannot be told",
                    f"Add task.loss_on=last to score only the last answer of each chat, or {_OTHER_TEMPLATE}",
                    chat.place,
                )
            bounds += [start, end]
        return [text[start:end] for start, end in pairwise([*bounds, len(text)])]

    def _as_written(self, chat: Chat, index: int, whole: str) -> tuple[int, str]:
        """Where an answer starts, in the text of the chat as it stood when that answer was its last message."""
        prompt = self._render(chat.before(index), add_generation_prompt=True)
        text = whole if index + 1 == len(chat.messages) else self._render(chat.before(index + 1))
        for opening in (prompt, prompt.rstrip()):
            if opening and text.startswith(opening):
                return len(opening), text
        raise BadRecord(
            f"the chat template's prompt for message {index + 1}, which ends in {prompt[-40:]!r}, is not what it "
            "writes before that message, so the assistant's tokens cannot be told",
            f"Set its options with task.template_kwargs, or {_OTHER_TEMPLATE}",
            chat.place,
        )

    def _marked_starts(self, chat: Chat, text: str) -> dict[int, int]:
        """Where the assistant's messages start, by index, if the template marks each with `{% generation %}`."""
        # Transformers reports those places only along with its own tokens, so the tag is made to write a sign.
        source = self._tokenizer.get_chat_template(self._text, chat.tools)
        signed = _GENERATION_TAG.sub(r"\g<0> %}{{ answer_sign }}{% set _ = none", source)
        if signed == source:
            return {}
        parts = self._render(chat, chat_template=signed, answer_sign=_SIGN).split(_SIGN)
        own = [index for index, message in enumerate(chat.messages) if message["role"] == "assistant"]
        if "".join(parts) != text or len(parts) != len(own) + 1:
            return {}
        return dict(zip(own, accumulate(map(len, parts)), strict=False))

    def _end(self, chat: Chat, index: int, text: str, start: int) -> int:
        """Where the answer's end of turn ends: past any that its content holds."""
        ending = re.compile("|".join(map(re.escape, self.ends)))
        ends = [match.end() for match in ending.finditer(text, start)]
        if later := ends[len(ending.findall(chat.messages[index]["content"])) :]:
            return later[0]
        raise BadRecord(
            f"the chat template does not end message {index + 1} with {' or '.join(self.ends)}, so the model would "
            "not learn to stop",
            f"Correct the chat, or {_OTHER_TEMPLATE}",
            chat.place,
        )

    def _refuse_losses(self, chat: Chat, text: str) -> None:
        """A template passes over what it does not know, such as calls to tools, without a word."""
        lost = ["the tools"] if chat.tools and not self._differs(replace(chat, tools=None), text) else []
        for index, message in enumerate(chat.messages):
            for key in _doubtful(message, text):
                # An answer is tried as the last message, since a template may well shorten it after that.
                tried = chat.before(index + 1) if message["role"] == "assistant" else chat
                without = {name: value for name, value in message.items() if name != key}
                changed = [*tried.messages[:index], {"content": ""} | without, *tried.messages[index + 1 :]]
                if not self._differs(replace(tried, messages=changed), self._render(tried)):
                    lost.append(f"the {key} of message {index + 1} ({message['role']})")
        if lost:
            reason = f"the chat template leaves out {' and '.join(lost[:3])}"
            raise BadRecord(reason, f"Remove that from the chat, or {_OTHER_TEMPLATE}", chat.place)

    def _differs(self, chat: Chat, text: str) -> bool:
        try:
            return self._render(chat) != text
        except BadRecord:  # what the template cannot do without, it reads
            return True

    def _masked(self, chat: Chat) -> Chat:
        return replace(chat, messages=self._tokens.masked(chat.messages), tools=self._tokens.masked(chat.tools))

    def _render(self, chat: Chat, **options: Any) -> str:
        tools = {"tools": chat.tools} if chat.tools else {}
        arguments = {"chat_template": self._text, **self._variables, **tools, **options}
        try:
            return self._tokenizer.apply_chat_template(chat.messages, tokenize=False, **arguments)
        except Exception as error:  # a template is a program, and may fail in any way
            reason = f"the chat template fails: {str(error).rstrip('.')}"
            raise BadRecord(reason, f"Correct the one at fault, or {_OTHER_TEMPLATE}", chat.place) from None


def _doubtful(message: Message, text: str) -> Iterator[str]:
    """The keys of a message that are meant for the model, and not plainly in `text`."""
    # A tool's result follows its call, so most templates have no use for what ties the two together.
    unsaid = {"role", "content", "weight", "tool_call_id", *(["name"] if message["role"] == "tool" else [])}
    if message["content"].strip() not in text:
        yield "content"
    yield from (key for key, value in message.items() if key not in unsaid and value != "")

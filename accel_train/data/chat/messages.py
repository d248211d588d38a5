"""Chats as files hold them: a list of messages, or a prompt and its response."""

import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from pydantic_core import from_json

from accel_train.data.schema import BadRecord, Column, Record, Value

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant", "observation": "tool"}
_KEYS = {"role": "role", "content": "content", "from": "role", "value": "content"}  # the last two are ShareGPT's


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None
    """The functions that the assistant may call, as JSON schemas."""
    place: str

    @classmethod
    def of(cls, record: Record) -> Self:
        values: Mapping[str, Any] = record.values
        if any(isinstance(value, list) for name, value in values.items() if name != "messages"):
            raise BadRecord("a chat template takes text, not a list of token ids", "Give the text", record.place)
        if "messages" in values:
            messages = json.loads(held) if isinstance(held := values["messages"], str) else held
        else:
            asked = "\n\n".join(values[name] for name in ("source", "context") if name in values)
            answered = [{"role": "assistant", "content": values["target"]}] if "target" in values else []
            messages = [{"role": "user", "content": asked}, *answered]
        if "system" in values and messages[0] != (system := {"role": "system", "content": values["system"]}):
            messages = [system, *messages]
        return cls(messages, json.loads(values.get("tools", "[]")) or None, record.place)

    def as_input(self) -> Record:
        """A record of nothing but text, since inputs are shown beside their outputs."""
        first = self.messages[0]
        values: dict[str, Value] = {"messages": json.dumps(self.messages, ensure_ascii=False)}
        if self.messages == [{"role": "user", "content": first["content"]}]:
            values = {"source": first["content"]}
        if self.tools:
            values["tools"] = json.dumps(self.tools, ensure_ascii=False)
        return Record(values, self.place)

    def before(self, index: int) -> Self:
        return replace(self, messages=self.messages[:index])


def answers(messages: list[Message]) -> list[int]:
    """The indices of the messages to learn from. A greeting that opens the chat answers nothing."""
    return [at for at, each in enumerate(messages) if at and each["role"] == "assistant" and each.get("weight", 1)]


def read_messages(value: Any) -> list[Message]:
    """Each with a `role`, a `content` that is text, and whatever else it holds."""
    messages = [_message(each, number) for number, each in enumerate(_objects(value, "messages"), 1)]
    if not messages:
        raise BadRecord("the chat has no messages")
    return messages


def _read_answered(value: Any) -> list[Message]:
    messages = read_messages(value)
    if not answers(messages):
        raise BadRecord("the chat has no answer to learn from", "Add a message with the role assistant")
    return messages


def _read_tools(value: Any) -> str:
    return json.dumps(_objects(value, "tools"), ensure_ascii=False)


def _objects(value: Any, name: str) -> list[dict[str, Any]]:
    """A list of objects, which a table's cell holds as JSON."""
    try:
        # Written out and read back, to refuse what a cache or a tokenizer cannot take: dates, bytes, lone surrogates.
        objects = from_json((value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)).encode())
    except (ValueError, TypeError) as error:
        raise BadRecord(f"the {name} are not valid JSON ({error})", "Write them as json.dumps does") from None
    if not isinstance(objects, list) or not all(isinstance(each, dict) for each in objects):
        raise BadRecord(f"the {name} are {reprlib.repr(objects)}, not a list of objects")
    return objects


def _message(given: dict[str, Any], number: int) -> Message:
    # Parquet gives each message the keys of all, and OpenAI's client sends empty ones.
    filled = {key: value for key, value in given.items() if value not in (None, [])}
    message = {_KEYS.get(key.lower(), key): value for key, value in filled.items()}
    if len(message) < len(filled):
        raise BadRecord(f"message {number} has its role or content twice, among {', '.join(filled)}")
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise BadRecord(f"message {number} needs a role and a content, and has {', '.join(filled) or 'nothing'}")
    role = str(message["role"]).strip().lower()
    if (role := _OTHER_ROLES.get(role, role)) not in _ROLES:
        raise BadRecord(f"message {number} has the role {reprlib.repr(role)}", f"Use one of {', '.join(_ROLES)}")
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f"message {number} has the weight {reprlib.repr(message['weight'])}, not 0 or 1")
    return message | {"role": role, "content": _text(message.get("content", ""), number)}


def _text(content: Any, number: int) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord(f"the content of message {number} is {reprlib.repr(content)}, and only text can be read")
    return "".join(texts)  # type: ignore[arg-type]


_MESSAGES = Column(
    "messages",
    ("conversations", "conversation", "chat"),
    _read_answered,
    required=False,
    instead_of=("source", "target", "context"),
)
CHATS = (
    # `source` comes last, since in chat data it usually says where a record is from.
    Column("source", ("prompt", "instruction", "question", "query", "problem", "user", "human", "input", "source")),
    Column("target", ("response", "completion", "output", "solution", "answer", "assistant", "reply", "target")),
    Column("context", ("input",), required=False),
    Column("system", ("system_prompt", "system_message"), required=False),
    _MESSAGES,
    Column("tools", kind=_read_tools, required=False),
)
OPEN_CHATS = tuple(
    replace(column, kind=read_messages) if column is _MESSAGES else column
    for column in CHATS
    if column.name != "target"
)
"""Those that may still wait for their answer."""

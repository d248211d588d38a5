"""Defines the columns of chat data: those that make a chat, and those that forbid training on it as it stands."""

import re
import reprlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from accel_train.data.chat.messages import (
    MEDIA,
    REASONING_COLUMNS,
    REASONING_KEYS,
    VERDICTS,
    Message,
    answers,
    as_json,
    messages_of,
    read_json,
    read_messages,
    read_objects,
)
from accel_train.data.chat.preferences import compared_chats
from accel_train.data.reading.lists import read_list
from accel_train.data.records import BadRecord, Column, Record, Value

Values = Mapping[str, Value]
Read = Callable[[Any, Values], Value | None]

_EMPTY: tuple[object, ...] = ([], {}, "[]", "{}")
_JSON_MESSAGES = re.compile(r'\s*\[\s*\{\s*"')
_PRINTED_MESSAGES = re.compile(r"\s*\[\{'(role|content|from|value)':")
_BAD = ("false", "0", "0.0", "-1", "-1.0", "no", "bad", "wrong", "incorrect", "rejected", "undesirable")
_TOPIC_NUMBER = re.compile(r"([2-9]|[1-9]\d+)(\.0)?")
_MODES = ("on", "off", "true", "false", "yes", "no", "none", "low", "medium", "high")
"""A column of reasoning holds these where it only says whether there is any."""
_ANSWERS = ("response", "completion", "output", "solution", "answer", "assistant", "reply", "target")
_NAME_BOTH = "name the columns with data.source_field and data.target_field"


def _read_answered(value: Any) -> list[Message]:
    messages = read_messages(value)
    if not answers(messages):
        remedy = f"Add a message with the role assistant or, if the answer has its own column, {_NAME_BOTH}"
        raise BadRecord("the chat has no answer to learn from", remedy)
    return messages


def _read_prompt(value: Any, _: Values) -> Value:
    return _text_or_messages(value, "source", is_answer=False)


def _unless_printed(value: Any) -> Any:
    """Reads messages that pandas has put into a cell as Python prints them."""
    if not (isinstance(value, str) and _PRINTED_MESSAGES.match(value)):
        return value
    if (messages := read_list(value)) is None:
        raise BadRecord("the messages are not valid JSON", "Write them as json.dumps does")
    return messages


def _read_chosen(value: Any, _: Values) -> Value:
    return _text_or_messages(_unless_printed(value), "chosen", is_answer=True)


def _read_rejected(value: Any, earlier: Values) -> Value:
    rejected = _text_or_messages(_unless_printed(value), "rejected", is_answer=True)
    compared_chats(Record({**earlier, "rejected": rejected}, ""))  # a bad pair is then counted as it is read
    return rejected


def _read_completion(value: Any, earlier: Values) -> Value:
    completion = _text_or_messages(value, "target", is_answer=True)
    if isinstance(completion, list) and not answers(messages_of({**earlier, "target": completion})):
        raise BadRecord("there is no answer to learn from", "Add a message with the role assistant")
    return completion


def _text_or_messages(value: Any, column: str, *, is_answer: bool) -> Value:
    if isinstance(value, str):
        # A table's cell holds messages as JSON. A text that only quotes a chat is told by how that ends.
        if _JSON_MESSAGES.match(value):
            with suppress(BadRecord):
                if ((messages := read_messages(value))[-1]["role"] == "assistant") == is_answer:
                    return messages
        return value
    if isinstance(value, dict) and value.keys() & {"role", "from"}:
        return read_messages([value])
    if isinstance(value, list) and not any(isinstance(each, int) for each in value):
        return read_messages(value)
    other = "COLUMN.KEY" if isinstance(value, dict) else "COLUMN"
    reason = f"{reprlib.repr(value)} is not text or a list of messages"
    raise BadRecord(reason, f"Correct it, or set data.{column}_field={other}")


def _read_text(value: Any, _: Values) -> str:
    if not isinstance(value, str):
        raise BadRecord(f"{reprlib.repr(value)} is not text")
    return value


def _read_history(value: Any, _: Values) -> str:
    """Reads messages or, as in Alpaca's layout, pairs of a prompt and its response."""
    turns = read_json(value, "earlier turns")
    if isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns):
        pairs = (zip(("user", "assistant"), pair, strict=True) for pair in turns)
        turns = [{"role": role, "content": text} for pair in pairs for role, text in pair]
    return as_json(read_messages(turns))


def _read_tools(value: Any, _: Values) -> str:
    return as_json(list(map(_tool, read_objects(value, "tools"))))


def _read_functions(value: Any, _: Values) -> str:
    """Reads tools in OpenAI's older form, which has the bare schemas."""
    tools = map(_tool, read_objects(value, "functions"))
    return as_json([each if "function" in each else {"type": "function", "function": each} for each in tools])


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns the tool with its parameters as an object, since tables often hold them as JSON."""
    if isinstance(tool.get("function"), dict):
        return tool | {"function": _tool(tool["function"])}
    if isinstance(saved := tool.get("parameters"), str) and saved.startswith("{"):
        return tool | {"parameters": read_json(saved, "parameters of a tool")}
    return tool


def _read_documents(value: Any, _: Values) -> str:
    documents = read_json(value, "documents")
    if isinstance(documents, list):
        documents = [{"text": each} if isinstance(each, str) else each for each in documents]
    return as_json(read_objects(documents, "documents"))


def _read_variables(value: Any, _: Values) -> str | None:
    variables = read_json(value, "template's arguments")
    if not isinstance(variables, dict):
        raise BadRecord(f"the template's arguments are {reprlib.repr(variables)}, not an object")
    given = {name: each for name, each in variables.items() if each is not None}
    return as_json(given) if given else None


def _read_switch(value: Any, _: Values) -> str:
    if (switch := str(value).strip().lower()) not in ("true", "false", "1", "0"):
        raise BadRecord(f"{reprlib.repr(value)} is not true or false")
    return as_json(switch in ("true", "1"))


def _read_reasoning(value: Any, earlier: Values) -> str | None:
    """Reads the last answer's reasoning, unless the answer holds it already."""
    if isinstance(value, list) and all(isinstance(step, str) for step in value):
        value = "\n".join(value)
    if isinstance(value, int | float) or (text := _read_text(value, earlier).strip()).lower() in _MODES:
        return None
    answer = _last_answer(earlier)
    others = [answer.get(key) for key in REASONING_KEYS] + [earlier.get(name) for name in REASONING_COLUMNS]
    if any(text in str(each) for each in (answer["content"], *others) if each):
        return None
    if any(others):
        raise BadRecord("there is a second reasoning for the last answer", "Keep one")
    return value if text else None


def _refuse_media(value: Any, _: Values) -> None:
    if value:
        raise BadRecord("there is an image, a sound or a video, and only text can be read", "Remove it")


def _refuse_bad(value: Any, earlier: Values) -> None:
    """Refuses an answer that is marked as bad. A label that repeats the answer is the thing to say, and no verdict."""
    label = str(value).strip().lower()
    if label in _BAD and label != _last_answer(earlier)["content"].strip().lower():
        raise BadRecord(f"{value!r} marks the answer as bad, and training would imitate it", "Remove the record")


def _numbers_topics(value: Any) -> bool:
    """Tells whether a value numbers a topic. A verdict has two sides, so beside a 2 or more, a 0 is only a class."""
    return bool(_TOPIC_NUMBER.fullmatch(str(value).strip()))


def _refuse_rejected(value: Any, _: Values) -> None:
    if str(value).lower() == "true":
        raise BadRecord("the answer is marked as rejected, and training would imitate it", "Remove the record")


def _refuse_other_choice(value: Any, earlier: Values) -> None:
    if isinstance(value, int) or str(value).lower() in ("true", "false"):
        _refuse_bad(value, earlier)
        return
    chosen = _text_or_messages(value, "target", is_answer=True)
    text = chosen[-1]["content"] if isinstance(chosen, list) else str(chosen)
    if text.strip() != _last_answer(earlier)["content"].strip():
        raise BadRecord("the chosen answer is not the one that would be learned", f"To learn it, {_NAME_BOTH}")


def _refuse_left_over(_: Any, earlier: Values) -> None:
    if "messages" in earlier and messages_of(earlier)[-1]["role"] != "assistant":
        raise BadRecord("there is an answer that the messages lack", f"To learn it, {_NAME_BOTH}")


def _last_answer(values: Values) -> Message:
    messages = messages_of(values)
    return messages[answers(messages)[-1]]


def _optional(name: str, read: Read, *aliases: str) -> Column:
    """Makes an optional column in which an empty list is no value, so that a record is the same without it."""
    return Column(
        name, aliases, required=False, read=lambda value, earlier: None if value in _EMPTY else read(value, earlier)
    )


_MESSAGES = Column(
    "messages",
    ("conversations", "conversation", "chat"),
    _read_answered,
    required=False,
    instead_of=("source", "target", "context", "input"),
)
_SOURCES = ("prompt", "instruction", "question", "query", "problem", "user", "human", "input", "source")
"""`source` comes last, since in chat data it usually says where a record is from."""
_CORE = (
    Column("source", _SOURCES, read=_read_prompt),
    Column("target", _ANSWERS, read=_read_completion),
    Column("context", ("input",), required=False, read=_read_text),
    Column("system", ("system_prompt", "system_message"), required=False, read=_read_text),
    _MESSAGES,
    Column("tools", required=False, read=_read_tools),
)
_TURNS = (
    *_CORE,
    Column("input", required=False, read=_read_text),
    _optional("history", _read_history, "chat_history", "conversation_history"),
    _optional("functions", _read_functions),
    _optional("documents", _read_documents),
    _optional("chat_template_kwargs", _read_variables),
    _optional("enable_thinking", _read_switch),
    *(_optional(name, _refuse_media) for name in MEDIA),
)
CHATS = (
    *_TURNS,
    *(_optional(name, _read_reasoning) for name in REASONING_COLUMNS),
    *(replace(_optional(name, _refuse_bad), unless=_numbers_topics) for name in VERDICTS),
    _optional("chosen", _refuse_other_choice),
    _optional("rejected", _refuse_rejected),
    _optional("answer", _refuse_left_over, *_ANSWERS),
)
UNREAD_IN_0_1 = CHATS[len(_CORE) :]
OPEN_CHATS = tuple(
    replace(column, kind=read_messages) if column is _MESSAGES else column
    for column in _TURNS
    if column.name != "target"
)
"""These are the columns of chats that may still wait for their answer."""

PREFERENCES = (
    replace(_CORE[0], required=False, read=lambda value, earlier: _read_prompt(_unless_printed(value), earlier)),
    *(replace(column, instead_of=()) for column in OPEN_CHATS[1:]),
    Column("chosen", ("response_chosen", "chosen_response", "preferred", "accepted"), read=_read_chosen),
    Column("rejected", ("response_rejected", "rejected_response", "dispreferred"), read=_read_rejected),
)
"""The prompt is optional, since the two answers may be whole chats."""

"""Brings a chat's messages into the one form that templates take, however a file holds them."""

import datetime
import json
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self

from pydantic_core import from_json

from accel_train.data.records import BadRecord, Record, Value

Message = dict[str, Any]

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""These are a message's names for its reasoning, which Transformers takes for one another."""
REASONING_COLUMNS = (*REASONING_KEYS, "thought", "cot", "complex_cot", "chain_of_thought", "reasoning_trace")
VERDICTS = ("label", "kto_tag", "is_correct")
"""Columns and keys of these names say whether an answer is a good one."""
MEDIA = tuple(map("".join, product(("image", "img", "audio", "video"), ("", "_url", "_path", "_file"), ("", "s"))))

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "model", "bot"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response"), "tool"),
}
_CALLING_ROLES = ("function_call", "tool_call")
_KEYS = {"role": "role", "content": "content", "from": "role", "value": "content"}  # the last two are ShareGPT's
_SCORING_FLAGS = ("train", "training", "trainable", "loss")
_TEXT_PARTS = ("text", "input_text", "output_text", None)


@dataclass(frozen=True)
class Chat:
    """A chat is one conversation, with all else that the template is given for it."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None
    """These are the functions that the assistant may call, as JSON schemas."""
    place: str
    variables: dict[str, Any] = field(default_factory=dict)
    """These are this chat's own arguments for the template."""
    columns: dict[str, str] = field(default_factory=dict)
    """This maps the name of the tools, a variable or a message's key to the column that it came from."""

    @classmethod
    def of(cls, record: Record) -> Self:
        values: Mapping[str, Any] = record.values
        messages = messages_of(values)
        variables = json.loads(values.get("chat_template_kwargs", "{}"))
        columns = dict.fromkeys(variables, "chat_template_kwargs")
        for name in ("documents", "enable_thinking"):
            if name in values:
                variables[name], columns[name] = json.loads(values[name]), name
        for name in values.keys() & REASONING_COLUMNS:
            last = answers(messages)[-1]
            messages[last] = messages[last] | {"reasoning_content": values[name]}
            columns["reasoning_content"] = name
        offered = [name for name in ("tools", "functions") if name in values]
        tools = [tool for name in offered for tool in json.loads(values[name])]
        columns |= {"tools": ",".join(offered)} if tools else {}
        return cls(messages, tools or None, record.place, variables, columns)

    @property
    def uses_tools(self) -> bool:
        return bool(self.tools) or any("tool_calls" in each for each in self.messages)

    def as_input(self) -> Record:
        """Returns the chat as a record of nothing but text, since inputs are shown beside their outputs."""
        first = self.messages[0]
        values: dict[str, Value] = {"messages": as_json(self.messages)}
        if self.messages == [{"role": "user", "content": first["content"]}]:
            values = {"source": first["content"]}
        more = {"tools": self.tools, "chat_template_kwargs": self.variables}
        return Record(values | {name: as_json(value) for name, value in more.items() if value}, self.place)

    def before(self, index: int) -> Self:
        return replace(self, messages=self.messages[:index])

    def with_message(self, index: int, message: Message) -> Self:
        return replace(self, messages=[*self.messages[:index], message, *self.messages[index + 1 :]])


def messages_of(values: Mapping[str, Any]) -> list[Message]:
    """Returns the turns that a record's columns hold, in their order."""
    if "messages" in values:
        turns = json.loads(held) if isinstance(held := values["messages"], str) else held
    else:
        turns = _answered(_prompt(values), values.get("target", []))
    opening = int(turns[0]["role"] in ("system", "developer"))
    messages = [*turns[:opening], *json.loads(values.get("history", "[]")), *turns[opening:]]
    if "system" in values and messages[0] != (system := {"role": "system", "content": values["system"]}):
        return [system, *messages]
    return messages


def _prompt(values: Mapping[str, Any]) -> list[Message]:
    source, more = values["source"], [values[name] for name in ("context", "input") if name in values]
    *earlier, last = [{"role": "user", "content": source}] if isinstance(source, str) else source
    return [*earlier, last | {"content": "\n\n".join([last["content"], *more])}]


def _answered(prompt: list[Message], target: str | list[Message]) -> list[Message]:
    """Joins a prompt and its completion, which alone is learned. In data of preferences it often repeats the prompt."""
    completion = [{"role": "assistant", "content": target}] if isinstance(target, str) else target
    if completion[: len(prompt)] == prompt:
        completion = completion[len(prompt) :]
    elif len(prompt) == 1 and prompt[0] in completion:
        return completion
    return [*(each | {"weight": 0} if each["role"] == "assistant" else each for each in prompt), *completion]


def answers(messages: list[Message]) -> list[int]:
    """Returns the indices of the messages to learn from. A greeting that opens the chat answers nothing."""
    return [at for at, each in enumerate(messages) if at and each["role"] == "assistant" and each.get("weight", 1)]


def functions_called(message: Message) -> list[dict[str, Any]]:
    """Returns the `name` and `arguments` of each call, whether or not it wraps them as OpenAI does."""
    return [call.get("function", call) for call in message.get("tool_calls", ())]


def with_arguments(call: dict[str, Any], arguments: Any) -> dict[str, Any]:
    changed = call.get("function", call) | {"arguments": arguments}
    return call | {"function": changed} if "function" in call else changed


def read_messages(value: Any) -> list[Message]:
    """Reads a list of messages, each with a `role`, a `content` that is text, and whatever else it holds."""
    given = read_objects(value, "messages")
    messages = [_message(each, number) for number, each in enumerate(given, 1)]
    if not messages:
        raise BadRecord("the chat has no messages")
    if any(each.get("function_call") for each in given):  # OpenAI's older form, in which results have this role
        return [each | {"role": "tool"} if each["role"] == "function" else each for each in messages]
    return messages


def read_objects(value: Any, name: str) -> list[dict[str, Any]]:
    """Reads a list of objects. The list, or each object, may have been saved as JSON."""
    objects = read_json(value, name)
    if isinstance(objects, list):
        objects = [read_json(each, name) if isinstance(each, str) and each[:1] == "{" else each for each in objects]
    if not isinstance(objects, list) or not all(isinstance(each, dict) for each in objects):
        raise BadRecord(f"the {name} are {reprlib.repr(objects)}, not a list of objects")
    return objects


def read_json(value: Any, name: str) -> Any:
    """Reads a value that a table's cell holds as JSON."""
    try:
        # Written out and read back, to refuse what a cache or a tokenizer cannot take: bytes and lone surrogates.
        return from_json((value if isinstance(value, str) else as_json(value)).encode())
    except (ValueError, TypeError) as error:
        raise BadRecord(f"the {name} are not valid JSON ({error})", "Write them as json.dumps does") from None


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_as_date)


def _as_date(value: object) -> str:
    if not isinstance(value, datetime.date | datetime.time):
        raise TypeError(f"they hold a value of type {type(value).__name__}")
    return value.isoformat()


def _message(given: dict[str, Any], number: int) -> Message:
    # Parquet gives each message the keys of all, and OpenAI's client sends empty ones.
    filled = {key: value for key, value in given.items() if value not in (None, [])}
    message = {_KEYS.get(key.lower(), key): value for key, value in filled.items()}
    if len(message) < len(filled):
        raise BadRecord(f"message {number} has its role or content twice, among {', '.join(filled)}")
    if "role" not in message or not message.keys() & {"content", "tool_calls", "function_call"}:
        raise BadRecord(f"message {number} needs a role and a content, and has {', '.join(filled) or 'nothing'}")
    if media := [key for key, value in message.items() if value and key in MEDIA]:
        raise BadRecord(f"message {number} has {media[0]}, and only text can be read", "Remove that")
    role = str(message["role"]).strip().lower().replace("-", "_")
    if role in _CALLING_ROLES and "content" in message:  # ShareGPT's, whose text is the call
        role, message["function_call"] = "assistant", message.pop("content")
    if (role := _OTHER_ROLES.get(role, role)) not in _ROLES:
        raise BadRecord(f"message {number} has the role {reprlib.repr(role)}", f"Use one of {', '.join(_ROLES)}")
    message = _with_weight(_with_calls(message, number), number)
    return message | {"role": role, "content": _text(message.get("content", ""), number)}


def _with_weight(message: Message, number: int) -> Message:
    if message.get("weight", 1) not in (0, 1):
        raise BadRecord(f"message {number} has the weight {reprlib.repr(message['weight'])}, not 0 or 1")
    if message.get("weight", 1) and (verdicts := [key for key in VERDICTS if message.get(key) == 0]):
        raise BadRecord(f"message {number} is marked as bad by its {verdicts[0]}", "Give it the weight 0")
    return message | {"weight": 0} if any(message.get(flag) == 0 for flag in _SCORING_FLAGS) else message


def _with_calls(message: Message, number: int) -> Message:
    """Returns the message with its calls in `tool_calls`, and their arguments as objects."""
    name = f"tool calls of message {number}"
    calls = read_objects(message.get("tool_calls") or [], name) if "tool_calls" in message else []
    if older := message.get("function_call"):
        functions = read_json(older, name)
        functions = read_objects(functions if isinstance(functions, list) else [functions], name)
        calls += [{"type": "function", "function": each} for each in functions]
    rest = {key: value for key, value in message.items() if key != "function_call" and (calls or key != "tool_calls")}
    return rest | {"tool_calls": [_call(each, number) for each in calls]} if calls else rest


def _call(call: dict[str, Any], number: int) -> dict[str, Any]:
    function = call.get("function", call)
    if not isinstance(function, dict):
        raise BadRecord(f"message {number} calls {reprlib.repr(function)}, not an object with a name and arguments")
    if "parameters" in function and "arguments" not in function:  # some templates' name for them
        return call
    arguments = function.get("arguments") or {}
    while isinstance(arguments, str):  # some logs hold JSON of JSON
        arguments = read_json(arguments, f"arguments of a call in message {number}")
    return with_arguments(call, arguments)


def _text(content: Any, number: int) -> str:
    parts = content if isinstance(content, list) else [content]
    texts = [part.get("text") if isinstance(part, dict) and part.get("type") in _TEXT_PARTS else part for part in parts]
    if not all(isinstance(text, str) for text in texts):
        raise BadRecord(f"the content of message {number} is {reprlib.repr(content)}, and only text can be read")
    return "".join(texts)  # type: ignore[arg-type]

"""Learns from a chat template how it writes calls to tools, and reads such calls out of what a model writes.

The template is given calls whose parts can be recognised. What it writes between two parts is a link, and a model's
call is read by following the links. So no family of models is known by name. Transformers' `parse_response` needs a
description that few tokenizers have.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Self

from accel_train.data.chat.call_values import Unfinished, after_space, read_literal, read_object, typed
from accel_train.data.chat.messages import Message, functions_called
from accel_train.data.chat.template import ChatTemplate
from accel_train.data.records import BadRecord

Call = tuple[str, dict[str, Any]]
"""A call is a function's name and its arguments."""

_NAMES, _IDS, _KEYS = ("probe_first", "probe_second"), ("Probe0001", "Probe0002"), ("probe_a", "probe_b")
_TEXT, _NUMBER = "probe\ntext", 918273645  # the line break shows whether a string is escaped
_ARGUMENTS: list[dict[str, Any]] = [
    dict(zip(_KEYS, (_TEXT, _NUMBER), strict=True)),
    dict(zip(_KEYS, (_NUMBER, _TEXT), strict=True)),
    {},
]
_WORD = re.compile(r"[\w.-]+")
_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)


class _Part(Enum):
    START = auto()
    CALL = auto()  # a JSON object that holds the name and the arguments
    NAME = auto()
    ARGUMENTS = auto()  # a JSON object
    KEY = auto()
    TEXT = auto()  # a string that is written as it is
    LITERAL = auto()
    ID = auto()
    END = auto()


_SPELLINGS = {
    **dict.fromkeys(_NAMES, _Part.NAME),
    **dict.fromkeys(_IDS, _Part.ID),
    **dict.fromkeys(_KEYS, _Part.KEY),
    **dict.fromkeys((json.dumps(_TEXT), repr(_TEXT), str(_NUMBER)), _Part.LITERAL),
    _TEXT: _Part.TEXT,
}
_PART = re.compile("|".join(map(re.escape, [*_SPELLINGS, "{"])))


@dataclass(frozen=True)
class _Link:
    """A link is the text between two parts of a call. A model may space it differently."""

    before: _Part
    text: str
    after: _Part

    @cached_property
    def whole(self) -> re.Pattern[str]:
        return re.compile(r"\s*".join(self._characters))

    @cached_property
    def begun(self) -> re.Pattern[str]:
        """Matches the link, or as much of it as comes before the end of the text."""
        return re.compile("".join(self._characters[:1] + [rf"\s*(?:{each}|\Z)" for each in self._characters[1:]]))

    @property
    def _characters(self) -> list[str]:
        return [re.escape(each) for each in self.text if not each.isspace()]


class Reply(NamedTuple):
    """A reply is a model's text, taken apart."""

    content: str
    calls: list[Call]
    unfinished: str
    """This end of the text may still become a call. If the model has stopped, it belongs after `content`."""


class CallFormat:
    """Reads the calls that one template writes."""

    def __init__(self, links: Sequence[_Link], fields: tuple[str, str]) -> None:
        """`fields` are the keys of the name and of the arguments, where a call is one JSON object."""
        text, literal = ({each.text for each in links if each.after is part} for part in (_Part.TEXT, _Part.LITERAL))
        self._fields, self._is_untyped = fields, text == literal
        self._quote = min(text).removeprefix(min(literal)) if text and literal else ""
        kept = [each for each in links if not (self._is_untyped and each.after is _Part.LITERAL)]
        kept.sort(key=lambda link: (link.after is _Part.END, -len(link.text)))
        self._links = {part: [link for link in kept if link.before is part] for part in _Part}
        self._opening = self._links[_Part.START][0]
        self.written = " ".join(link.text for link in links)
        """This holds every marker of a call."""

    @classmethod
    def of(cls, template: ChatTemplate) -> Self | None:
        """Returns the template's format, unless it writes no calls or some that would be read back wrongly."""
        if not (probes := dict(_probes(template, _ARGUMENTS))):
            return None
        fields = next((found for text in probes for found in _fields(text)), ("name", "arguments"))
        made = cls(list(dict.fromkeys(link for text in probes for link in _links(text))), fields)
        probes |= _probes(template, [{"other": "plain words"}])
        return made if all(made.read(text) == Reply("", calls, "") for text, calls in probes.items()) else None

    def opens(self, text: str) -> bool:
        """Tells whether the text holds the marker with which a call begins."""
        return bool(self._opening.text.strip() and self._opening.whole.search(text, _after_thought(text)))

    def read(self, text: str, tools: Sequence[Mapping[str, Any]] = ()) -> Reply:
        """Takes apart a text that has no space at its ends. What is not a well-formed call stays in the content."""
        outside, calls, done, held = list[str](), list[Call](), 0, None
        for start in self._starts(text):
            if start < done:
                continue
            try:
                parts, end = self._follow(text, start, _Part.START)
                calls += self._calls(parts, tools)
            except Unfinished:
                held = start if held is None else held
            except (ValueError, RecursionError):
                continue
            else:
                outside.append(text[done:start])
                done, held = end, None
        settled, whole = ("\n".join(filter(None, map(str.strip, [*outside, text[done:end]]))) for end in (held, None))
        return Reply(settled, calls, whole[len(settled) :])

    def _starts(self, text: str) -> Iterator[int]:
        """Yields where a call may begin. One that has no marker, as in Llama 3, must open the answer."""
        start = _after_thought(text)
        if self._opening.text.strip():
            yield from (match.start() for match in self._opening.begun.finditer(text, start))
        else:
            yield start

    def _follow(self, text: str, at: int, before: _Part) -> tuple[list[tuple[_Part, Any]], int]:
        """Returns the parts from here to the end of the calls, and that end."""
        at, failure = after_space(text, at), ValueError()
        for link in self._links[before]:
            try:
                if not (match := link.whole.match(text, at)):
                    raise Unfinished if at == len(text) or link.begun.match(text, at) else ValueError
                if link.after is _Part.END:
                    return [], match.end()
                value, end = self._value(text, match.end(), link)
                rest, end = self._follow(text, end, link.after)
                return [(link.after, value), *rest], end
            except ValueError as error:
                failure = failure if isinstance(failure, Unfinished) else error
        raise failure

    def _value(self, text: str, at: int, link: _Link) -> tuple[Any, int]:
        if link.after is _Part.TEXT:
            return self._text(text, at, link)
        if (at := after_space(text, at)) == len(text):
            raise Unfinished
        if link.after in (_Part.CALL, _Part.ARGUMENTS):
            return read_object(text, at)
        if link.after is _Part.LITERAL:
            return read_literal(text, at, self._quote)
        if not (word := _WORD.match(text, at)):
            raise ValueError("There is no name.")
        return word[0], word.end()

    def _text(self, text: str, at: int, link: _Link) -> tuple[str, int]:
        """Reads up to the nearest link, less the space that the template puts around a value."""
        found = {match.start(): each for each in self._links[_Part.TEXT] if (match := each.whole.search(text, at))}
        if not found:
            raise Unfinished
        end = min(found)
        opening, closing = link.text[len(link.text.rstrip()) :], found[end].text[: after_space(found[end].text, 0)]
        return text[at:end].removeprefix(opening).removesuffix(closing), end

    def _calls(self, parts: Sequence[tuple[_Part, Any]], tools: Sequence[Mapping[str, Any]]) -> list[Call]:
        calls, key = list[Call](), ""
        for part, value in parts:
            if part is _Part.CALL:
                calls.append(self._unwrapped(value))
            elif part is _Part.NAME:
                calls.append((value, {}))
            elif part is not _Part.ID and not calls:
                raise ValueError("There are arguments before any name.")
            elif part is _Part.ARGUMENTS:
                calls[-1][1].update(value)
            elif part is _Part.KEY:
                key = value
            elif part is not _Part.ID:
                name, arguments = calls[-1]
                arguments[key] = typed(value, _schema(tools, name, key)) if self._is_untyped else value
        json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()  # no client could read NaN or half a character
        return calls

    def _unwrapped(self, call: Any) -> Call:
        function = call["function"] if isinstance(call.get("function"), dict) else call
        keys = (self._fields[1], "arguments", "parameters")
        name, arguments = function.get(self._fields[0]), next((function[key] for key in keys if key in function), None)
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if not (name and isinstance(name, str) and isinstance(arguments, dict)):
            raise ValueError("The object is no call.")
        return name, arguments


def _after_thought(text: str) -> int:
    """Returns where the answer begins, since a call that a model only thinks of is not made."""
    return match.end() if (match := _THOUGHT.match(text)) else 0


def _schema(tools: Sequence[Mapping[str, Any]], name: str, key: str) -> Any:
    found: Any = next((own for tool in tools if (own := _inside(tool, "function") or tool).get("name") == name), None)
    return _inside(found, "parameters", "properties", key)


def _inside(value: Any, *keys: str) -> Any:
    """Returns the object under these keys, if there is one."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else None


def _probes(template: ChatTemplate, tried: Sequence[dict[str, Any]]) -> Iterator[tuple[str, list[Call]]]:
    """Yields what the template writes for one call and for two, with those calls, as far as it takes them."""
    for arguments in tried:
        calls = [
            {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
            for name, id in zip(_NAMES, _IDS, strict=True)
        ]
        for count in (1, 2):
            answer: Message = {"role": "assistant", "content": "", "tool_calls": calls[:count]}
            with suppress(BadRecord):
                if _NAMES[count - 1] in (text := template.answer_text(answer)):
                    yield text, [(each["name"], each["arguments"]) for each in functions_called(answer)]


def _links(text: str) -> Iterator[_Link]:
    parts = [(_Part.START, 0, 0), *_parts(text), (_Part.END, len(text), len(text))]
    return (_Link(before, text[start:end], after) for (before, _, start), (after, end, _) in pairwise(parts))


def _parts(text: str) -> Iterator[tuple[_Part, int, int]]:
    """Yields each part of a probe's calls, with where it starts and ends."""
    at = 0
    while match := _PART.search(text, at):
        part, at = _SPELLINGS.get(match[0]), match.end()
        if part is _Part.NAME and match[0] in text[at:]:  # some templates write it twice
            part = _Part.ID
        with suppress(ValueError):
            value, end = read_object(text, match.start())
            if value in _ARGUMENTS or _fields_of(value):
                part, at = _Part.ARGUMENTS if value in _ARGUMENTS else _Part.CALL, end
        if part:
            yield part, match.start(), at


def _fields(text: str) -> Iterator[tuple[str, str]]:
    calls = (json.loads(text[start:end]) for part, start, end in _parts(text) if part is _Part.CALL)
    return filter(None, map(_fields_of, calls))


def _fields_of(call: dict[str, Any]) -> tuple[str, str] | None:
    """Returns the keys under which an object holds a probe's name and its arguments, if it holds both."""
    function = _inside(call, "function") or call
    name, arguments = ([key for key, value in function.items() if value in known] for known in (_NAMES, _ARGUMENTS))
    return (name[0], arguments[0]) if name and arguments else None

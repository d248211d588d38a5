"""Reads tagged text, as words with tags or as spans of characters, and converts between tags and entities."""

import reprlib
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import regex

from accel_train.data.reading.lists import read_list
from accel_train.data.records import BadRecord, Column, Value

OUTSIDE = "O"
_PREFIXED = regex.compile(r"([BIESLUM])[-_](.+)", regex.DOTALL)
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = regex.compile(rf"[\w--[{_UNSPACED}]]+|(?!\s)\X", regex.V1)
"""In a script without spaces, each character counts as a word."""
_SPAN_KEYS = (
    ("start", "start_offset", "begin"),
    ("end", "end_offset"),
    ("label", "labels", "type", "entity", "entity_group", "entity_type", "tag"),
)

Entity = tuple[int, int, str]
"""It has a start, an end and a type."""


class Words(NamedTuple):
    """Holds a text, and where each of its words starts and ends."""

    text: str
    bounds: list[tuple[int, int]]

    @classmethod
    def of(cls, value: Value, breaks: Sequence[int] = ()) -> "Words":
        """A list holds the words. A text is split at spaces, at punctuation, and at `breaks`."""
        if isinstance(value, list):
            starts = accumulate((len(word) + 1 for word in value), initial=0)
            return cls(" ".join(value), [(at, at + len(word)) for at, word in zip(starts, value, strict=False)])
        text = str(value)
        parts = pairwise(sorted({0, *breaks, len(text)}))
        return cls(text, [word.span() for start, end in parts for word in _WORD.finditer(text, start, end)])

    def spelled(self) -> list[str]:
        """Returns each word with the space before it, which many tokenizers make a part of its first token."""
        ends = [-1, *(end for _, end in self.bounds)]
        return [
            " " * (start > last) + self.text[start:end] for (start, end), last in zip(self.bounds, ends, strict=False)
        ]

    def entities(self, tags: Sequence[str]) -> list[Entity]:
        """Returns them in characters."""
        return [(self.bounds[start][0], self.bounds[end - 1][1], kind) for start, end, kind in entities_of(tags)]


def entities_of(tags: Sequence[str]) -> list[Entity]:
    """Returns them in words, as conlleval reads IOB and IOBES. A tag with no prefix marks its word alone."""
    entities, open_kind = list[Entity](), None
    for at, tag in enumerate(tags):
        prefix, kind = split_tag(tag)
        if prefix in ("I", "M", "E", "L") and kind == open_kind:
            entities[-1] = (entities[-1][0], at + 1, kind)
        elif tag != OUTSIDE:
            entities.append((at, at + 1, kind))
        open_kind = kind if prefix in ("B", "I", "M") else None
    return entities


def split_tag(tag: str) -> tuple[str, str]:
    """Returns its prefix, which may be empty, and its type."""
    return (match[1], match[2]) if (match := _PREFIXED.fullmatch(tag)) else ("", tag)


def tagged_words(values: Mapping[str, Value]) -> tuple[Words, list[str | int]]:
    """Returns a record's words and their tags. A span's ends part words too."""
    text, labels = values["text"], values["label"]
    assert isinstance(labels, list)
    if not are_spans(labels):
        return Words.of(text if isinstance(text, list) else str(text).split()), labels
    words = Words.of(text, [at for start, end, _ in labels for at in (start, end)])
    starts, tags = [start for start, _ in words.bounds], list[str | int]([OUTSIDE] * len(words.bounds))
    for start, end, kind in labels:
        first, after = bisect_left(starts, start), bisect_left(starts, end)
        tags[first:after] = [f"{'I' if at > first else 'B'}-{kind}" for at in range(first, after)]
    return words, tags


def are_spans(labels: Any) -> bool:
    return not labels or isinstance(labels[0], list)


def _read_text(value: Any) -> Value:
    words = read_list(value) if isinstance(value, str) else value
    if isinstance(words, list) and words and all(isinstance(word, str) for word in words):
        return words
    if isinstance(value, str) and value.strip():
        return value
    raise BadRecord(f"{reprlib.repr(value)} is not a text or a list of words", "Correct it, or set data.text_field")


def _read_labels(value: Any, earlier: Mapping[str, Value]) -> Value:
    text, labels = earlier["text"], value
    if isinstance(value, str) and (labels := read_list(value)) is None:
        labels = value.split() or value  # an empty cell is a gap, and no empty list of spans
    if not isinstance(labels, list):
        raise BadRecord(f"{reprlib.repr(value)} is not a list of tags or of spans")
    if isinstance(text, str) and all(isinstance(each, list | tuple | dict) for each in labels):
        return _checked_spans(text, sorted({_span(each) for each in labels}))
    if odd := [each for each in labels if type(each) not in (str, int) or each == ""]:
        remedy = "Give each word a tag or, for spans of characters, name the whole text with data.text_field"
        raise BadRecord(f"{reprlib.repr(odd[0])} is no tag", remedy)
    if len(labels) != (words := len(text if isinstance(text, list) else str(text).split())):
        raise BadRecord(f"there are {words} words and {len(labels)} tags", "Give each word one")
    return [int(each) if str(each).isdecimal() else _spelled_tag(str(each)) for each in labels]


def _spelled_tag(tag: str) -> str:
    """Some files have `o` and `b-per`."""
    return tag[0].upper() + tag[1:] if tag == "o" or _PREFIXED.fullmatch(tag[0].upper() + tag[1:]) else tag


def _span(given: Any) -> Entity:
    parts = given
    if isinstance(given, dict):
        own = given.get("value", given)  # where Label Studio keeps it
        parts = [next((own[key] for key in keys if key in own), None) for keys in _SPAN_KEYS]
    match parts:
        case [int(start), int(end), str(kind) | [str(kind)]] if kind:
            return start, end, kind
    raise BadRecord(f"{reprlib.repr(given)} is no span", "Write it as [start, end, label], in characters")


def _checked_spans(text: str, spans: list[Entity]) -> list[list[Any]]:
    """Returns them without any spaces at their ends."""
    kept: list[list[Any]] = []
    for start, end, kind in spans:
        if not (0 <= start < end <= len(text) and (marked := text[start:end]).strip()):
            raise BadRecord(f"the span {start} to {end} marks nothing in a text of {len(text)} characters")
        start, end = end - len(marked.lstrip()), start + len(marked.rstrip())
        if kept and start < kept[-1][1]:
            raise BadRecord(f"two spans overlap at character {start}, and a word has one tag", "Keep one of them")
        kept.append([start, end, kind])
    return kept


TAGGED_TEXT = (
    Column("text", ("tokens", "words", "token", "word", "text", "sentence"), _read_text),
    Column(
        "label", ("ner_tags", "tags", "labels", "tag", "ner", "entities", "spans"), read=_read_labels, are_tags=True
    ),
)

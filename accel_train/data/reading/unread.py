"""Finds what a task would pass over: a column of text, or a setting that names a column which is not there."""

import shlex
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import regex
from pydantic_core import from_json

from accel_train.config.settings import ReadingSettings
from accel_train.data.reading.fields import FieldMap, spelling
from accel_train.data.reading.reader import first_rows, read_rows
from accel_train.data.reading.sources import File, Source
from accel_train.data.records import Schema
from accel_train.data.tokens.long_texts import passages
from accel_train.errors import suggest

_FILES, _ROWS = 10, 200
_SHORTEST_PROSE = 4
"""Prose has at least this many words. Names, ids, dates and addresses have fewer."""
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{2}|(?<!\S)\p{P}?\p{L}[\p{L}\p{M}'’-]*\p{P}*(?!\S)")
_PARTS_OF_A_PROMPT = {"question", "query", "instruction", "prompt", "context", "passage", "premise", "hypothesis"}
_LISTS_IN_A_PROMPT = {"contexts", "passages", "choices", "options"}
_PARTS_IF_PROSE = {"instructions", "problem", "paragraph", "document", "article", "story", "background"}
_ABOUT_THE_RECORD = regex.compile(r"label|^(date|time|timestamp|createdat|licen[cs]e)$")


class UnreadText(NamedTuple):
    """This describes a column of text that the task would not read."""

    file: str
    column: str
    read: str
    """This is the column that the task's input comes from."""
    comes_first: bool
    role: str
    """This is the task's name for `read`."""


def find_unread_text(
    sources: Iterable[Source], schema: Schema, settings: ReadingSettings, *, any_prose: bool
) -> UnreadText | None:
    """Looks at the first rows of each source's first files, for a part of a prompt by its name or for `any_prose`."""
    files = (file for source in sources for file in source.files[:_FILES])
    return next(filter(None, (_in_file(file, schema, settings, any_prose) for file in files)), None)


def find_absent_field(sources: Iterable[Source], schema: Schema, settings: ReadingSettings) -> str | None:
    """Describes an optional column that the settings name and no row has. It reads on only until all are found."""
    fields = FieldMap(schema, settings)
    sought = [column for column in fields.columns if column.name in fields.given and not column.required]
    files = (file for source in sources for file in source.files)
    rows = (row for file in files for _, row in read_rows(file, FieldMap(schema, settings), settings))
    keys: dict[str, object] = {}
    for row in rows if sought else ():
        if isinstance(row, dict) and not row.keys() <= keys.keys():
            keys |= dict.fromkeys(row)
            if not (sought := [column for column in sought if not fields.find(column, keys)]):
                break
    if not sought:
        return None
    typed = fields.given[sought[0].name]
    return f"data.{sought[0].name}_field={typed} names no column of data.train. {suggest(typed, keys)}"


def find_rival_label(source: Source, schema: Schema, settings: ReadingSettings) -> str | None:
    """Describes a column of classes beside a `score` that would be the label. That may be votes, or a confidence."""
    fields = FieldMap(schema, settings)
    rows, keys = first_rows(source.files[0], fields, settings, _ROWS)
    read = {column.name: path[0] for column in fields.columns if (path := fields.find(column, keys))}
    if "label" in fields.given or spelling(score := read.get("label", "")) != "score":
        return None
    for key in (key for key in keys if key not in read.values() and not fields.ignores(key)):
        if 1 < len({str(row.get(key)) for row in rows}) <= len(rows) / 2:
            either = " or ".join(shlex.quote(f"data.label_field={each}") for each in (key, score))
            return f"{source.name}: the labels may be in the column {key!r} or in {score!r}. Add {either}."
    return None


def _in_file(file: File, schema: Schema, settings: ReadingSettings, any_prose: bool) -> UnreadText | None:
    fields = FieldMap(schema, settings, all_text=True)
    rows, keys = first_rows(file, fields, settings, _ROWS)
    found = {column: path[0] for column in fields.columns if (path := fields.find(column, keys))}
    replaced = {
        name for column, key in found.items() if all(row.get(key) for row in rows) for name in column.instead_of
    }
    inputs = {column: key for column, key in found.items() if column.name not in replaced}
    read = list(inputs.values())
    for key in (key for key in keys if read and key not in read and not fields.ignores(key)):
        is_part = spelling(key) in _PARTS_OF_A_PROMPT | _LISTS_IN_A_PROMPT
        may_be_part = (any_prose and not _ABOUT_THE_RECORD.search(spelling(key))) or spelling(key) in _PARTS_IF_PROSE
        if (is_part or (may_be_part and _is_prose([row.get(key) for row in rows]))) and _adds_text(key, read, rows):
            column = max(inputs, key=lambda each: bool(each.instead_of))  # else the first
            return UnreadText(file.name, key, inputs[column], keys.index(key) < keys.index(inputs[column]), column.name)
    return None


def _is_prose(values: list[object]) -> bool:
    texts = [text for text in values if isinstance(text, str) and text.strip()]
    return 2 * sum(len(_WORD.findall(text[:500])) >= _SHORTEST_PROSE for text in texts) >= len(texts) > 0


def _adds_text(key: str, read: list[str], rows: list[dict[str, object]]) -> bool:
    """Tells whether a column's texts are mostly absent from those read, unlike a copy of a chat's first message."""
    adds = []
    for row in rows:
        if texts := [text.strip() for text in passages(row.get(key)) if text.strip()]:
            known = "".join(text for other in read for each in passages(row.get(other)) for text in _unquoted(each))
            adds.append(any(text not in known for text in texts))
    return 2 * sum(adds) >= len(adds) > 0


def _unquoted(text: str) -> Iterator[str]:
    """Yields the text and, if it is a table's cell of JSON, those inside it."""
    yield text
    with suppress(ValueError):
        yield from passages(from_json(text))

"""Finds what a task would pass over: a column of text, or a setting that names a column which is not there."""

from collections.abc import Iterable
from itertools import islice
from typing import NamedTuple

import regex

from accel_train.config.reading import ReadingSettings
from accel_train.data.reading.fields import Fields
from accel_train.data.reading.formats.detect import read_rows
from accel_train.data.reading.sources import File, Source
from accel_train.data.schema import Schema
from accel_train.errors import suggest

_FILES, _ROWS = 10, 200
_SHORTEST_PROSE = 4
"""In words. Names, ids, dates and addresses have fewer."""
_WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{2}|(?<!\S)\p{P}?\p{L}[\p{L}\p{M}'’-]*\p{P}*(?!\S)")
_PARTS_OF_A_PROMPT = {"question", "query", "instruction", "prompt", "context", "passage", "premise", "hypothesis"}


class UnreadText(NamedTuple):
    file: str
    column: str
    read: str
    """The column that the task's input comes from."""
    comes_first: bool


def find_unread_text(sources: Iterable[Source], schema: Schema, settings: ReadingSettings) -> UnreadText | None:
    """Looks at the first rows of each source's first files."""
    files = (file for source in sources for file in source.files[:_FILES])
    return next(filter(None, (_in_file(file, schema, settings) for file in files)), None)


def find_absent_field(sources: Iterable[Source], schema: Schema, settings: ReadingSettings) -> str | None:
    """Describes an optional column that the settings name and no row has. It reads on only until all are found."""
    fields = Fields(schema, settings)
    sought = [column for column in fields.columns if column.name in fields.given and not column.required]
    files = (file for source in sources for file in source.files)
    rows = (row for file in files for _, row in read_rows(file, Fields(schema, settings), settings))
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


def _in_file(file: File, schema: Schema, settings: ReadingSettings) -> UnreadText | None:
    fields = Fields(schema, settings, all_text=True)
    rows = [row for _, row in islice(read_rows(file, fields, settings), _ROWS) if isinstance(row, dict)]
    keys = list(dict.fromkeys(key for row in rows for key in row))
    read = [key for column in fields.columns for key in fields.find(column, keys)[:1]]
    for key in (key for key in keys if read and key not in read and not fields.ignores(key)):
        texts = [text for row in rows if isinstance(text := row.get(key), str) and text.strip()]
        prose = sum(len(_WORD.findall(text[:500])) >= _SHORTEST_PROSE for text in texts)
        is_copy = any(all(row.get(key) == row.get(other) for row in rows) for other in read)
        if texts and not is_copy and (2 * prose >= len(texts) or key.casefold() in _PARTS_OF_A_PROMPT):
            return UnreadText(file.name, key, read[0], keys.index(key) < keys.index(read[0]))
    return None

"""Reads files with a word and its tag on each line: CoNLL's, and tables that have a row for each word."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from statistics import mode
from typing import Any, NamedTuple, Self

from accel_train.data.reading.fields import FieldMap, spelling
from accel_train.data.reading.formats.stream import Line, TextStream
from accel_train.data.records import BadRecord, Row
from accel_train.errors import UserError

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_SAMPLE_LINES = 200
_CONLL_U_WIDTH = 10
_COUNTER, _TAG = re.compile(r"\d+([-.]\d+)?"), re.compile(r"O|[BIES]-.+")
_SENTENCE_COLUMN = re.compile(r"(sent(ence)?|doc(ument)?)(id|idx|index|#|no|num|number)?")


def is_conll(suffix: str, lines: Sequence[str]) -> bool:
    """Tells a word a line from a table of whole sentences, for a task that reads tags."""
    rows = [_cells(line) for line in lines if not line.startswith("#")]
    widths = Counter(len(row) for row in rows if len(row) > 1 and " " not in row[0])
    return suffix in _SUFFIXES or (suffix != ".csv" and max(widths.values(), default=0) > 0.8 * len(rows))


def read_conll(text: TextStream, fields: FieldMap) -> Iterator[Row]:
    """A blank line ends a sentence."""
    lines = text.lines()
    sample = list(islice(lines, _SAMPLE_LINES))
    columns = _Columns.of(text.name, sample, fields)
    keys = [fields.given.get(name, name) for name in ("text", "label")]
    for is_blank, group in groupby(chain(sample, lines), key=lambda line: not line[1].strip()):
        rows = [] if is_blank else [(at, _cells(line)) for at, line in group if columns.is_word(line)]
        if odd := next(((at, cells) for at, cells in rows if len(cells) != columns.width), None):
            reason = f"the line has {len(odd[1])} of the file's {columns.width} columns"
            yield odd[0], BadRecord(reason, "Give each word its tag, with no space inside either")
        elif rows:
            words, tags = ([cells[column] for _, cells in rows] for column in (columns.word, columns.tag))
            yield rows[0][0], dict(zip(keys, (words, tags), strict=True))


def joined_into_sentences(rows: Iterator[Row], fields: FieldMap) -> Iterator[Row]:
    """Joins a table's rows if each has one word. An empty row, or a column such as `sentence_id`, parts them."""
    first = list(islice(rows, _SAMPLE_LINES))
    sample = [row for _, row in first if isinstance(row, dict)]
    keys = [key for column in fields.required for row in sample[:1] for key in fields.find(column, row)[:1]]
    if len(keys) < 2 or any(len(str(row[keys[1]]).split()) > 1 or str(row[keys[1]]).startswith("[") for row in sample):
        yield from chain(first, rows)
        return
    columns = [key for key in sample[0] if key not in keys and _SENTENCE_COLUMN.fullmatch(spelling(key))]
    words, ids, start, last = list[dict[str, Any]](), dict[str, str](), 0, 0
    for line, row in chain(first, rows, [(0, {})]):  # whose number ends the last sentence
        own = {key: row[key] for key in columns if row.get(key)} if isinstance(row, dict) else {}  # some name it once
        if words and (line != last + 1 or not own.items() <= ids.items()):
            yield start, words[0] | {key: [each[key] for each in words] for key in keys}
            words = []
        ids, start, last = ids | own, start if words else line, line
        if isinstance(row, dict):
            words.append(row)
        else:
            yield line, row


class _Columns(NamedTuple):
    width: int
    word: int
    tag: int
    has_tabs: bool
    is_numbered: bool
    """The first column counts a sentence's words, as in CoNLL-U."""

    @classmethod
    def of(cls, name: str, sample: Sequence[Line], fields: FieldMap) -> Self:
        lines = [line for _, line in sample if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
        rows = list(map(_cells, lines))
        if (width := mode(map(len, rows)) if rows else 2) < 2:
            raise UserError(f"{name} has one column, and tagging needs a word and its tag on each line.")

        def mostly(pattern: re.Pattern[str], column: int) -> bool:
            return sum(bool(pattern.fullmatch(cells[column])) for cells in rows) > 0.9 * len(rows)

        found, is_numbered = {"text": 0, "label": width - 1}, width > 2 and mostly(_COUNTER, 0)
        if is_numbered:
            found = {"text": 1, "label": 3 if width == _CONLL_U_WIDTH else 2}
        elif mostly(_TAG, 0) and not mostly(_TAG, -1):
            found = {"text": width - 1, "label": 0}
        for column in found.keys() & fields.given:
            if not (fields.given[column].isdecimal() and 0 < int(fields.given[column]) <= width):
                raise UserError(f"{name} has {width} columns and no header. Give data.{column}_field as a number.")
            found[column] = int(fields.given[column]) - 1
        return cls(width, found["text"], found["label"], any("\t" in line for line in lines), is_numbered)

    def is_word(self, line: str) -> bool:
        """`#` may be a word, or begin a comment. CoNLL-U also has lines for ranges of words, such as `1-2`."""
        cells = _cells(line)
        if line.startswith("#"):
            is_shaped = len(cells) == self.width and self.has_tabs == ("\t" in line)
            return is_shaped and not self.is_numbered and "=" not in "".join(cells[1:])
        is_range = self.is_numbered and _COUNTER.fullmatch(cells[0]) and not cells[0].isdecimal()
        return not is_range and cells[0] != "-DOCSTART-"


def _cells(line: str) -> list[str]:
    """A word may be a space of another kind, such as U+3000, so only tabs and plain spaces part cells."""
    line = line.strip(" \t\r")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else list(filter(None, line.split(" ")))

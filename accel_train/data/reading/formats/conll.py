"""Reads CoNLL's files: a word a line with its tag, and a blank line after each sentence."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby, islice
from typing import NamedTuple, Self

from accel_train.data.reading.fields import FieldMap
from accel_train.data.reading.formats.stream import Line, TextStream
from accel_train.data.records import BadRecord, Row
from accel_train.errors import UserError

_SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
_SAMPLE_LINES = 200
_CONLL_U_WIDTH = 10


def is_conll(suffix: str, lines: Sequence[str]) -> bool:
    """Tells a word a line from a table of whole sentences, for a task that reads tags."""
    rows = [_cells(line) for line in lines if not line.startswith("#")]
    widths = Counter(len(row) for row in rows if len(row) > 1 and " " not in row[0])
    return suffix in _SUFFIXES or (suffix != ".csv" and max(widths.values(), default=0) > 0.8 * len(rows))


def read_conll(text: TextStream, fields: FieldMap) -> Iterator[Row]:
    lines = text.lines()
    sample = list(islice(lines, _SAMPLE_LINES))
    columns = _Columns.of(text.name, sample, fields)
    keys = [fields.given.get(name, name) for name in ("text", "label")]
    for is_blank, group in groupby(chain(sample, lines), key=lambda line: not line[1].strip()):
        rows = [] if is_blank else [(at, _cells(line)) for at, line in group if columns.is_word(at, line)]
        if odd := next(((at, cells) for at, cells in rows if len(cells) != columns.width), None):
            reason = f"the line has {len(odd[1])} of the file's {columns.width} columns"
            yield odd[0], BadRecord(reason, "Give each word its tag, with no space inside either")
        elif rows:
            words, tags = ([cells[column] for _, cells in rows] for column in (columns.word, columns.tag))
            yield rows[0][0], dict(zip(keys, (words, tags), strict=True))


class _Columns(NamedTuple):
    width: int
    word: int
    tag: int
    header_line: int
    is_numbered: bool
    """The first column counts a sentence's words, as in CoNLL-U."""

    @classmethod
    def of(cls, name: str, sample: Sequence[Line], fields: FieldMap) -> Self:
        rows = [(at, _cells(line)) for at, line in sample if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
        width = Counter(len(cells) for _, cells in rows).most_common(1)[0][0] if rows else 2
        first, counts = rows[0] if rows else (0, []), [cells[0] for _, cells in rows[:4] if cells[0].isdecimal()]
        is_numbered = width > 2 and counts[:2] == ["1", "2"]
        found = {"text": int(is_numbered), "label": (3 if width == _CONLL_U_WIDTH else 2) if is_numbered else width - 1}
        has_header = fields.all_in(first[1]) and not any(name.isdecimal() for name in fields.given.values())
        for column in fields.required:
            given = fields.given.get(column.name, "")
            if has_header:
                found[column.name] = first[1].index(fields.find(column, first[1])[0])
            elif given.isdecimal() and 0 < int(given) <= width:
                found[column.name] = int(given) - 1
            elif given:
                raise UserError(f"{name} has {width} columns and no header. Give data.{column.name}_field as a number.")
        if width < 2:
            raise UserError(
                f"{name}:{first[0]}: there is one column, and tagging needs a word and its tag on each line."
            )
        return cls(width, found["text"], found["label"], first[0] if has_header else 0, is_numbered)

    def is_word(self, number: int, line: str) -> bool:
        """`#` may be a word, or begin a comment. CoNLL-U also has lines for ranges of words, such as `1-2`."""
        cells = _cells(line)
        if number == self.header_line or cells[0] == "-DOCSTART-":
            return False
        if self.is_numbered:
            return not line.startswith("#") and not cells[0].replace("-", ".").partition(".")[2].isdecimal()
        return not line.startswith("#") or (len(cells) == self.width and (cells[0] != "#" or cells[2:3] != ["="]))


def _cells(line: str) -> list[str]:
    """A word may be a space of another kind, such as U+3000, so only tabs and plain spaces part cells."""
    line = line.strip(" \t\r")
    return [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else list(filter(None, line.split(" ")))

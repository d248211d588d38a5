"""Plain text: a record a line, a paragraph or a file."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from accel_train.data.reading.formats.stream import Line, Text
from accel_train.data.records import Row


def read_lines(text: Text) -> Iterator[Row]:
    return ((number, line.rstrip("\r")) for number, line in text.lines() if line and not line.isspace())


def read_paragraphs(text: Text) -> Iterator[Row]:
    for _, lines in groupby(text.lines(), key=lambda line: not line[1].strip()):
        yield from _joined(text, lines)


def read_file(text: Text) -> Iterator[Row]:
    return _joined(text, text.lines())


def _joined(text: Text, lines: Iterable[Line]) -> Iterator[Row]:
    """Yields the lines as one record, unless all are blank."""
    start, size, parts = 0, 0, []
    for number, line in lines:
        start, size = start or number, size + len(line) + 1
        text.check_size(start, size)
        parts.append(line.rstrip("\r"))
    if any(part.strip() for part in parts):
        yield start, "\n".join(parts)

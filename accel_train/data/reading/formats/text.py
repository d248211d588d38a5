"""Reads plain text as a record a line, a paragraph or a file, and fastText's labelled lines."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from accel_train.data.reading.fields import FieldMap
from accel_train.data.reading.formats.stream import Line, TextStream
from accel_train.data.records import BadRecord, Row

_PREFIX = "__label__"
_LABEL = re.compile(rf"(?<!\S){_PREFIX}(\S+)\s*")
_LABELLED = re.compile(rf"{_PREFIX}[^\s,]+(\s|$)|[^\t]* {_PREFIX}\S+$")


def read_lines(text: TextStream) -> Iterator[Row]:
    return ((number, line.rstrip("\r")) for number, line in text.lines() if line and not line.isspace())


def read_paragraphs(text: TextStream) -> Iterator[Row]:
    for _, lines in groupby(text.lines(), key=lambda line: not line[1].strip()):
        yield from _joined(text, lines)


def read_file(text: TextStream) -> Iterator[Row]:
    return _joined(text, text.lines())


def _joined(text: TextStream, lines: Iterable[Line]) -> Iterator[Row]:
    """Yields the lines as one record, unless all are blank."""
    start, size, parts = 0, 0, []
    for number, line in lines:
        start, size = start or number, size + len(line) + 1
        text.check_size(start, size)
        parts.append(line.rstrip("\r"))
    if any(part.strip() for part in parts):
        yield start, "\n".join(parts)


def is_fasttext(lines: Sequence[str]) -> bool:
    """Tells whether most lines have a fastText label. One after a tab does not count, as it is a table's column."""
    return 2 * sum(bool(_LABELLED.match(line)) for line in lines) >= len(lines)


def read_fasttext(text: TextStream, fields: FieldMap) -> Iterator[Row]:
    """Reads fastText's lines, such as `__label__spam Buy now`. A task that reads no label gets the texts alone."""
    text_key, label_key = (fields.given.get(name, name) for name in (fields.bare or "text", "label"))
    for number, line in read_lines(text):
        labels, rest = set(_LABEL.findall(str(line))), _LABEL.sub("", str(line)).strip()
        if fields.bare:
            yield number, {text_key: rest}
        elif len(labels) == 1:
            yield number, {text_key: rest, label_key: labels.pop()}
        else:
            yield number, BadRecord(f"the line has {len(labels)} labels, and a record needs one {_PREFIX}NAME")

"""fastText's lines: `__label__spam Buy now`."""

import re
from collections.abc import Iterator, Sequence

from accel_train.data.reading.fields import Fields
from accel_train.data.reading.formats.plain import read_lines
from accel_train.data.reading.formats.stream import Text
from accel_train.data.records import BadRecord, Row

_PREFIX = "__label__"
_LABEL = re.compile(rf"(?<!\S){_PREFIX}(\S+)\s*")
_LABELLED = re.compile(rf"{_PREFIX}[^\s,]+(\s|$)|[^\t]* {_PREFIX}\S+$")


def is_fasttext(lines: Sequence[str]) -> bool:
    """Tells whether most lines have a fastText label. One after a tab does not count, as it is a table's column."""
    return 2 * sum(bool(_LABELLED.match(line)) for line in lines) >= len(lines)


def read_labelled(text: Text, fields: Fields) -> Iterator[Row]:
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

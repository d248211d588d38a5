"""From the lines of a CSV or TSV file to rows of cells: the separator and the quoting."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from accel_train.data.reading.fields import Fields
from accel_train.data.reading.formats.stream import MAX_RECORD_CHARACTERS, Line, Text
from accel_train.data.records import BadRecord
from accel_train.errors import UserError

SAMPLE_LINES = 200
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]++|"")*+)"(?=\t|\r*$)', re.MULTILINE)

Cells = tuple[int, list[str] | BadRecord]

csv.field_size_limit(MAX_RECORD_CHARACTERS)


def read_cells(text: Text, fields: Fields, format: str) -> tuple[str, Iterator[Cells]]:
    """Returns the separator, and the rows that are not blank."""
    lines = text.lines()
    sample = list(islice(lines, SAMPLE_LINES))
    lines = chain(sample, lines)
    if format == "tsv" and text.suffix == ".csv" and not any("\t" in line for _, line in sample[:1]):
        format = "csv"  # the setting is there for another of the run's files
    separator = "\t" if format == "tsv" else _separator(sample, fields, text.suffix, format)
    if format == "tsv":
        rows = _bare(lines)
    elif separator == "\t" and format == "auto":
        rows = _bare_or_quoted(text, lines)
    else:
        rows = _quoted(text, lines, separator, _is_padded(sample, separator))
    return separator, (row for row in rows if isinstance(row[1], BadRecord) or any(map(str.strip, row[1])))


def _separator(sample: list[Line], fields: Fields, suffix: str, format: str) -> str:
    """Picks the separator that reveals a header, or else a tab or, in a CSV, the one that gives most rows one width."""
    is_csv = format == "csv" or suffix == ".csv"
    tables = {each: _roughly(sample, each) for each in (",;\t" if is_csv and suffix != ".tsv" else "\t,;")}
    headers = {each: len(next(filter(fields.all_in, rows), [])) for each, rows in tables.items()}
    if any(headers.values()) or not is_csv:
        return max(tables, key=headers.__getitem__)
    widths = {each: Counter(len(row) for row in rows if len(row) > 1) for each, rows in tables.items()}
    agreeing = {each: max(widths[each].values()) for each in "\t,;" if widths[each]}
    return max(agreeing, key=agreeing.__getitem__, default=",")


def _roughly(sample: list[Line], separator: str) -> list[list[str]]:
    """Parses each line on its own, so that a stray quote spoils no other."""
    return [
        next(csv.reader([line[:4096].replace("\r", "").replace("\n", "")], delimiter=separator)) for _, line in sample
    ]


def _is_padded(sample: list[Line], separator: str) -> bool:
    """Tells whether a space follows, and so belongs to, every separator. Quoted lines count only if all are such."""
    plain = [line for line in sample if '"' not in line[1] and separator in line[1]]
    cells = [cell for row in _roughly(plain if len(plain) > 1 else sample, separator) for cell in row[1:]]
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells)


def _bare(lines: Iterable[Line]) -> Iterator[Cells]:
    return ((number, line.rstrip("\r").split("\t")) for number, line in lines)


def _quoted(text: Text, lines: Iterator[Line], separator: str, padded: bool = False) -> Iterator[Cells]:
    span: list[int] = []

    def feed() -> Iterator[str]:
        for number, line in lines:
            span.append(number)
            yield line + text.newline

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        span.clear()
        try:
            cells: list[str] | BadRecord = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cells = BadRecord(f"the quoting is broken ({error})", 'Close each quoted cell, and double each " inside')
            if len(span) > 1:  # Skipping it would drop the rows that it swallowed, uncounted.
                raise UserError(f"{text.name}:{span[0]}: {cells.reason} by line {span[-1]}. {cells.remedy}.") from None
        yield span[0], cells


def _bare_or_quoted(text: Text, lines: Iterator[Line]) -> Iterator[Cells]:
    """Reads TSV, which scripts write without quoting and spreadsheets with it. The two agree until the first quote."""
    for first in lines:
        if '"' in first[1]:
            break
        yield first[0], first[1].rstrip("\r").split("\t")
    else:
        return
    sample, quotes = [], 0
    for line in islice(chain([first], lines), 2 * SAMPLE_LINES):
        sample.append(line)
        quotes += line[1].count('"')
        if len(sample) >= SAMPLE_LINES and quotes % 2 == 0:  # Not in the middle of a quoted cell.
            break
    lines = chain(sample, lines)
    yield from _quoted(text, lines, "\t") if _is_quoted(text, sample) else _bare(lines)


def _is_quoted(text: Text, sample: list[Line]) -> bool:
    lines = [line for _, line in sample if line.strip()]
    source = "\n".join(lines)
    if '"' in _QUOTED_CELL.sub("", source):
        return False
    inside = " ".join(_QUOTED_CELL.findall(source))
    needed = ("\t" in inside or "\n" in inside) and len({line.count("\t") for line in lines}) > 1
    throughout = sample[0][0] == 1 and len(lines) > 1 and all('"' in line for line in lines)
    if '""' in inside or needed or throughout:
        return True
    raise UserError(
        f"{text.name}:{sample[0][0]}: the quotes here may be part of the text, or a spreadsheet's quoting. "
        "Set data.format=tsv to keep them, or data.format=csv to remove them."
    )

"""Reads CSV and TSV: it finds the separator and the quoting, and then the header or what stands in for one."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple

from accel_train.config.settings import ReadingSettings
from accel_train.console import say
from accel_train.data.reading.fields import FieldMap, spelling
from accel_train.data.reading.formats.stream import MAX_RECORD_CHARACTERS, Line, TextStream
from accel_train.data.records import BadRecord, Row
from accel_train.errors import UserError

HEADER_WITHIN = 20
SAMPLE_LINES = 200
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"((?:[^"]++|"")*+)"(?=\t|\r*$)', re.MULTILINE)

_Cells = tuple[int, list[str] | BadRecord]
_Top = list[tuple[int, list[str]]]
"""These are the first rows that are not blank, by line."""

csv.field_size_limit(MAX_RECORD_CHARACTERS)


def read_csv(text: TextStream, fields: FieldMap, settings: ReadingSettings) -> Iterator[Row]:
    separator, rows = _read_cells(text, fields, settings.format)
    first = list(islice(rows, HEADER_WITHIN))
    top = [(line, _trimmed(cells)) for line, cells in first if not isinstance(cells, BadRecord)]
    header = _find_header(text, top, fields, settings.header, separator) if top else _Header(0, [], [])
    keys, width, repeats, has_repeated = header.keys, len(header.keys), _RepeatedHeader(header, fields), False
    if width > 1 and not header.line:
        _refuse_one_column(text, first_rows=[cells for _, cells in first if isinstance(cells, list)], width=width)
    remedy = (
        "Remove the stray tab or line break" if separator == "\t" else f'Put "quotes" round text with {separator!r}'
    )
    # With no header to stand above, a title passes for a record whose last cell is empty.
    title_line = top[0][0] if top and settings.header is None and len(top[0][1]) < width else 0
    for line, cells in chain(first, rows):
        if line <= header.line:
            continue
        if isinstance(cells, BadRecord):
            yield line, cells
        elif any(map(repeats.is_name, cells)) and (renewed := repeats.keys_of(cells)):
            if not has_repeated:
                say(f"{text.name}:{line} repeats the header, as where files were joined. Such rows are left out.")
            keys, width, has_repeated = renewed, len(_trimmed(cells)), True
        elif line == title_line and len(cells) >= width:
            yield line, BadRecord("this may be a title, as it ends in an empty cell", "If not, set data.header=false")
        elif len(cells) == width or len(_trimmed(cells)) <= width < len(cells):
            yield line, dict(zip(keys, cells, strict=False))
        else:
            yield line, BadRecord(f"expected {width} cells separated by {separator!r}, found {len(cells)}", remedy)


def is_numbered(fields: FieldMap) -> bool:
    return any(name.isdecimal() for name in fields.given.values())


def _refuse_one_column(text: TextStream, first_rows: list[list[str]], width: int) -> None:
    """Refuses a file of one column. Skipping is no remedy: it would leave the lines with a separator by chance."""
    if any(len(cells) > 1 for cells in first_rows):
        return
    lines = [cells[0] for cells in first_rows]
    remedy = "Put a tab between the columns, or save the records as JSON lines"
    if any(all(each in line for line in lines) for each in ",;"):
        remedy = "If it has commas or semicolons for tabs, and no header, set data.format=csv and data.header=false"
    raise UserError(f"{text.name}:1: this run reads {width} columns, and the file has one. {remedy}.")


def _trimmed(cells: list[str]) -> list[str]:
    """Drops the empty cells that spreadsheets leave at the end of a row."""
    return cells[: max(index for index, cell in enumerate(cells, 1) if cell.strip())]


def _read_cells(text: TextStream, fields: FieldMap, format: str) -> tuple[str, Iterator[_Cells]]:
    """Returns the separator, and the rows that are not blank."""
    lines = text.lines()
    sample = list(islice(lines, SAMPLE_LINES))
    lines = chain(sample, lines)
    if format == "tsv" and text.suffix == ".csv" and not any("\t" in line for _, line in sample[:1]):
        format = "csv"  # the setting is there for another of the run's files
    separator = "\t" if format == "tsv" else _separator(sample, fields, text.suffix, format)
    if format == "tsv":
        rows = _unquoted_rows(lines)
    elif separator == "\t" and format == "auto":
        rows = _tsv_rows(text, lines)
    else:
        rows = _quoted_rows(text, lines, separator, _is_padded(sample, separator))
    return separator, (row for row in rows if isinstance(row[1], BadRecord) or any(map(str.strip, row[1])))


def _separator(sample: list[Line], fields: FieldMap, suffix: str, format: str) -> str:
    """Picks the separator that reveals a header, or else a tab or, in a CSV, the one that gives most rows one width."""
    is_csv = format == "csv" or suffix == ".csv"
    tables = {each: _split_each_line(sample, each) for each in (",;\t" if is_csv and suffix != ".tsv" else "\t,;")}
    headers = {each: len(next(filter(fields.all_in, rows), [])) for each, rows in tables.items()}
    if any(headers.values()) or not is_csv:
        return max(tables, key=headers.__getitem__)
    widths = {each: Counter(len(row) for row in rows if len(row) > 1) for each, rows in tables.items()}
    agreeing = {each: max(widths[each].values()) for each in "\t,;" if widths[each]}
    return max(agreeing, key=agreeing.__getitem__, default=",")


def _split_each_line(sample: list[Line], separator: str) -> list[list[str]]:
    """Parses each line on its own, so that a stray quote spoils no other."""
    return [
        next(csv.reader([line[:4096].replace("\r", "").replace("\n", "")], delimiter=separator)) for _, line in sample
    ]


def _is_padded(sample: list[Line], separator: str) -> bool:
    """Tells whether a space follows, and so belongs to, every separator. Quoted lines count only if all are such."""
    plain = [line for line in sample if '"' not in line[1] and separator in line[1]]
    cells = [cell for row in _split_each_line(plain if len(plain) > 1 else sample, separator) for cell in row[1:]]
    return len(cells) > 1 and all(cell.startswith(" ") for cell in cells)


def _unquoted_rows(lines: Iterable[Line]) -> Iterator[_Cells]:
    return ((number, line.rstrip("\r").split("\t")) for number, line in lines)


def _quoted_rows(text: TextStream, lines: Iterator[Line], separator: str, padded: bool = False) -> Iterator[_Cells]:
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


def _tsv_rows(text: TextStream, lines: Iterator[Line]) -> Iterator[_Cells]:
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
    yield from _quoted_rows(text, lines, "\t") if _is_quoted(text, sample) else _unquoted_rows(lines)


def _is_quoted(text: TextStream, sample: list[Line]) -> bool:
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


class _Header(NamedTuple):
    """A header names a table's columns. A file without one is given one that stands in for it."""

    line: int
    """It is 0 if the file has none."""
    keys: list[str]
    """Each cell of a row goes by one of these: its column's name or its number."""
    cells: list[str]
    """This is the header as it is written, or would be. It is empty where no row may be taken for one."""


class _RepeatedHeader:
    """Recognises the header of a file that was joined on, whatever its letter case and its order of columns."""

    def __init__(self, header: _Header, fields: FieldMap) -> None:
        self._fields, self._first = fields, header.keys
        self._keys = {spelling(cell): key for cell, key in zip(header.cells, header.keys, strict=False) if cell}
        names = ("[\\s_-]*".join(map(re.escape, name)) for name in self._keys)
        self.is_name = re.compile(rf"\s*+(?:{'|'.join(names) or '(?!)'})\s*", re.IGNORECASE).fullmatch
        """This is a quick test of a cell. A row in which none passes is no header."""

    def keys_of(self, cells: list[str]) -> list[str] | None:
        """Returns the keys for the rows below, if this one is a header."""
        spelled = list(map(spelling, cells))
        keys = dict(self._keys)
        if set(filter(None, spelled)) != set(keys):
            # One name is no proof: a cell may well say `text`.
            if len(self._fields.required) < 2 or not self._fields.all_in(cells):
                return None
            for column in self._fields.columns:
                if (new := self._fields.find(column, cells)) and (old := self._fields.find(column, self._first)):
                    keys[spelling(new[0])] = old[0]
        return [keys.get(name, cell) for name, cell in zip(spelled, cells, strict=True)]


def _find_header(text: TextStream, top: _Top, fields: FieldMap, header: bool | None, separator: str) -> _Header:
    if is_numbered(fields):
        return _numbered_header(text, top, fields, header)
    line, cells = top[0]
    if header is False and len(fields.required) > 1 and fields.all_in(cells):
        raise UserError(
            f"{text.name}:{line}: this row names the columns, though data.header=false. "
            "Unset that, and give a header to each file that then lacks one."
        )
    for index, (line, names) in enumerate(top if header is not False else []):
        if fields.all_in(names):
            _check_header(text, top[: index + 1], fields, header)
            return _Header(line, names, names)
    # Only TSV commonly comes without a header; in a CSV, unknown names are more likely than none.
    named = fields.given or any(fields.find(column, cells) for column in fields.columns)
    if header is False or (header is None and separator == "\t" and not named):
        widths = Counter(len(cells) for _, cells in top)
        required = tuple(column for column in fields.schema if column.required)
        columns = max(required, fields.schema, key=lambda each: widths[len(each)])
        if widths[len(columns)] or len(cells) < len(columns):
            keys = [fields.given.get(column.name, column.name) for column in columns]
            return _Header(0, keys, keys if header is None and len(keys) > 1 else [])
    raise _no_header(text, top, fields)


def _numbered_header(text: TextStream, top: _Top, fields: FieldMap, header: bool | None) -> _Header:
    line, cells = top[0]
    width = Counter(len(cells) for _, cells in top).most_common(1)[0][0]
    keys = [str(number) for number in range(1, width + 1)]
    if header is None and _has_usual_names(dict(zip(keys, cells, strict=False)), fields):
        say(f"{text.name}:{line} is left out as a header. If it is a record, set data.header=false.")
        header = True
    return _Header(line, keys, cells) if header else _Header(0, keys, [])


def _has_usual_names(row: dict[str, str], fields: FieldMap) -> bool:
    """Tells whether each column that is read by number, or else the labels' one, holds a name that it usually has."""
    usual = FieldMap(fields.schema, ReadingSettings())
    named = [each for each in fields.required if usual.find(each, [row.get(fields.given.get(each.name, ""), "")])]
    return len(named) == len(fields.required) or any(each.name == "label" for each in named)


def _no_header(text: TextStream, top: _Top, fields: FieldMap) -> UserError:
    """Returns the error for a missing header, which offers only the readings that the rows' shape allows."""
    line, cells = top[0]
    bad = fields.missing(cells)
    message = (
        f"{text.name}:{line}: {bad.reason}. {bad.remedy}. Only if that row is a record, set data.header=false: "
        "the columns are then taken in order, or by number in those settings."
    )
    if fields.bare and (len(cells) == 1 or len({len(each) for _, each in top}) > 1):
        message += " If each whole line is a text, rename the file to end in .txt."
    return UserError(message)


def _check_header(text: TextStream, top: _Top, fields: FieldMap, header: bool | None) -> None:
    """Checks the header, which is the last row of `top`, and that any rows above it are a title."""
    *above, (line, names) = top
    for column in fields.columns:
        if (path := fields.find(column, names)) and names.count(path[0]) > 1:
            raise UserError(f"{text.name}:{line}: two columns are named {path[0]}. Rename one.")
    if not above:
        return
    set_apart = line - above[-1][0] > 1
    if not (header or set_apart or all(_filled(cells) < _filled(names) for _, cells in above)):
        raise UserError(
            f"{text.name}:{line}: this looks like a header, but the rows above it look like data. If they are, move "
            "it to the top. Set data.header=true to leave them out, or data.header=false if this too is a record."
        )
    say(f"{text.name}:{line} is the header; what stands above it is left out as a title.")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)

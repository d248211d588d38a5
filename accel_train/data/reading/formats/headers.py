"""The header of a table: where it is, what stands for it if there is none, and where joined files repeat it."""

import re
from collections import Counter
from typing import NamedTuple

from accel_train.config.settings import ReadingSettings
from accel_train.console import say
from accel_train.data.reading.fields import Fields, spelling
from accel_train.data.reading.formats.stream import Text
from accel_train.errors import UserError

Top = list[tuple[int, list[str]]]
"""These are the first rows that are not blank, by line."""


class Header(NamedTuple):
    """A header names a table's columns. A file without one is given one that stands in for it."""

    line: int
    """It is 0 if the file has none."""
    keys: list[str]
    """Each cell of a row goes by one of these: its column's name or its number."""
    cells: list[str]
    """This is the header as it is written, or would be. It is empty where no row may be taken for one."""


class Repeats:
    """Recognises the header of a file that was joined on, whatever its letter case and its order of columns."""

    def __init__(self, header: Header, fields: Fields) -> None:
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


def find_header(text: Text, top: Top, fields: Fields, header: bool | None, separator: str) -> Header:
    if is_numbered(fields):
        return _numbered(text, top, fields, header)
    line, cells = top[0]
    if header is False and len(fields.required) > 1 and fields.all_in(cells):
        raise UserError(
            f"{text.name}:{line}: this row names the columns, though data.header=false. "
            "Unset that, and give a header to each file that then lacks one."
        )
    for index, (line, names) in enumerate(top if header is not False else []):
        if fields.all_in(names):
            _check(text, top[: index + 1], fields, header)
            return Header(line, names, names)
    # Only TSV commonly comes without a header; in a CSV, unknown names are more likely than none.
    named = fields.given or any(fields.find(column, cells) for column in fields.columns)
    if header is False or (header is None and separator == "\t" and not named):
        widths = Counter(len(cells) for _, cells in top)
        required = tuple(column for column in fields.schema if column.required)
        columns = max(required, fields.schema, key=lambda each: widths[len(each)])
        if widths[len(columns)] or len(cells) < len(columns):
            keys = [fields.given.get(column.name, column.name) for column in columns]
            return Header(0, keys, keys if header is None and len(keys) > 1 else [])
    raise _no_header(text, top, fields)


def is_numbered(fields: Fields) -> bool:
    return any(name.isdecimal() for name in fields.given.values())


def _numbered(text: Text, top: Top, fields: Fields, header: bool | None) -> Header:
    line, cells = top[0]
    width = Counter(len(cells) for _, cells in top).most_common(1)[0][0]
    keys = [str(number) for number in range(1, width + 1)]
    if header is None and _has_usual_names(dict(zip(keys, cells, strict=False)), fields):
        say(f"{text.name}:{line} is left out as a header. If it is a record, set data.header=false.")
        header = True
    return Header(line, keys, cells) if header else Header(0, keys, [])


def _has_usual_names(row: dict[str, str], fields: Fields) -> bool:
    """Tells whether each column that is read by number, or else the labels' one, holds a name that it usually has."""
    usual = Fields(fields.schema, ReadingSettings())
    named = [each for each in fields.required if usual.find(each, [row.get(fields.given.get(each.name, ""), "")])]
    return len(named) == len(fields.required) or any(each.name == "label" for each in named)


def _no_header(text: Text, top: Top, fields: Fields) -> UserError:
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


def _check(text: Text, top: Top, fields: Fields, header: bool | None) -> None:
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

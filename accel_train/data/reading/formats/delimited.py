"""CSV and TSV: from rows of cells to named columns, with a header or without."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice

from accel_train.config.reading import ReadingSettings
from accel_train.console import say
from accel_train.data.reading.fields import Fields
from accel_train.data.reading.formats.cells import read_cells
from accel_train.data.reading.formats.stream import Text
from accel_train.data.schema import BadRecord, Row
from accel_train.errors import UserError

HEADER_WITHIN = 20

Top = list[tuple[int, list[str]]]
"""The first rows that are not blank, by line."""


def read_table(text: Text, fields: Fields, settings: ReadingSettings) -> Iterator[Row]:
    separator, rows = read_cells(text, fields, settings.format)
    first = list(islice(rows, HEADER_WITHIN))
    top = [(line, _trimmed(cells)) for line, cells in first if not isinstance(cells, BadRecord)]
    header_line, names = _columns(text, top, fields, settings.header, separator) if top else (0, [])
    width = len(names)
    remedy = (
        "Remove the stray tab or line break" if separator == "\t" else f'Put "quotes" round text with {separator!r}'
    )
    if separator == "\t" and all(len(cells) == 1 for _, cells in top):
        remedy = "If the file has commas or semicolons for tabs, set data.format=csv and data.header=false"
    # With no header to stand above, a title passes for a record whose last cell is empty.
    title_line = top[0][0] if top and settings.header is None and len(top[0][1]) < width else 0
    for line, cells in chain(first, rows):
        if line <= header_line:
            continue
        if isinstance(cells, BadRecord):
            yield line, cells
        elif header_line and width > 1 and cells[:width] == names:
            yield line, BadRecord("the header is repeated, as where files were joined", "Remove it")
        elif line == title_line and len(cells) >= width:
            yield line, BadRecord("this may be a title, as it ends in an empty cell", "If not, set data.header=false")
        elif len(cells) == width or len(_trimmed(cells)) <= width < len(cells):
            yield line, dict(zip(names, cells, strict=False))
        else:
            yield line, BadRecord(f"expected {width} cells separated by {separator!r}, found {len(cells)}", remedy)


def _columns(text: Text, top: Top, fields: Fields, header: bool | None, separator: str) -> tuple[int, list[str]]:
    """The header's line (0 if there is none), and the columns' names."""
    numbered = any(name.isdecimal() for name in fields.given.values())
    if header or (header is None and not numbered):
        for index, (line, cells) in enumerate(top):
            if fields.all_in(cells):
                _check_header(text, top[: index + 1], fields, header)
                return line, cells
    line, cells = top[0]
    widths = Counter(len(cells) for _, cells in top)
    if numbered:
        return line if header else 0, [str(number) for number in range(1, widths.most_common(1)[0][0] + 1)]
    # Only TSV commonly comes without a header; in a CSV, unknown names are more likely than none.
    named = fields.given or any(fields.find(column, cells) for column in fields.columns)
    if header is False or (header is None and separator == "\t" and not named):
        required = tuple(column for column in fields.schema if column.required)
        columns = max(required, fields.schema, key=lambda each: widths[len(each)])
        if widths[len(columns)] or len(cells) < len(columns):
            return 0, [fields.given.get(column.name, column.name) for column in columns]
    bad = fields.missing(cells)
    raise UserError(
        f"{text.name}:{line}: {bad.reason}. {bad.remedy}. With no header, set data.header=false: the columns are then "
        "taken in order, or by number in those settings. For plain text, set data.format=text."
    )


def _check_header(text: Text, top: Top, fields: Fields, header: bool | None) -> None:
    """Of `top`, the last row is the header, and any others should be a title."""
    *above, (line, names) = top
    for column in fields.columns:
        if (path := fields.find(column, names)) and names.count(path[0]) > 1:
            raise UserError(f"{text.name}:{line}: two columns are named {path[0]}. Rename one.")
    if not above:
        return
    set_apart = line - above[-1][0] > 1
    if not (header or set_apart or all(_filled(cells) < _filled(names) for _, cells in above)):
        raise UserError(
            f"{text.name}:{line}: this looks like a header, but the rows above it look like data. "
            "Set data.header=true to leave them out, or data.header=false to read every row."
        )
    say(f"{text.name}:{line} is the header; what stands above it is left out as a title.")


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that spreadsheets leave at the end of a row."""
    return cells[: max(index for index, cell in enumerate(cells, 1) if cell.strip())]

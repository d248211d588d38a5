"""CSV and TSV: from rows of cells to named columns, with a header or without."""

from collections.abc import Iterator
from itertools import chain, islice

from accel_train.config.settings import ReadingSettings
from accel_train.console import say
from accel_train.data.reading.fields import Fields
from accel_train.data.reading.formats.cells import read_cells
from accel_train.data.reading.formats.headers import Header, Repeats, find_header
from accel_train.data.reading.formats.stream import Text
from accel_train.data.records import BadRecord, Row
from accel_train.errors import UserError

HEADER_WITHIN = 20


def read_table(text: Text, fields: Fields, settings: ReadingSettings) -> Iterator[Row]:
    separator, rows = read_cells(text, fields, settings.format)
    first = list(islice(rows, HEADER_WITHIN))
    top = [(line, _trimmed(cells)) for line, cells in first if not isinstance(cells, BadRecord)]
    header = find_header(text, top, fields, settings.header, separator) if top else Header(0, [], [])
    keys, width, repeats, has_repeated = header.keys, len(header.keys), Repeats(header, fields), False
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


def _refuse_one_column(text: Text, first_rows: list[list[str]], width: int) -> None:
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

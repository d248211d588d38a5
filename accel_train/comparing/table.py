"""Lays runs out as lines of text: one a run when piped, and otherwise within the terminal's width."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import NamedTuple, TextIO

from rich.cells import cell_len, chop_cells

from accel_train.comparing.listing import Row
from accel_train.config.keys import as_typed
from accel_train.console import figure, printable
from accel_train.metrics.classes import is_detail

_HEADLINES = ("rougeL", "spearman", "ndcg_at_10", "bits_per_byte", "f1", "f1_macro", "accuracy")
"""Beside its loss, a run is shown with the first of these that it has."""
_MOST_SCORE_COLUMNS, _MOST_SETTINGS, _MOST_OF_A_NOTE = 4, 6, 200
_GAP, _INDENT = "  ", "    "


class _Column(NamedTuple):
    header: str
    cells: list[str]
    is_number: bool = False

    @property
    def width(self) -> int:
        return max(map(cell_len, [self.header, *self.cells]))


def width_of(stream: TextIO) -> int | None:
    """Returns None for a pipe or a file, unless `COLUMNS` is set."""
    return shutil.get_terminal_size().columns if stream.isatty() or os.environ.get("COLUMNS") else None


def table(rows: Sequence[Row], width: int | None, metric: str | None = None) -> Iterator[str]:
    """Yields the lines, with `metric` as the first score. A column that does not fit joins the text after its row."""
    columns, spilled = _columns(rows, width, metric)
    widths = [column.width for column in columns]

    def aligned(cells: Sequence[str]) -> str:
        blanks = (" " * (room - cell_len(cell)) for room, cell in zip(widths, cells, strict=True))
        parts = zip(columns, cells, blanks, strict=True)
        return _GAP.join(blank + cell if column.is_number else cell + blank for column, cell, blank in parts)

    yield aligned([column.header for column in columns]).rstrip()
    for at, row in enumerate(rows):
        line = aligned([column.cells[at] for column in columns])
        details = [*(f"{each.header} {each.cells[at]}" for each in spilled if each.cells[at]), *_remarks(row)]
        whole = _GAP.join([line, *details]).rstrip()
        if width is None or cell_len(whole) <= width:
            yield whole
        else:
            yield line.rstrip()
            yield from (_INDENT + each for each in _wrapped(details, max(20, width - len(_INDENT))))


def _columns(rows: Sequence[Row], width: int | None, metric: str | None) -> tuple[list[_Column], list[_Column]]:
    """Returns the columns that fit, and the others."""
    main = [{name: _score(row, name) for name in _main_metrics(row, metric)} for row in rows]
    names = [name for name, _ in Counter(name for own in main for name in own).most_common()]
    scores = [
        _Column(_line(name.removeprefix("eval/")), [own.get(name, "") for own in main], is_number=True)
        for name in sorted(names, key=lambda name: name != metric)
    ]
    run, status = _Column("run", _labels(rows)), _Column("status", [_line(row.status) for row in rows])
    started = _Column("started", [_date(row.started) for row in rows])
    done = _Column("done", [_progress(row) for row in rows], is_number=True)
    time = _Column("time", [_duration(row.seconds) for row in rows], is_number=True)
    columns = [each for each in (run, started, status, done, time, *scores[:_MOST_SCORE_COLUMNS]) if any(each.cells)]
    by_need = [*scores[:1], started, done, *scores[1:2], time, *scores[2:]]
    for column in reversed(by_need):
        if width and sum(each.width + len(_GAP) for each in columns) - len(_GAP) > width:
            columns = [each for each in columns if each is not column]
    return columns, [column for column in by_need if column not in columns]


def _main_metrics(row: Row, first: str | None) -> list[str]:
    scored = [name for name in row.metrics if name.startswith("eval/") and not is_detail(name)]
    others = [name for name in scored if not name.endswith(("/loss", "examples"))]
    headline = next(
        (f"eval/{name}" for name in _HEADLINES if f"eval/{name}" in others), next(iter(others), "eval/loss")
    )
    wanted = [first or "", "eval/loss" if scored else "train/loss", headline, headline.replace("eval/", "test/", 1)]
    if not scored:
        wanted += ["test/loss"]
    return [name for name in dict.fromkeys(wanted) if name in row.metrics]


def _labels(rows: Sequence[Row]) -> list[str]:
    """A run is shown by its folder, which other commands take, less what all the folders share."""
    paths = [Path(row.folder).absolute() for row in rows]
    shared = os.path.commonpath([path.parent for path in paths])
    return [_line(str(path.relative_to(shared))) for path in paths]


def _remarks(row: Row) -> Iterator[str]:
    if row.no_better_than:
        yield _line(f"no better than {' or '.join(row.no_better_than)}")
    settings = row.settings
    if len(settings) > _MOST_SETTINGS:  # those that were typed say the most
        keys = sorted((key for key in settings if settings[key] is not None), key=lambda key: not _was_typed(key, row))
        settings = {key: settings[key] for key in keys}
    yield from (_line(f"{key}={as_typed(settings[key])}") for key in list(settings)[:_MOST_SETTINGS])
    if len(settings) > _MOST_SETTINGS:
        yield f"and {len(settings) - _MOST_SETTINGS} more"
    if row.notes:
        note = " ".join(row.notes.split())
        yield _line(f"“{note[:_MOST_OF_A_NOTE]}{'…' * (len(note) > _MOST_OF_A_NOTE)}”")


def _was_typed(key: str, row: Row) -> bool:
    return key == "task.name" or f"{key}=" in (row.command or "")


def _wrapped(parts: Sequence[str], width: int) -> list[str]:
    """Fills lines with whole parts, and breaks only one that is longer than a line."""
    lines = [""]
    for part in parts:
        for number, word in enumerate(part.split(" ") if cell_len(part) > width else [part]):
            if lines[-1] and cell_len(longer := lines[-1] + (" " if number else _GAP) + word) <= width:
                lines[-1] = longer
            else:
                lines += chop_cells(word, width)
    return [line for line in lines if line]


def _line(text: str) -> str:
    """Keeps a user's text on its line, and from driving the terminal."""
    return printable(" ".join(text.split()))


def _score(row: Row, name: str) -> str:
    return "nan" if (value := row.metrics[name]) is None else figure(value)


def _progress(row: Row) -> str:
    return f"{100 * row.step // row.total_steps}%" if row.total_steps else ""


def _date(moment: datetime | None) -> str:
    if moment is None:
        return ""
    local = moment.astimezone()
    return f"{local:%b %d %H:%M}" if local.year == datetime.now().year else f"{local:%Y-%m-%d}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    if seconds < 100:
        return f"{seconds:.0f}s"
    return f"{seconds / 60:.0f}m" if seconds < 6000 else f"{seconds / 3600:.1f}h"

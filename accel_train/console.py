"""Prints messages and progress on standard error, from the first process of a launch only."""

import errno
import logging
import os
import re
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, Self, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from accel_train.errors import DISK_FULL
from accel_train.urls import redacted

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 30
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


class _Messages(Console):
    """This console survives a full disk and the loss of its reader, such as `tee`. Rich's own would end the run."""

    def on_broken_pipe(self) -> None:
        discard_messages()

    def __exit__(self, *exception: Any) -> None:  # where Rich writes
        try:
            super().__exit__(*exception)
        except OSError as error:
            if error.errno == errno.EIO:
                discard_messages()
            elif error.errno in DISK_FULL:
                self._buffer.clear()
                _drop_unwritten()
            else:
                raise


def _drop_unwritten() -> None:
    """Empties standard error's buffer, which a full disk would not take. Later messages are tried again."""
    log = os.dup(2)
    discard_messages()
    sys.stderr.flush()
    os.dup2(log, 2)
    os.close(log)


def discard_messages() -> None:
    """Sends standard error nowhere once nobody is left to read it, so that no later write to it fails."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 2)
    os.close(nowhere)


def plain_console(*, stderr: bool, quiet: bool = False) -> Console:
    """Returns a console that reads no markup into text and wraps no line, so that commands can be copied."""
    cls = _Messages if stderr else Console
    return cls(stderr=stderr, quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


terminal = plain_console(stderr=True, quiet=os.environ.get("RANK", "0") != "0")


def printable(text: str) -> str:
    """Returns `text` with its control characters spelled out, so that data cannot drive the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def counted(count: float, noun: str, plural: str = "") -> str:
    """Returns a count with its noun, such as `2 steps`. A fraction is given to three figures."""
    number = f"{count:,.0f}" if count >= 100 else f"{count:.3g}"
    return f"{number} {noun if number == '1' else plural or noun + 's'}"


def abridged(names: Sequence[str], most: int) -> str:
    """Lists the first `most` names, and how many others there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def figure(value: float) -> str:
    """Formats a metric: a count in full, and a score to four figures."""
    return f"{value:,}" if isinstance(value, int) else f"{value:.4g}"


def abbreviated(count: int) -> str:
    """Formats a count as `109.5M`, `6.9B` or `1.2T` or, under a million, in full."""
    for unit, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M")):
        if count >= unit:
            return f"{count / unit:,.1f}{letter}"
    return f"{count:,}"


def say(message: str, style: str | None = None) -> None:
    """Prints a message with its credentials hidden."""
    quote(redacted(message), style)


def quote(text: str, style: str | None = None) -> None:
    """Shows the user's data or a model's output, whose links are left as they are."""
    terminal.print(printable(text), style=style)


@contextmanager
def hushed() -> Iterator[None]:
    """Prints no message meanwhile, for work that has had its say once already."""
    was_quiet, terminal.quiet = terminal.quiet, True
    try:
        yield
    finally:
        terminal.quiet = was_quiet


def warn(message: str) -> None:
    say(f"Warning: {message}", style="yellow")


@cache
def redact_diagnostics() -> None:
    """From here on, hides credentials in this process's tracebacks and warnings, and in what any library logs."""
    new_record, format_warning = logging.getLogRecordFactory(), warnings.formatwarning

    def redacted_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = new_record(*arguments, **options)
        with suppress(TypeError, ValueError, KeyError):  # a wrong format is its handler's to report
            if (message := redacted(record.getMessage())) != record.getMessage():
                record.msg, record.args = message, ()
        if record.exc_info:
            record.exc_text = _traceback_of(record.exc_info[1])
        return record

    def report(error: BaseException | None) -> None:
        if not isinstance(error, SystemExit):
            print(_traceback_of(error), file=sys.stderr)

    logging.setLogRecordFactory(redacted_record)
    warnings.formatwarning = lambda *arguments, **options: redacted(format_warning(*arguments, **options))
    sys.excepthook = lambda _kind, error, _frames: report(error)
    threading.excepthook = lambda failure: report(failure.exc_value)


def _traceback_of(error: BaseException | None) -> str:
    return redacted("".join(traceback.format_exception(error))).rstrip()


class BarOnTerminal:
    """As a context manager, it draws its bar only where there is a terminal."""

    _bar: Progress

    def __enter__(self) -> Self:
        if terminal.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if terminal.is_terminal:
            self._bar.stop()


def track(items: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Passes `items` through, under a bar on a terminal and with an occasional line elsewhere."""
    if terminal.is_terminal:
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
        )
        with Progress(*columns, console=terminal, transient=True, redirect_stdout=False) as bar:
            yield from bar.track(items, total, description=printable(redacted(description)))
        return
    last_line = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            say(f"{description}: {done:,}" + (f" of {total:,}" if total else ""))
            last_line = time.monotonic()
        yield item

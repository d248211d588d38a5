"""Shows how far the preparation of data has come: its bytes, its tokens and the time left."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta

from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn

from accel_train import console
from accel_train.console import BarOnTerminal, abbreviated, printable, say, terminal
from accel_train.urls import redacted


@dataclass
class Meter:
    """Counts one job's bytes and tokens, and passes them on."""

    size: int
    ahead: int = 0
    """The first job is told the bytes of all the jobs."""
    report: Callable[[int, int], None] | None = None
    bytes: int = 0
    tokens: int = 0

    def add_bytes(self, count: int) -> None:
        count = min(count, self.size - self.bytes)
        self.bytes += count
        if self.report:
            self.report(count, 0)

    def add_tokens(self, count: int) -> None:
        self.tokens += count
        if self.report:
            self.report(0, count)


class DataProgress(BarOnTerminal):
    """This is a bar on a terminal, and an occasional line elsewhere."""

    def __init__(self, description: str, total: int) -> None:
        self._description, self._total = printable(redacted(description)), total
        self._bytes = self._tokens = 0
        self._started = self._last_line = time.monotonic()
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TextColumn("{task.fields[figures]}")
        self._bar = Progress(*columns, console=terminal, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task(self._description, total=total, figures="")

    def advance(self, size: int, tokens: int) -> None:
        self._bytes, self._tokens = self._bytes + size, self._tokens + tokens
        if terminal.is_terminal:
            self._bar.update(self._task, completed=self._bytes, figures=self._figures())
        elif self._bytes and time.monotonic() - self._last_line > console.SECONDS_BETWEEN_LINES:
            say(f"{self._description}: {self._figures()}")
            self._last_line = time.monotonic()

    def _figures(self) -> str:
        left = (time.monotonic() - self._started) * (self._total - self._bytes) / max(1, self._bytes)
        tokens = f", {abbreviated(self._tokens)} tokens" if self._tokens else ""
        return f"{decimal(self._bytes)} of {decimal(self._total)}{tokens}, {timedelta(seconds=round(left))} left"

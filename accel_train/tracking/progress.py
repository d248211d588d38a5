"""Shows how far a run has come."""

import time
from collections.abc import Mapping
from datetime import timedelta

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from accel_train.console import BarOnTerminal, figure, say, terminal
from accel_train.metrics.classes import is_detail

_SAMPLE_CHARACTERS = 200


def describe_sample(text: str) -> str:
    """Formats the start of a model's output as one line, so that it cannot pass for other lines of the log."""
    line = " ".join(text.split())
    return line[:_SAMPLE_CHARACTERS] + "…" * (len(line) > _SAMPLE_CHARACTERS) or "(empty)"


def describe_metrics(metrics: Mapping[str, float]) -> str:
    """Formats the main metrics as one line."""
    return "  ".join(f"{key.partition('/')[2]} {figure(value)}" for key, value in metrics.items() if not is_minor(key))


def is_minor(metric: str) -> bool:
    """Tells whether a summary leaves it out."""
    return is_detail(metric) or metric.endswith(("_precision", "_recall"))


class ProgressDisplay(BarOnTerminal):
    """Draws a progress bar on a terminal, and prints plain lines anywhere else."""

    def __init__(self, step: int, total: int) -> None:
        self._total, self._status = total, ""
        self._since = (step, time.monotonic())
        columns = (
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}", markup=False),
        )
        self._bar = Progress(*columns, console=terminal, disable=not terminal.is_terminal, refresh_per_second=4)
        self._task = self._bar.add_task("", total=total, completed=step)

    def update(self, step: int, loss: float, tokens_per_second: float) -> None:
        first_step, started = self._since
        left = (time.monotonic() - started) / (step - first_step) * (self._total - step)
        self._status = f"loss {loss:.4f}  {tokens_per_second:,.0f} tokens/s  {timedelta(seconds=round(left))} left"
        self._bar.update(self._task, completed=step, description=self._status)

    def print_line(self, step: int) -> None:
        if not terminal.is_terminal:
            say(f"step {step}/{self._total}  {self._status}")

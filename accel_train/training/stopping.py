"""The reasons to save and stop before the last step."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from accel_train.config.settings import TrainSettings
from accel_train.console import discard_messages, terminal
from accel_train.engine import launcher

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGHUP)


class Stopper:
    def __init__(self, settings: TrainSettings) -> None:
        """`max_minutes` counts from here, start-up included, as a job's time limit does."""
        self._settings, self._started = settings, time.monotonic()
        self._signalled_at: float | None = None
        self._launcher = launcher.parent_id()

    def signalled(self) -> bool:
        """The launcher's death counts: Accelerate 1.15's dies of SIGTERM without passing it on."""
        return self._signalled_at is not None or self._launcher not in (None, os.getppid())

    def wants_stop(self, step: int) -> bool:
        last, minutes = self._settings.stop_after, self._settings.max_minutes
        out_of_time = minutes is not None and time.monotonic() - self._started >= 60 * minutes
        return self.signalled() or out_of_time or (last is not None and step >= last)

    @contextmanager
    def listening(self) -> Iterator[None]:
        on_main_thread = threading.current_thread() is threading.main_thread()
        unheard = [signal.SIGHUP] if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else []  # as under nohup
        heard = [number for number in _SIGNALS if on_main_thread and number not in unheard]
        previous = {number: signal.signal(number, self._note) for number in heard}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _note(self, number: int, _frame: FrameType | None) -> None:
        # A second Ctrl-C gives up on saving. The first may come twice at once: the launcher passes it on as well.
        if self._signalled_at is None:
            self._signalled_at = time.monotonic()
            try:
                if not terminal.quiet:
                    os.write(2, _farewell(number).encode())  # print is not re-entrant
            except OSError:  # the signal has also ended the terminal, or a pipe's reader
                discard_messages()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
            raise KeyboardInterrupt


def _farewell(number: int) -> str:
    if number != signal.SIGINT:
        return f"\nSaving and stopping, on {signal.Signals(number).name}.\n"
    text = "\nSaving and stopping. Ctrl-C again stops without saving.\n"
    if (grace := launcher.grace_seconds()) is not None:
        text += f"The launcher waits only {grace:.0f} s for that. `accel-train status RUN` lists what was saved.\n"
    return text

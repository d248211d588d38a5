"""Listens for the reasons to save and stop before the last step. This needs no torch."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType

from accel_train.config.settings import TrainSettings
from accel_train.console import discard_messages, terminal
from accel_train.distributed import launcher
from accel_train.distributed.watchdog import holding_back
from accel_train.errors import DISK_FULL


@contextmanager
def handling_stop_signals(handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    heard = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        heard.append(signal.SIGHUP)
    previous = {number: signal.signal(number, handler) for number in heard}
    try:
        yield
    finally:
        for number, before in previous.items():
            signal.signal(number, before)


class Stopper:
    """Notes signals, the launcher's death, and the limits on steps and minutes."""

    is_final = False
    """It is true once it has asked for a stop that no resume is to follow."""

    def __init__(self, settings: TrainSettings) -> None:
        """`max_minutes` counts from here, start-up included, as a job's time limit does."""
        self._settings, self._started = settings, time.monotonic()
        self._signalled_at: float | None = None
        self._by_keyboard = False
        self._launcher, self._log = launcher.parent_id(), launcher.relayed_log()

    def signalled(self) -> bool:
        return self._signalled_at is not None or self._launcher_was_killed()

    def preempted(self) -> bool:
        """Tells whether it was signalled by anything but Ctrl-C."""
        return self.signalled() and not self._by_keyboard

    def _launcher_was_killed(self) -> bool:
        """Accelerate 1.15's dies of SIGTERM without passing it on. Dying of a full log is no request to stop."""
        if self._launcher in (None, os.getppid()):
            return False
        if self._log and launcher.is_full(self._log):
            self._launcher = None
        self._log = None
        return self._launcher is not None

    def wants_stop(self, step: int) -> bool:
        last, minutes = self._settings.stop_after, self._settings.max_minutes
        out_of_time = minutes is not None and time.monotonic() - self._started >= 60 * minutes
        return self.signalled() or out_of_time or (last is not None and step >= last)

    @contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():  # which alone can hear signals
            yield
            return
        parent = launcher.suspendable_id()
        with handling_stop_signals(self._note), holding_back(parent) if parent else nullcontext():
            yield

    def _note(self, number: int, _frame: FrameType | None) -> None:
        # A second Ctrl-C gives up on saving. The first may come twice at once: the launcher passes it on as well.
        if self._signalled_at is None:
            self._signalled_at, self._by_keyboard = time.monotonic(), number == signal.SIGINT
            try:
                if not terminal.quiet:
                    os.write(2, _farewell(number).encode())  # print is not re-entrant
            except OSError as error:
                if error.errno not in DISK_FULL:  # the signal has also ended the terminal, or a pipe's reader
                    discard_messages()
        elif number == signal.SIGINT and time.monotonic() - self._signalled_at > 1:
            raise KeyboardInterrupt


def _farewell(number: int) -> str:
    if number != signal.SIGINT:
        return f"\nSaving and stopping, on {signal.Signals(number).name}.\n"
    text = "\nSaving and stopping. Ctrl-C again stops without saving.\n"
    if (grace := launcher.grace_seconds()) is not None:
        text += f"The launcher waits only {grace:.0f} s for that. `accel-train status RUN` lists what was saved.\n"
    elif launcher.suspendable_id():
        text += "If the shell reports the launcher as stopped, leave it to end by itself: `fg` cuts the save short.\n"
    return text

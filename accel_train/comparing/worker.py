"""Trains each trial in a process of its own, so that no crash or lack of memory in one ends the sweep."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from types import FrameType

from accel_train.api import run_training
from accel_train.comparing.dropping import Curve, Rival, hopeless_at
from accel_train.comparing.goal import Goal
from accel_train.config.resolving import resolve
from accel_train.config.settings import TrainSettings
from accel_train.console import redact_diagnostics, say
from accel_train.errors import RunError, UserError
from accel_train.runs.folder import RunFolder
from accel_train.training.stopping import Stopper, handling_stop_signals

DIVERGED = 3
"""This is the exit status of a trial that would diverge again if it were resumed."""


@dataclass(frozen=True)
class Referee:
    """Reads a trial's log, and says whether it should go on. The sweep and the trial's process ask the same one."""

    folder: RunFolder
    goal: Goal
    total_steps: int
    warmup_steps: int
    rivals: Sequence[Rival] = ()

    def curve(self) -> Curve:
        merits = ((row["step"], self.goal.merit(row)) for row in self.folder.metrics)
        return Curve([(step, each) for step, each in merits if each is not None], self.total_steps, self.warmup_steps)

    def hopeless_at(self) -> int | None:
        return hopeless_at(self.curve(), self.rivals) if self.rivals else None

    def metrics_without_the_goal(self) -> list[str]:
        """Returns the names in the latest validation if the goal is not among them."""
        row = self.folder.metrics.last('"eval/')
        return [] if self.goal.metric in row else [key for key in row if key.startswith("eval/")]


class Workers:
    """Runs trials one at a time, and passes the sweep's signals on to the one that is training."""

    def __init__(self) -> None:
        from accel_train.distributed.world import device_type

        # A fork server imports the libraries once for all. CUDA does not survive a fork.
        self._context = multiprocessing.get_context("forkserver" if device_type() == "cpu" else "spawn")
        multiprocessing.set_forkserver_preload([__name__, "accel_train.training.run"])
        self._process: BaseProcess | None = None
        self.signalled = False

    def listening(self) -> AbstractContextManager[None]:
        return handling_stop_signals(self._pass_on)

    def train(self, words: Sequence[str], referee: Referee) -> int:
        """Returns the exit status, which is negative if a signal killed the process."""
        ended, alive = self._context.Pipe(duplex=False)
        process = self._context.Process(target=_train, args=(words, referee, alive))  # type: ignore[attr-defined]
        try:
            process.start()
        except (EOFError, OSError):
            if not self.signalled:  # Ctrl-C also ends a fork server that is still importing
                raise
            return 0
        alive.close()
        self._process = process
        if self.signalled:
            process.terminate()
        with ended:  # a signal to the whole job ends the fork server, and `join` would not wait for the save then
            wait([ended])
        process.join()
        self._process = None
        return process.exitcode

    def _pass_on(self, number: int, _frame: FrameType | None) -> None:
        self.signalled = True
        if self._process and self._process.pid:
            with suppress(ProcessLookupError):
                os.kill(self._process.pid, number)


class _TrialStopper(Stopper):
    """Also stops a trial that cannot win, or that lacks the metric. It looks only when a validation has been logged."""

    def __init__(self, settings: TrainSettings, referee: Referee) -> None:
        super().__init__(settings)
        self._referee, self._size = referee, 0

    def wants_stop(self, step: int) -> bool:
        log = self._referee.folder.metrics
        if (size := log.size()) != self._size and any(key.startswith("eval/") for key in log.last()):
            self.is_final = bool(self._referee.metrics_without_the_goal() or self._referee.hopeless_at())
        self._size = size
        return self.is_final or super().wants_stop(step)


def _train(words: Sequence[str], referee: Referee, _alive: Connection) -> None:
    threading.Thread(target=_die_with_the_sweep, daemon=True).start()
    redact_diagnostics()
    try:
        from accel_train.training.metrics import Diverged

        try:
            request = replace(resolve(words), sweep=str(referee.goal))
            run_training(request, words, _TrialStopper(request.settings.train, referee))
        except (UserError, RunError) as error:
            for problem in error.args:
                say(f"Error: {problem}", style="red")
            sys.exit(DIVERGED if isinstance(error, Diverged) else 1)
    except KeyboardInterrupt:
        sys.exit(1)


def _die_with_the_sweep() -> None:
    """If the sweep is killed, a trial that trained on would hold its folder's lock against the next one."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os.kill(os.getpid(), signal.SIGKILL)

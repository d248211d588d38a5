"""Runs each implementation in a process of its own, so that no other's memory or tuning affects it."""

import multiprocessing
import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Self

import torch

from accel_train.bench.job import Job, Lap, Stopwatch
from accel_train.console import terminal
from accel_train.distributed import launcher
from accel_train.distributed.world import World
from accel_train.models.transformers_log import relay_warnings

Runner = Callable[[Job, Stopwatch, World], None]


class Worker:
    """Controls a process that trains one lap at a time, on request."""

    def __init__(self, name: str, runner: Runner, job: Job, device: torch.device) -> None:
        self.name, self.job = name, job
        self.laps: list[Lap] = []
        self.failure: str | None = None
        # A fork server imports the libraries once for all. CUDA does not survive a fork.
        context = multiprocessing.get_context("forkserver" if device.type == "cpu" else "spawn")
        multiprocessing.set_forkserver_preload(["accel_train.bench.baseline", "accel_train.bench.ours"])
        self._pipe, self._far_end = context.Pipe()
        arguments = (runner, job, device, torch.get_num_threads(), self._far_end)
        self._process = context.Process(target=_run_worker, args=arguments, daemon=False)  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        """Starts the process, and returns once it has warmed up."""
        self._process.start()
        self._far_end.close()
        try:
            self._receive()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._pipe.close()
        self._process.terminate()
        self._process.join()

    def take_lap(self) -> None:
        if self.failure or len(self.laps) == self.job.timing.laps:
            return
        with suppress(BrokenPipeError):  # receiving says why
            self._pipe.send(None)
        if lap := self._receive():
            self.laps.append(lap)
        if len(self.laps) == self.job.timing.laps:  # its memory goes to the others
            self.__exit__()

    def _receive(self) -> Lap | None:
        try:
            message = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            message = "its process was killed, probably for want of memory"
        if isinstance(message, Lap):
            return message
        self.failure = message
        return None


def _run_worker(runner: Runner, job: Job, device: torch.device, threads: int, pipe: Connection) -> None:
    def on_lap(lap: Lap) -> None:
        pipe.send(lap)
        pipe.recv()

    launcher.forget()
    os.environ["ACCELERATE_USE_CPU"] = str(device.type == "cpu")
    terminal.quiet = True
    relay_warnings()
    torch.set_num_threads(threads)
    with suppress(EOFError, BrokenPipeError, KeyboardInterrupt):  # the benchmark has been given up
        try:
            runner(job, Stopwatch(job.timing, on_lap), World())
        except Exception as error:  # one that fails, as a baseline may on a large batch, does not end the others
            pipe.send(traceback.format_exception_only(error)[-1].strip().partition("\n")[0])

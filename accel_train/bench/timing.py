"""Times a contestant's steps, a lap at a time. Between its laps it waits, while the others take theirs."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from accel_train.bench.job import Pace
from accel_train.engine.hardware import Hardware


class Lap(NamedTuple):
    seconds: float
    tokens: float
    """Real ones: padding is never counted."""
    waited: float
    """Seconds in which the next batch was not ready."""
    peak_memory_mb: float


class Stopwatch:
    def __init__(self, pace: Pace, hand_over: Callable[[Lap], None]) -> None:
        """`hand_over` gets each lap, the warm-up first, and returns when the next may begin."""
        self._pace, self._hand_over = pace, hand_over
        self._steps, self._started = 0, time.perf_counter()

    def step_done(self, hardware: Hardware, since_last: Callable[[], tuple[float, float]]) -> None:
        """`since_last` gives a lap's tokens and waiting time. It is asked only at a lap's end, so it may stall."""
        self._steps += 1
        laps, rest = divmod(self._steps - self._pace.warm_up, self._pace.lap_steps)
        if laps < 0 or rest:
            return
        if hardware.device.type == "cuda":
            torch.cuda.synchronize()
        self._hand_over(Lap(time.perf_counter() - self._started, *since_last(), hardware.peak_memory_mb()))
        self._started = time.perf_counter()

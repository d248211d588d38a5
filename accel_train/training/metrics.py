"""Adds up what the steps did, without making the host wait for the device at each one, and logs it."""

import math
import time
from typing import Any

import numpy as np
import torch

from accel_train.config.settings import Settings
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.world import World
from accel_train.errors import RunError
from accel_train.kernels.matmul import peak_flops
from accel_train.runs.checkpoints import Totals, TrainState
from accel_train.tasks.base import Task
from accel_train.tracking.progress import ProgressDisplay
from accel_train.training.loop import StepInfo
from accel_train.training.objective import ROUTER_LOSS, add_up
from accel_train.training.recorder import Recorder

_MOST_SKIPPED_IN_A_ROW = 40
"""Each one halves the loss scale, which starts at 2**16, so by now the scale is not the cause."""
_SECONDS_BETWEEN_REFRESHES = 1


class Diverged(RunError):
    """It is raised on all ranks at once."""


class Meter:
    """Holds the steps' tensors until they are needed, and then adds them to `state.unlogged`."""

    def __init__(self, state: TrainState, world: World) -> None:
        self.grad_norm = math.nan
        self._state, self._world = state, world
        self._pending: list[StepInfo] = []

    def add(self, info: StepInfo) -> None:
        self._pending.append(info)

    def flush(self) -> None:
        """Brings the state up to date, and ends the run if it has diverged. All ranks call it together."""
        if not self._pending:
            return
        started, totals = time.perf_counter(), self._state.unlogged
        pending, self._pending = self._pending, []
        counts = {name: each.cpu().numpy() for name, each in add_up(info.sums for info in pending).items()}
        del counts["loss"]
        own = torch.stack([info.sums["loss"] for info in pending]).tolist()
        *losses, has_counts = self._world.sum([*own, len(counts)])
        if has_counts:
            summed = add_up([_arrays(totals), *self._world.gather(counts)])
            totals.counts = {name: each.tolist() for name, each in summed.items()}
        norms = torch.stack([info.grad_norm for info in pending]).tolist()
        totals.seconds += time.perf_counter() - started
        self.grad_norm = norms[-1]
        for info, loss, norm in zip(pending, losses, norms, strict=True):
            self._state.skipped_in_a_row = self._state.skipped_in_a_row + 1 if info.skipped else 0
            self._check(info, loss, norm)
            totals.steps += 1
            totals.loss += loss
            totals.weight += info.divisor
            totals.tokens += info.tokens
            totals.flops += info.flops
            totals.seconds += info.seconds
            totals.waited += info.waited

    def _check(self, info: StepInfo, loss: float, norm: float) -> None:
        if not math.isfinite(loss):
            fault = f"the loss is {loss}"
        elif not (math.isfinite(norm) or info.skipped):
            fault = f"the gradient's norm is {norm}"
        elif self._state.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            fault = f"the gradients have overflowed {_MOST_SKIPPED_IN_A_ROW} times in a row"
        else:
            return
        cause = "The rate is probably too high: lower optimizer.lr, or lengthen schedule.warmup."
        if self._state.precision == "fp16":
            cause = "The model probably overflows fp16: try train.precision=bf16 or fp32, or a lower optimizer.lr."
        raise Diverged(f"At step {info.step.number} {fault}. {cause} Any checkpoints from before it are kept.")


class Logger:
    """Keeps the progress display fresh, and records a line of metrics when one is due."""

    def __init__(
        self, settings: Settings, state: TrainState, meter: Meter, recorder: Recorder, world: World, hardware: Hardware
    ) -> None:
        self._settings, self._state, self._meter, self._recorder = settings, state, meter, recorder
        self._world, self._hardware = world, hardware
        self._refreshed = -math.inf
        self._peak_flops = sum(world.gather(peak_flops(hardware.device, hardware.dtype)))

    @property
    def is_stale(self) -> bool:
        return time.monotonic() - self._refreshed > _SECONDS_BETWEEN_REFRESHES

    def log(self, info: StepInfo, display: ProgressDisplay) -> None:
        self._meter.add(info)
        if info.falls_on(self._settings.log.every) or info.step.ends_stage or self._may_end_early(info):
            loss = self.refresh(display)
            totals, self._state.unlogged = self._state.unlogged, Totals()
            display.print_line(info.step.number)
            line = self._line(info, loss, totals)
            own = {f"train/{name}": value for name, value in _task_metrics(info.stage.train.task, totals).items()}
            self._recorder.metrics(line | {key: value for key, value in own.items() if key not in line})

    def refresh(self, display: ProgressDisplay) -> float:
        """Shows and returns the mean loss since the last line. All ranks call it together."""
        self._meter.flush()
        self._refreshed, totals = time.monotonic(), self._state.unlogged
        loss = totals.loss / totals.weight if totals.weight else math.nan
        if totals.steps:
            display.update(self._state.step, loss, totals.tokens / totals.seconds)
        return loss

    def _may_end_early(self, info: StepInfo) -> bool:
        """A run's last step has a line, and that comes before the validation which makes it the last."""
        patience, every = self._settings.train.early_stopping, self._settings.eval.every
        return self._state.unimproved + 1 == patience and info.falls_on(every)

    def _line(self, info: StepInfo, loss: float, totals: Totals) -> dict[str, Any]:
        state, hardware = self._state, self._hardware
        scaling = {"train/skipped_steps": state.skipped_steps, "train/loss_scale": state.loss_scale.value}
        return {
            "train/loss": loss,
            "train/lr": info.lr,
            "train/grad_norm": self._meter.grad_norm,
            "train/tokens": state.tokens,
            "train/epoch": info.step.epochs,
            "train/stage": info.stage.name,
            **(scaling if hardware.precision == "fp16" else {}),
            "perf/step_seconds": totals.seconds / totals.steps,
            "perf/tokens_per_second": totals.tokens / totals.seconds,
            "perf/data_wait_share": totals.waited / totals.seconds,
            "perf/mfu": totals.flops / totals.seconds / self._peak_flops,
            "perf/peak_memory_mb": hardware.peak_memory_mb(),
        }


def _task_metrics(task: Task, totals: Totals) -> dict[str, float]:
    """Returns what the task makes of its counts, as in validation, and the router's loss."""
    counts, weight = _arrays(totals), totals.weight or math.nan
    router = {ROUTER_LOSS: float(counts.pop(ROUTER_LOSS) / weight)} if ROUTER_LOSS in counts else {}
    if not counts:
        return router
    counts |= {"loss": np.array(totals.loss), "weight": np.array(weight)}
    try:
        return router | task.metrics(counts)
    except KeyError:  # its own `metrics` needs counts that only scoring makes
        return router | Task.metrics(task, counts)


def _arrays(totals: Totals) -> dict[str, np.ndarray]:
    return {name: np.array(each) for name, each in totals.counts.items()}

"""Adds up what the steps did, without making the host wait for the device at each one."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from accel_train.distributed.world import World
from accel_train.errors import RunError
from accel_train.runs.checkpoints import TrainState

_MOST_SKIPPED_IN_A_ROW = 40
"""Each one halves the loss scale, which starts at 2**16, so by now the scale is not the cause."""


class Diverged(RunError):
    """Raised on all ranks at once."""


class Outcome(NamedTuple):
    """Of one step. The numbers are over all ranks; `loss` is this rank's part."""

    number: int
    loss: Tensor
    grad_norm: Tensor
    skipped: bool
    weight: float
    tokens: float
    flops: float
    seconds: float
    waited: float
    """The part of `seconds` before the step's batches were ready."""


class Meter:
    def __init__(self, state: TrainState, world: World) -> None:
        self.grad_norm = math.nan
        self._state, self._world = state, world
        self._pending: list[Outcome] = []

    def add(self, outcome: Outcome) -> None:
        self._pending.append(outcome)

    def settle(self) -> None:
        """Brings `state` up to date, and ends the run if it has diverged. All ranks call it together."""
        if not self._pending:
            return
        started = time.perf_counter()
        pending, self._pending = self._pending, []
        losses = self._world.sum(torch.stack([each.loss for each in pending]).tolist())
        norms = torch.stack([each.grad_norm for each in pending]).tolist()
        state, tally = self._state, self._state.unlogged
        tally.seconds += time.perf_counter() - started
        self.grad_norm = norms[-1]
        for outcome, loss, norm in zip(pending, losses, norms, strict=True):
            state.skipped_steps += outcome.skipped
            state.skipped_in_a_row = state.skipped_in_a_row + 1 if outcome.skipped else 0
            self._check(outcome, loss, norm)
            state.tokens += round(outcome.tokens)
            tally.steps += 1
            tally.loss += loss
            tally.weight += outcome.weight
            tally.tokens += round(outcome.tokens)
            tally.flops += outcome.flops
            tally.seconds += outcome.seconds
            tally.waited += outcome.waited

    def _check(self, outcome: Outcome, loss: float, norm: float) -> None:
        if not math.isfinite(loss):
            fault = f"the loss is {loss}"
        elif not (math.isfinite(norm) or outcome.skipped):
            fault = f"the gradient's norm is {norm}"
        elif self._state.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            fault = f"the gradients have overflowed {_MOST_SKIPPED_IN_A_ROW} times in a row"
        else:
            return
        cause = "The rate is probably too high: lower optimizer.lr, or lengthen schedule.warmup."
        if self._state.precision == "fp16":
            cause = "The model probably overflows fp16: try train.precision=bf16 or fp32, or a lower optimizer.lr."
        raise Diverged(f"At step {outcome.number} {fault}. {cause} The checkpoints from before it are kept.")

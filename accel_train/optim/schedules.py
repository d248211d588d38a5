"""Defines the learning-rate schedules. The rate is a function of the step, so there is no state to save or share."""

import math
from abc import abstractmethod
from fractions import Fraction
from typing import Self

from pydantic import PositiveFloat, field_validator

from accel_train.config.settings import ScheduleSettings
from accel_train.registry import SCHEDULES


class Schedule(ScheduleSettings):
    """A subclass gives the learning rate after the linear warmup. Its Pydantic fields are `schedule.*` settings."""

    _warmup_horizon: int | None = None

    @field_validator("warmup", "decay", check_fields=False)
    @classmethod
    def _steps_or_share(cls, length: float) -> float:
        if length > 1 and length != int(length):
            raise ValueError("give a whole number of steps, or a share of the run below 1")
        return length

    def with_warmup_horizon(self, steps: int) -> Self:
        """Returns a copy that warms up as a run of `steps` does, however much longer its own run is."""
        copy = self.model_copy()
        copy._warmup_horizon = steps
        return copy

    def warmup_steps(self, total: int) -> int:
        """Returns the number of warmup steps in a run of `total` steps."""
        return _in_steps(self.warmup, min(total, self._warmup_horizon or total))

    def rate(self, step: int, total: int, peak: float) -> float:
        """Returns the learning rate of `step`, which counts from 1 to `total`."""
        warmup = self.warmup_steps(total)
        if step <= warmup:
            return peak * step / warmup
        return max(self.min_lr, peak * self.factor(step, total))

    def cooldown_steps(self, total: int) -> int:
        """Returns how many final steps have a learning rate that depends on `total`.

        If that is not 0, runs can be extended.
        """
        return 0

    @abstractmethod
    def factor(self, step: int, total: int) -> float:
        """Returns the share of the peak learning rate at a step after the warmup. Steps count from 1 to `total`."""


@SCHEDULES.register("constant")
class Constant(Schedule):
    """Keeps the learning rate at its peak after the warmup."""

    name: str = "constant"

    def factor(self, step: int, total: int) -> float:
        return 1.0


@SCHEDULES.register("linear")
class Linear(Schedule):
    """Lowers the learning rate linearly. It would reach zero one step after the last, so every step trains."""

    name: str = "linear"

    def factor(self, step: int, total: int) -> float:
        return (total - step + 1) / (total - self.warmup_steps(total))


@SCHEDULES.register("cosine")
class Cosine(Schedule):
    """Lowers the learning rate along half a cosine that would reach zero one step after the last."""

    name: str = "cosine"

    def factor(self, step: int, total: int) -> float:
        warmup = self.warmup_steps(total)
        return (1 + math.cos(math.pi * (step - warmup - 1) / (total - warmup))) / 2


@SCHEDULES.register("wsd")
class WarmupStableDecay(Schedule):
    """Warmup-stable-decay holds the peak learning rate and then lowers it linearly, so that a run can be extended."""

    name: str = "wsd"
    decay: PositiveFloat = 0.1
    """Sets the steps of decay or, below 1, their share of the run, rounded up. It never overlaps the warmup."""

    def cooldown_steps(self, total: int) -> int:
        return min(_in_steps(self.decay, total), total - self.warmup_steps(total))

    def factor(self, step: int, total: int) -> float:
        return min(1.0, (total - step + 1) / self.cooldown_steps(total))


def _in_steps(length: float, total: int) -> int:
    """Returns `length` itself or, if it is below 1, that share of `total`, rounded up."""
    # Through the decimal that was typed: in floats 0.07 * 100 is 7.000000000000001, which rounds up to 8.
    return math.ceil(Fraction(str(length)) * total) if length < 1 else int(length)

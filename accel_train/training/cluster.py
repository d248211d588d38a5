"""The processes of a launch, and the small messages between them."""

import os
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.state import AcceleratorState

from accel_train.errors import RunError, UserError

T = TypeVar("T")


class Cluster:
    """Messages go over a gloo group of their own, which drains no GPU's queue and outwaits any data preparation."""

    def __init__(self) -> None:
        expected = int(os.environ.get("WORLD_SIZE", 1))
        # With no GPU, Accelerate leaves the processes unconnected unless it is told that they are on the CPU.
        self.cpu_only = not torch.cuda.is_available() or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"
        state = PartialState(cpu=self.cpu_only)
        self.rank, self.size, self.device = state.process_index, state.num_processes, state.device
        if self.size != expected:
            raise RunError(f"The launcher started {expected} processes, and only {self.size} found each other.")
        self._group = dist.new_group(backend="gloo", timeout=timedelta(days=30)) if self.size > 1 else None

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, group=self._group)
        return tensor.tolist()

    def any(self, flag: bool) -> bool:
        return self.sum([flag])[0] > 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, by rank."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._group)
        return values

    def on_main(self, work: Callable[[], T]) -> T:
        """Does `work` on the first rank, and gives every rank its result or its refusal."""
        outcome: Any = None
        if self.is_main:
            try:
                outcome = work()
            except (UserError, RunError) as error:
                outcome = error
        outcome = self.gather(outcome)[0]
        if isinstance(outcome, UserError | RunError):
            raise outcome
        return outcome

    def close(self) -> None:
        if dist.is_initialized():
            dist.destroy_process_group()
        AcceleratorState._reset_state(reset_partial_state=True)  # or the next run in this process keeps its precision

"""The loop feeds the steps their batches, a step ahead, and keeps the run's state in time with them."""

import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice, pairwise, repeat, tee
from typing import NamedTuple

import numpy as np
from torch import Tensor

from accel_train.config.settings import Interval
from accel_train.data.hashing import key_of
from accel_train.data.sampler import Step
from accel_train.distributed.backend import Backend
from accel_train.distributed.hardware import explaining_oom
from accel_train.models.structure import Tensors
from accel_train.optim.schedules import Schedule
from accel_train.plan.memory import MemoryPlanner
from accel_train.plan.plan import Plan, PreparedStage
from accel_train.runs.checkpoints import TrainState
from accel_train.training.compiling import compile_if_wanted
from accel_train.training.objective import Objective, Sums
from accel_train.training.step import MicroBatch, train_step

_PREFETCHED_STEPS = 4
"""The kernel is asked for a step's tokens this many steps before they are collated."""


@dataclass(frozen=True)
class StepInfo:
    """It describes the step that has just been taken. Its tensors are not read, so that the host need not wait."""

    step: Step
    stage: PreparedStage
    ends_run: bool
    lr: float
    sums: Sums
    """These are this rank's part. The numbers below are over all ranks."""
    grad_norm: Tensor
    skipped: bool
    divisor: float
    tokens: int
    flops: float
    seconds: float
    waited: float
    """This part of `seconds` went by before the step's batches were ready."""

    def falls_on(self, interval: Interval) -> bool:
        return self.step.ends_epoch if interval == "epoch" else interval > 0 and self.step.number % interval == 0


class _Prepared(NamedTuple):
    """This is one rank's part of a step."""

    step: Step
    batches: list[MicroBatch]
    most_examples: int
    totals: tuple[float, int, float]
    """These are its divisor, tokens and FLOPs."""


class Loop:
    """Takes a plan's steps on a backend."""

    def __init__(self, plan: Plan, backend: Backend, memory: MemoryPlanner, state: TrainState) -> None:
        self._plan, self._backend, self._world, self._state = plan, backend, backend.world, state
        if plan.router_loss:  # the routers count every token, in the last block and in a common prefix too
            backend.network.keep_all_rows()
            backend.network.may_share_prefixes = False
        self._objectives = [Objective(stage.train.task, plan.router_loss) for stage in plan.stages]
        self._limits = [memory.limit(stage.train) for stage in plan.stages]

    def restore_optimizer(self, tensors: Tensors) -> None:
        """Takes a step that changes nothing, so that the backend lays out its state, and then overwrites that."""
        batch = self._plan.stages[0].train.collate(np.zeros(1, np.int64), 0)
        filler = MicroBatch(self._backend.network.load(batch, self._backend.hardware.device), 0, is_filler=True)
        with explaining_oom(1):
            train_step(self._backend, self._objectives[0], [filler], divisor=1, lr=0)
        self._backend.load_optimizer_state(tensors)

    def steps(self, signalled: Callable[[], bool] = bool) -> Generator[StepInfo, None, None]:
        """Trains from the step after `state.step` to the last, and yields after each."""
        settings, state, total = self._plan.settings, self._state, self._plan.sampler.total_steps
        assert isinstance(settings.schedule, Schedule)
        schedule = settings.schedule.with_warmup_horizon(state.warmup_horizon or total)
        compile_if_wanted(self._plan, self._backend, self._limits, signalled)
        started, totals = time.perf_counter(), None
        for own, coming in _one_ahead(self._prepare, self._steps_left()):
            step, waited = own.step, time.perf_counter() - started
            stage, lr = self._plan.stages[step.stage], schedule.rate(step.number, total, settings.optimizer.lr)
            divisor, tokens, flops = totals() if totals else self._world.sum(own.totals)
            scale = state.loss_scale.value if self._backend.hardware.precision == "fp16" else None

            with explaining_oom(own.most_examples):
                objective = self._objectives[step.stage]
                sums, norm = train_step(self._backend, objective, own.batches, divisor or 1, lr, scale)

            if skipped := scale is not None and not math.isfinite(norm):
                state.skipped_steps += 1
            if scale is not None:
                state.loss_scale.update(overflowed=skipped)
            state.step, state.stage, state.tokens = step.number, stage.name, state.tokens + round(tokens)
            if coming and self._world.size > 1:  # its totals go with the message that ends this step
                waited -= time.perf_counter()
                totals = self._world.sum_later([0, 0, 0] if coming.exception() else coming.result().totals)
                waited += time.perf_counter()
            measures = (divisor, round(tokens), flops, time.perf_counter() - started, waited)
            yield StepInfo(step, stage, step.number == total, lr, sums, norm, skipped, *measures)
            started = time.perf_counter()

    def _steps_left(self) -> Iterator[tuple[Step, Step | None]]:
        """Yields each step that is left, with a later one whose tokens should now be on their way from the disk."""
        steps, later = tee(self._plan.sampler.steps(after=self._state.step))
        return zip(steps, chain(islice(later, _PREFETCHED_STEPS, None), repeat(None)), strict=False)

    def _prepare(self, step: Step, later: Step | None) -> _Prepared:
        dataset, world, seed = self._plan.stages[step.stage].train, self._world, self._plan.settings.seed
        network, device = self._backend.network, self._backend.hardware.device
        batches = list(dataset.micro_batches(step.indices, step.key, self._limits[step.stage], world.rank, world.size))
        if later:
            self._plan.stages[later.stage].train.prefetch(later.indices, world.rank, world.size)
        real = [batch for batch, examples in batches if examples]
        return _Prepared(
            step,
            batches=[
                MicroBatch(network.load(batch, device), key_of(seed, step.number, world.rank, number), not examples)
                for number, (batch, examples) in enumerate(batches, 1)
            ],
            most_examples=max(1, *(examples for _, examples in batches)),
            totals=(
                sum(batch.weight for batch in real),
                sum(batch.token_count for batch in real),
                sum(map(self._plan.spec.costs.flops, real)),
            ),
        )


def _one_ahead(
    prepare: Callable[..., _Prepared], steps: Iterable[tuple[Step, Step | None]]
) -> Iterator[tuple[_Prepared, Future[_Prepared] | None]]:
    """Yields each step with the next, which a thread prepares meanwhile."""
    with ThreadPoolExecutor(1, "batches") as thread:
        for ready, coming in pairwise(chain((thread.submit(prepare, *step) for step in steps), [None])):
            assert ready is not None
            yield ready.result(), coming

"""The one training loop."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import chain, islice, repeat, tee
from typing import NamedTuple

import torch
from torch import Tensor

from accel_train.config.settings import Interval
from accel_train.data.hashing import key_of
from accel_train.data.sampler import Step
from accel_train.distributed.backend import MicroBatch
from accel_train.models.networks.base import Inputs
from accel_train.optim.schedules import Schedule
from accel_train.plan.plan import Plan, PreparedStage
from accel_train.runs.checkpoints import TrainState
from accel_train.training.compiling import compile_if_wanted
from accel_train.training.engine import Engine, out_of_memory
from accel_train.training.meter import Meter, Outcome

_PAGES_AHEAD = 4
"""Steps."""


@dataclass(frozen=True)
class StepInfo:
    """Just after a step."""

    step: Step
    stage: PreparedStage
    rate: float
    seconds: float
    ends_run: bool

    def falls_on(self, interval: Interval) -> bool:
        return self.step.ends_epoch if interval == "epoch" else interval > 0 and self.step.number % interval == 0


Hook = Callable[[StepInfo], bool | None]
"""Called on every rank. One that returns true, as it then must on all of them, stops the run."""


class _Work(NamedTuple):
    """This rank's part of a step."""

    step: Step
    inputs: list[Inputs]
    most_examples: int
    weight: float
    tokens: int
    flops: float


class Loop:
    def __init__(self, engine: Engine, plan: Plan, state: TrainState, meter: Meter) -> None:
        self._engine, self._plan, self._state, self._meter = engine, plan, state, meter
        self._settings = engine.blueprint.settings
        self._capacities = [engine.capacity(stage.train) for stage in plan.stages]
        compile_if_wanted(engine, plan)

    def run(self, hooks: Sequence[Hook]) -> None:
        """Trains from the step after `state.step` to the last, unless a hook stops it."""
        order, schedule = self._plan.sampler, self._settings.schedule
        assert isinstance(schedule, Schedule)
        schedule = schedule.with_warmup_horizon(self._state.warmup_horizon or order.total_steps)
        total, clock = order.total_steps, time.perf_counter()
        for work in _one_ahead(self._prepare, self._with_pages_ahead()):
            step = work.step
            stage = self._plan.stages[work.step.stage]
            waited = time.perf_counter() - clock
            rate = schedule.rate(step.number, total, self._settings.optimizer.lr)
            weight, tokens, flops = self._engine.world.sum([work.weight, work.tokens, work.flops])

            loss, grad_norm, skipped = self._step(work, stage, weight, rate)

            self._state.step, self._state.stage = step.number, stage.name
            seconds = time.perf_counter() - clock
            self._meter.add(Outcome(step.number, loss, grad_norm, skipped, weight, tokens, flops, seconds, waited))
            info = StepInfo(step, stage, rate, seconds, ends_run=step.number == total)
            if any(hook(info) for hook in hooks):
                return
            clock = time.perf_counter()

    def _step(self, work: _Work, stage: PreparedStage, weight: float, rate: float) -> tuple[Tensor, Tensor, bool]:
        scale = self._state.loss_scale.value if self._engine.hardware.precision == "fp16" else None
        with out_of_memory(work.most_examples):
            loss, norm = self._engine.backend.step(stage.train.task, self._seeded(work), weight or 1.0, rate, scale)
        if scale:
            self._state.loss_scale.update(overflowed=not math.isfinite(norm))
        return loss, norm, bool(scale) and not math.isfinite(norm)

    def _seeded(self, work: _Work) -> Iterator[MicroBatch]:
        """Dropout is a function of where it happens, so that a resumed run repeats it."""
        for number, inputs in enumerate(work.inputs, 1):
            torch.manual_seed(key_of(self._settings.seed, work.step.number, self._engine.world.rank, number))
            yield MicroBatch(inputs, last=number == len(work.inputs))

    def _with_pages_ahead(self) -> Iterator[tuple[Step, Step | None]]:
        """Each step that is left, with a later one whose tokens should now be on their way from the disk."""
        steps, later = tee(self._plan.sampler.steps(after=self._state.step))
        return zip(steps, chain(islice(later, _PAGES_AHEAD, None), repeat(None)), strict=False)

    def _prepare(self, step: Step, later: Step | None) -> _Work:
        engine, dataset = self._engine, self._plan.stages[step.stage].train
        batches = list(engine.micro_batches(dataset, step.indices, step.key, self._capacities[step.stage]))
        if later:
            self._plan.stages[later.stage].train.prefetch(later.indices)
        real = [batch for batch, examples in batches if examples]
        return _Work(
            step,
            inputs=[engine.network.load(batch, engine.hardware.device) for batch, _ in batches],
            most_examples=max(1, *(examples for _, examples in batches)),
            weight=sum(batch.weight for batch in real),
            tokens=sum(batch.token_count for batch in real),
            flops=sum(map(engine.blueprint.costs.flops, real)),
        )


def _one_ahead(prepare: Callable[..., _Work], steps: Iterable[tuple[Step, Step | None]]) -> Iterator[_Work]:
    """Prepares each step on a thread, while the one before it trains."""
    with ThreadPoolExecutor(1, "batches") as thread:
        ready = None
        for step in steps:
            coming = thread.submit(prepare, *step)
            if ready:
                yield ready.result()
            ready = coming
        if ready:
            yield ready.result()

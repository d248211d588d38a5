"""Runs accel-train's own loop for a benchmark, with all of its techniques or without some."""

from collections.abc import Collection
from dataclasses import replace
from enum import Enum

import numpy as np

from accel_train.bench.job import Job, Stopwatch
from accel_train.data.batch import Batch
from accel_train.distributed.hardware import Hardware, keep_freed_memory, use_all_cores
from accel_train.distributed.parallelize import launched_backend, parallelize
from accel_train.distributed.world import World
from accel_train.models.fused_modules import fuse_modules
from accel_train.plan.memory import MemoryPlanner
from accel_train.runs.checkpoints import Totals, TrainState
from accel_train.tasks.base import has_own_loss
from accel_train.training.loop import Loop
from accel_train.training.metrics import Meter


class Technique(Enum):
    """Lists the speed-ups, in an order in which each can be added to those before it."""

    PRECISION = "half precision"
    MEMORY = "freed memory kept"
    FUSED_MODULES = "faster dropout, GELU, norms"
    ONEDNN = "oneDNN's products"
    FLAT = "flat batches, fused loss"
    ROWS = "labelled rows only"


def run_ours(job: Job, stopwatch: Stopwatch, world: World, without: Collection[Technique] = ()) -> None:
    switches = {Technique.PRECISION: "train.precision=fp32"}
    switches |= dict.fromkeys([Technique.FUSED_MODULES, Technique.FLAT], "train.fast_path=false")
    plan = job.changed(*(word for each, word in switches.items() if each in without)).prepare(world)
    settings, hardware = plan.settings, Hardware.choose(world.device, plan.settings, plan.spec.config)
    use_all_cores()
    if Technique.MEMORY not in without:
        keep_freed_memory(world.device)
    hardware.choose_kernels(onednn=Technique.ONEDNN not in without and hardware.prefers_onednn(settings.data.cache))

    custom_loss = has_own_loss(plan.stages[0].train.task)
    backend = parallelize(plan.spec, settings, world, hardware, launched_backend(), custom_loss=custom_loss)
    if Technique.FLAT in without and Technique.FUSED_MODULES not in without:
        fuse_modules(backend.network.model)
    if Technique.ROWS in without and Technique.FLAT not in without:
        load = backend.network.load
        backend.network.load = lambda batch, device: load(_with_every_row(batch), device)  # type: ignore[method-assign]
    state = TrainState(identity={})
    meter = Meter(state, world)

    def since_last() -> tuple[float, float]:
        meter.flush()
        totals, state.unlogged = state.unlogged, Totals()
        return totals.tokens, totals.waited

    for info in Loop(plan, backend, MemoryPlanner(settings, backend), state).steps():
        meter.add(info)
        stopwatch.step_done(hardware, since_last)


def _with_every_row(batch: Batch) -> Batch:
    """Returns a batch that has the same loss, but needs logits at every token."""
    count = len(batch.tokens.values)
    targets, weights = np.zeros(count, np.int64), np.zeros(count, np.float32)
    targets[batch.rows], weights[batch.rows] = batch.targets, 1 if batch.weights is None else batch.weights
    return replace(batch, rows=np.arange(count), targets=targets, weights=weights)

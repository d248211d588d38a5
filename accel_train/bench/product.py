"""Our own contestant: the real loop, with all of its techniques or without some."""

from collections.abc import Collection
from dataclasses import replace
from enum import Enum

import numpy as np

from accel_train.bench.job import Job, Stopwatch
from accel_train.data.batch import Batch
from accel_train.distributed.backend import launched_backend
from accel_train.distributed.hardware import Hardware, keep_freed_memory, use_all_cores
from accel_train.distributed.world import World
from accel_train.models.fused_modules import fuse_modules
from accel_train.runs.checkpoints import Totals, TrainState
from accel_train.training.engine import Engine
from accel_train.training.loop import Loop
from accel_train.training.meter import Meter


class Technique(Enum):
    """In an order in which each can be added to those before it."""

    PRECISION = "half precision"
    MEMORY = "freed memory kept"
    LEAVES = "faster dropout, GELU, norms"
    ONEDNN = "oneDNN's products"
    FLAT = "flat batches, fused loss"
    ROWS = "labelled rows only"


def run_product(job: Job, stopwatch: Stopwatch, world: World, without: Collection[Technique] = ()) -> None:
    switches = {Technique.PRECISION: "train.precision=fp32"}
    switches |= dict.fromkeys([Technique.LEAVES, Technique.FLAT], "train.fast_path=false")
    blueprint, plan = job.changed(*(word for each, word in switches.items() if each in without)).prepare(world)
    hardware = Hardware.choose(world.device, blueprint.settings, blueprint.config)
    use_all_cores(world.device)
    if Technique.MEMORY not in without:
        keep_freed_memory(world.device)
    onednn = Technique.ONEDNN not in without and hardware.prefers_onednn(blueprint.settings.data.cache)
    hardware.choose_kernels(onednn=onednn)

    engine, state = Engine(blueprint, hardware, world, launched_backend()), TrainState(identity={})
    if Technique.FLAT in without and Technique.LEAVES not in without:
        fuse_modules(engine.network.model)
    if Technique.ROWS in without and Technique.FLAT not in without:
        load = engine.network.load
        engine.network.load = lambda batch, device: load(_with_every_row(batch), device)  # type: ignore[method-assign]
    meter = Meter(state, world)

    def since_last() -> tuple[float, float]:
        meter.settle()
        tally, state.unlogged = state.unlogged, Totals()
        return tally.tokens, tally.waited

    Loop(engine, plan, state, meter).run([lambda _: stopwatch.step_done(hardware, since_last)])


def _with_every_row(batch: Batch) -> Batch:
    """The same loss, from logits at every token."""
    count = len(batch.tokens.values)
    targets, weights = np.zeros(count, np.int64), np.zeros(count, np.float32)
    targets[batch.rows], weights[batch.rows] = batch.targets, 1 if batch.weights is None else batch.weights
    return replace(batch, rows=np.arange(count), targets=targets, weights=weights)

"""Runs each recipe's benchmark. Its workers take their laps in turn, so that a busy spell of the machine hits all."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from accel_train.bench.baseline import Libraries, run_script, run_tuned
from accel_train.bench.job import DEFAULT_RECIPES, Job, Lap, Stopwatch, Timing
from accel_train.bench.ours import Technique, run_ours
from accel_train.bench.results import Measurement, Result
from accel_train.bench.worker import Runner, Worker
from accel_train.console import say, track
from accel_train.distributed.hardware import Hardware, ShardFractions, library_versions, use_all_cores
from accel_train.distributed.parallelize import launched_backend
from accel_train.distributed.world import World
from accel_train.errors import RunError, UserError
from accel_train.files import write_output
from accel_train.kernels.matmul import peak_flops
from accel_train.models.fast_path import choose_network
from accel_train.models.kinds import ModelKind
from accel_train.plan.memory import USABLE, estimated_bytes
from accel_train.tracking import wandb

_SCRIPT_LAPS = 2
"""The untuned `Trainer` needs few laps, since it is slow and all its steps have one shape."""


class Options(NamedTuple):
    """Holds the flags of `accel-train bench`."""

    quick: bool
    laps: int | None
    ablate: bool
    compiled: bool | None
    file: Path | None


def run_benchmarks(recipes: Sequence[str], typed: Sequence[str], options: Options) -> None:
    with World() as world:
        recipes = recipes or DEFAULT_RECIPES[: 1 if options.quick or world.size > 1 else None]
        if world.size > 1 and (options.ablate or options.compiled):
            raise UserError("--ablate and --compile measure one process. Run `accel-train bench` with no launcher.")
        if world.size > 1 and len(recipes) > 1:
            raise UserError("A launch measures one recipe, since its processes keep their memory. Launch each in turn.")
        timing = Timing.on(world.device, options.laps, quick=options.quick)
        jobs = [Job.plan(recipe, typed, timing, world.size / (4 if options.quick else 1)) for recipe in recipes]
        log = jobs[0].settings.log
        if others := [name for name in log.active_trackers if name != "wandb"]:
            raise UserError(f"log.trackers={others[0]}: a benchmark is logged only to wandb. Remove it, or add --json.")
        tracked, results = world.on_main(lambda: wandb.is_ready(log)), []
        for recipe, job in zip(recipes, jobs, strict=True):
            results.append(_measure(recipe, job, world, options))
            if world.is_main:
                results[-1].show()
                if options.file:  # after each recipe, so that an interruption loses only one
                    write_output(options.file, json.dumps([asdict(each) for each in results], indent=2) + "\n")
        if tracked and world.is_main:
            wandb.log_table(log, "bench", [line for result in results for line in result.lines()])


class Benchmark:
    """Measures one recipe, and collects the figures in `result`."""

    def __init__(self, recipe: str, job: Job, world: World) -> None:
        use_all_cores()
        plan, self._world = job.prepare(world), world
        settings, spec = plan.settings, plan.spec
        self._hardware = hardware = Hardware.choose(world.device, settings, spec.config)
        self._job = job.changed(f"train.precision={hardware.precision}")
        onednn = hardware.prefers_onednn(settings.data.cache)
        hardware.choose_kernels(onednn=onednn)

        dataset, steps = plan.stages[0].train, plan.sampler.steps(after=job.timing.warm_up)
        batches = [dataset.collate(step.indices, step.key) for step in steps]
        tokens = sum(batch.token_count for batch in batches)
        self._flops_per_token = sum(map(spec.costs.flops, batches)) / tokens
        network = choose_network(spec.skeleton, spec.kind, settings.train.fast_path)
        self._techniques = {
            Technique.PRECISION: hardware.is_half,
            Technique.MEMORY: hardware.device.type == "cpu",
            Technique.FUSED_MODULES: settings.train.fast_path is not False,
            Technique.ONEDNN: onednn,
            Technique.FLAT: not network.pads,
            Technique.ROWS: not network.pads and spec.kind not in (ModelKind.CLASSIFIER, ModelKind.SEQ2SEQ),
        }
        self._libraries = Libraries.installed(spec.skeleton, hardware)
        self._state_bytes, per_token = estimated_bytes(spec, settings, hardware, ShardFractions(), padded=True)
        self._step_bytes = per_token * tokens // len(batches)
        self.result = Result(
            recipe=recipe,
            model=type(spec.skeleton).__name__,
            parameters=spec.costs.parameters,
            batch_size=settings.train.batch_size,
            tokens_per_step=tokens / len(batches),
            device=hardware.describe(),
            precision=hardware.precision,
            processes=world.size,
            timed_steps=len(batches),
            versions=library_versions(),
        )

    def against_trainer(self, *, also_compiled: bool) -> None:
        def entries(name: str, runner: Runner) -> list[Worker]:
            jobs = {name: self._job, f"{name}, compiled": self._job.changed("train.compile=true")}
            return [self._worker(each, runner, job) for each, job in jobs.items() if also_compiled or each == name]

        timing = self._job.timing
        brief = replace(self._job, timing=timing._replace(laps=min(timing.laps, _SCRIPT_LAPS)))
        script = self._worker("Trainer, as scripts run it", run_script, brief.changed("train.compile=false"))
        sides = {"ours": entries("accel-train", run_ours), "tuned": entries("Trainer, tuned", run_tuned)}
        if names := self._libraries.names:
            with_libraries = partial(run_tuned, libraries=self._libraries)
            sides["libraries"] = [self._worker(f"Trainer, with {names}", with_libraries, self._job)]
        for group in self._groups_that_fit([*chain(*sides.values()), script]):
            self._time_together(group)
        # Its time does not depend on which examples its few laps happened to hold.
        script.laps = [lap._replace(tokens=self.result.tokens_per_step * timing.lap_steps) for lap in script.laps]

        rows = {side: self._rows(members) for side, members in {**sides, "script": [script]}.items()}
        best = {side: max(own, key=lambda row: row.tokens_per_second) for side, own in rows.items() if own}
        if "ours" not in best:
            raise RunError(f"The benchmark of {self.result.recipe} failed: {sides['ours'][0].failure}")
        self.result.rows = [row for own in rows.values() for row in own]
        for side in (side for side in ("script", "tuned", "libraries") if side in best):
            self.result.compare(best["ours"], side, best[side])

    def ablate(self) -> None:
        """Adds a technique at a time to the stock model. Each runs alone, since they are many."""
        techniques, workers = [each for each, applies in self._techniques.items() if applies], []
        for count, name in enumerate(["the stock model in our loop", *(f"+ {each.value}" for each in techniques)]):
            workers.append(self._worker(name, partial(run_ours, without=techniques[count:]), self._job))
            self._time_together(workers[-1:])
        self.result.ablation = self._rows(workers)

    def against_one_process(self) -> None:
        """Times the launch's processes together, in turn with a single one that has its share of the batch."""
        world, laps = self._world, list[Lap]()
        world.on_main(lambda: launched_backend().check(self._job.settings))
        share = self._job.changed(f"train.batch_size={max(1, self.result.batch_size // world.size)}")
        alone = self._worker("1 process", run_ours, share)

        def on_lap(lap: Lap) -> None:
            laps.append(lap)
            world.on_main(lambda: self._take_laps([alone]))

        with ExitStack() as processes:
            world.on_main(lambda: bool(processes.enter_context(alone)))
            run_ours(self._job, Stopwatch(self._job.timing, on_lap), world)
        if world.is_main:
            together = Measurement.of(f"{world.size} processes", laps[1:], world.size * self._peak_tokens_per_second)
            self.result.rows = [together, *self._rows([alone])]
            for row in self.result.rows[1:]:
                self.result.compare(together, "one_process", row)

    def _worker(self, name: str, runner: Runner, job: Job) -> Worker:
        return Worker(name, runner, job, self._hardware.device)

    def _groups_that_fit(self, workers: list[Worker]) -> list[list[Worker]]:
        """Groups the workers by memory. While one steps, the others hold their state, and ours its last step's too."""
        if len(workers) * self._state_bytes + 2 * self._step_bytes < USABLE * self._hardware.memory():
            return [workers]
        say("They would not fit in memory together, so each runs alone, and a busy spell may hit only one.")
        return [[each] for each in workers]

    def _time_together(self, workers: Sequence[Worker]) -> None:
        with ExitStack() as processes:
            for worker in track(workers, "Warming up", len(workers)):
                processes.enter_context(worker)
            for _ in track(range(self._job.timing.laps), "Timing laps", self._job.timing.laps):
                self._take_laps(workers)

    def _take_laps(self, workers: Sequence[Worker]) -> None:
        self.result.peak_flops = max(self.result.peak_flops, peak_flops(self._hardware.device, self._hardware.dtype))
        for worker in workers:
            worker.take_lap()

    @property
    def _peak_tokens_per_second(self) -> float:
        return self.result.peak_flops / self._flops_per_token

    def _rows(self, workers: Sequence[Worker]) -> list[Measurement]:
        self.result.failures |= {each.name: each.failure for each in workers if each.failure}
        return [
            Measurement.of(each.name, each.laps, self._peak_tokens_per_second) for each in workers if not each.failure
        ]


def _measure(recipe: str, job: Job, world: World, options: Options) -> Result:
    say(f"Measuring {recipe}")
    benchmark = Benchmark(recipe, job, world)
    if world.size > 1:
        benchmark.against_one_process()
    else:
        on_gpu = world.device.type == "cuda"
        benchmark.against_trainer(also_compiled=on_gpu if options.compiled is None else options.compiled)
    if options.ablate:
        benchmark.ablate()
    return benchmark.result

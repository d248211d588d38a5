"""One recipe's benchmark. Contestants take their laps in turn, so that a busy spell of the machine hits them all."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from accel_train.bench.baseline import run_script, run_tuned
from accel_train.bench.contestant import Contestant, Runner
from accel_train.bench.job import Job
from accel_train.bench.product import Technique, run_product
from accel_train.bench.results import Result, Row
from accel_train.bench.timing import Lap, Stopwatch
from accel_train.console import say, track
from accel_train.engine.backends.choosing import launched_backend
from accel_train.engine.cluster import Cluster
from accel_train.engine.hardware import Hardware, library_versions
from accel_train.engine.sizing import USABLE, Shares, estimated_bytes
from accel_train.engine.tuning import use_all_cores
from accel_train.errors import RunError
from accel_train.kernels.products import peak_flops
from accel_train.models.choosing import choose_network
from accel_train.models.kinds import ModelKind

_SCRIPT_LAPS = 2
"""It is slow, and all its steps have one shape."""


class Contest:
    def __init__(self, recipe: str, job: Job, cluster: Cluster) -> None:
        use_all_cores(cluster.device)
        blueprint, curriculum = job.prepare(cluster)
        settings, self._cluster = blueprint.settings, cluster
        self._hardware = hardware = Hardware.choose(cluster.device, settings, blueprint.config)
        self._job = job.changed(f"train.precision={hardware.precision}")
        onednn = hardware.prefers_onednn(settings.data.cache)
        hardware.choose_kernels(onednn=onednn)

        dataset, steps = curriculum.stages[0].train, curriculum.order.steps(after=job.pace.warm_up)
        batches = [dataset.collate(step.indices, step.key) for step in steps]
        tokens = sum(batch.token_count for batch in batches)
        self._flops_per_token = sum(map(blueprint.costs.flops, batches)) / tokens
        network = choose_network(
            blueprint.skeleton, blueprint.kind, settings.train.fast_path, hardware.device, hardware.dtype
        )
        self._techniques = {
            Technique.PRECISION: hardware.is_half,
            Technique.MEMORY: hardware.device.type == "cpu",
            Technique.LEAVES: settings.train.fast_path is not False,
            Technique.ONEDNN: onednn,
            Technique.FLAT: not network.pads,
            Technique.ROWS: not network.pads and blueprint.kind not in (ModelKind.CLASSIFIER, ModelKind.SEQ2SEQ),
        }
        self._state_bytes, per_token = estimated_bytes(blueprint, settings, hardware, Shares(), padded=True)
        self._step_bytes = per_token * tokens // len(batches)
        self.result = Result(
            recipe=recipe,
            model=type(blueprint.skeleton).__name__,
            parameters=blueprint.costs.parameters,
            batch_size=settings.train.batch_size,
            tokens_per_step=tokens / len(batches),
            device=hardware.describe(),
            precision=hardware.precision,
            processes=cluster.size,
            timed_steps=len(batches),
            versions=library_versions(),
        )

    def against_trainer(self, *, also_compiled: bool) -> None:
        def entries(name: str, runner: Runner) -> list[Contestant]:
            jobs = {name: self._job, f"{name}, compiled": self._job.changed("train.compile=true")}
            return [self._enter(each, runner, job) for each, job in jobs.items() if also_compiled or each == name]

        pace = self._job.pace
        brief = replace(self._job, pace=pace._replace(laps=min(pace.laps, _SCRIPT_LAPS)))
        script = self._enter("Trainer, as scripts run it", run_script, brief.changed("train.compile=false"))
        sides = {"ours": entries("accel-train", run_product), "tuned": entries("Trainer, tuned", run_tuned)}
        for heat in self._heats([*sides["ours"], *sides["tuned"], script]):
            self._race(heat)
        # Its time does not depend on which examples its few laps happened to hold.
        script.laps = [lap._replace(tokens=self.result.tokens_per_step * pace.lap_steps) for lap in script.laps]

        rows = {side: self._rows(members) for side, members in {**sides, "script": [script]}.items()}
        best = {side: max(own, key=lambda row: row.tokens_per_second) for side, own in rows.items() if own}
        if "ours" not in best:
            raise RunError(f"The benchmark of {self.result.recipe} failed: {sides['ours'][0].failure}")
        self.result.rows = [row for own in rows.values() for row in own]
        for side in (side for side in ("script", "tuned") if side in best):
            self.result.compare(best["ours"], side, best[side])

    def ablate(self) -> None:
        """Adds a technique at a time to the stock model. Each runs alone, since they are many."""
        techniques, rungs = [each for each, applies in self._techniques.items() if applies], []
        for count, name in enumerate(["the stock model in our loop", *(f"+ {each.value}" for each in techniques)]):
            rungs.append(self._enter(name, partial(run_product, without=techniques[count:]), self._job))
            self._race(rungs[-1:])
        self.result.ablation = self._rows(rungs)

    def against_one_process(self) -> None:
        """The launch's processes together, in turn with one that has one process's share of the batch."""
        cluster, laps = self._cluster, list[Lap]()
        cluster.on_main(lambda: launched_backend().check(self._job.settings))
        share = self._job.changed(f"train.batch_size={max(1, self.result.batch_size // cluster.size)}")
        alone = self._enter("1 process", run_product, share)

        def hand_over(lap: Lap) -> None:
            laps.append(lap)
            cluster.on_main(lambda: self._take_laps([alone]))

        with ExitStack() as processes:
            cluster.on_main(lambda: bool(processes.enter_context(alone)))
            run_product(self._job, Stopwatch(self._job.pace, hand_over), cluster)
        if cluster.is_main:
            together = Row.of(f"{cluster.size} processes", laps[1:], cluster.size * self._peak_tokens_per_second)
            self.result.rows = [together, *self._rows([alone])]
            for row in self.result.rows[1:]:
                self.result.compare(together, "one_process", row)

    def _enter(self, name: str, runner: Runner, job: Job) -> Contestant:
        return Contestant(name, runner, job, self._hardware.device)

    def _heats(self, contestants: list[Contestant]) -> list[list[Contestant]]:
        """While one takes a step the others hold their state, and ours its last step's memory too."""
        if len(contestants) * self._state_bytes + 2 * self._step_bytes < USABLE * self._hardware.memory():
            return [contestants]
        say("They would not fit in memory together, so each runs alone, and a busy spell may hit only one.")
        return [[each] for each in contestants]

    def _race(self, contestants: Sequence[Contestant]) -> None:
        with ExitStack() as processes:
            for contestant in track(contestants, "Warming up", len(contestants)):
                processes.enter_context(contestant)
            for _ in track(range(self._job.pace.laps), "Timing laps", self._job.pace.laps):
                self._take_laps(contestants)

    def _take_laps(self, contestants: Sequence[Contestant]) -> None:
        self.result.peak_flops = max(self.result.peak_flops, peak_flops(self._hardware.device, self._hardware.dtype))
        for contestant in contestants:
            contestant.take_lap()

    @property
    def _peak_tokens_per_second(self) -> float:
        return self.result.peak_flops / self._flops_per_token

    def _rows(self, contestants: Sequence[Contestant]) -> list[Row]:
        self.result.failures |= {each.name: each.failure for each in contestants if each.failure}
        return [Row.of(each.name, each.laps, self._peak_tokens_per_second) for each in contestants if not each.failure]

"""What happens between steps: logging, validating and saving, in that order."""

import math
import time
from dataclasses import dataclass

from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.kernels.products import peak_flops
from accel_train.metrics.loading import LOWER_IS_BETTER
from accel_train.tracking.progress import ProgressDisplay, describe_metrics
from accel_train.training.backend import Backend
from accel_train.training.curriculum import Curriculum
from accel_train.training.engine import Engine
from accel_train.training.evaluation import SAMPLES_KEPT, Evaluator
from accel_train.training.loop import Moment
from accel_train.training.meter import Meter
from accel_train.training.run_folder import RunFolder
from accel_train.training.saving import save_checkpoint
from accel_train.training.state import Best, State, Tally

_SECONDS_BETWEEN_REFRESHES = 1


@dataclass(frozen=True)
class Run:
    """The parts of a run that is under way."""

    folder: RunFolder
    engine: Engine
    backend: Backend
    curriculum: Curriculum
    state: State
    meter: Meter

    @property
    def settings(self) -> Settings:
        return self.engine.blueprint.settings

    @property
    def writes(self) -> bool:
        """Whether this rank writes the folder."""
        return self.engine.cluster.is_main


class Logger:
    def __init__(self, run: Run, display: ProgressDisplay) -> None:
        self._run, self._display, self._refreshed = run, display, -math.inf
        self._peak = sum(run.engine.cluster.gather(peak_flops(run.engine.hardware.device, run.engine.hardware.dtype)))

    def __call__(self, moment: Moment) -> None:
        run, number = self._run, moment.step.number
        due = moment.falls_on(run.settings.log.every) or moment.step.ends_stage
        if not (due or run.engine.cluster.any(time.monotonic() - self._refreshed > _SECONDS_BETWEEN_REFRESHES)):
            return
        run.meter.settle()
        self._refreshed, tally = time.monotonic(), run.state.unlogged
        loss = tally.loss / tally.weight if tally.weight else math.nan
        self._display.update(number, loss, tally.tokens / tally.seconds)
        if due:
            run.state.unlogged = Tally()
            self._display.print_line(number)
        if due and run.writes:
            run.folder.metrics.append(number, self._line(moment, loss, tally))

    def _line(self, moment: Moment, loss: float, tally: Tally) -> dict[str, object]:
        state, hardware = self._run.state, self._run.engine.hardware
        return {
            "train/loss": loss,
            "train/lr": moment.rate,
            "train/grad_norm": self._run.meter.grad_norm,
            "train/tokens": state.tokens,
            "train/epoch": moment.step.epochs,
            "train/stage": moment.phase.name,
            **({"train/skipped_steps": state.skipped_steps} if hardware.precision == "fp16" else {}),
            "perf/step_seconds": tally.seconds / tally.steps,
            "perf/tokens_per_second": tally.tokens / tally.seconds,
            "perf/mfu": tally.flops / tally.seconds / self._peak,
            "perf/peak_memory_mb": hardware.peak_memory_mb(),
        }


class Validator:
    def __init__(self, run: Run, evaluator: Evaluator, best_by: str | None) -> None:
        self._run, self._evaluator, self._best_by = run, evaluator, best_by

    def __call__(self, moment: Moment) -> None:
        run, number, material = self._run, moment.step.number, moment.phase.validation
        if material is None or not (moment.falls_on(run.settings.eval.every) or moment.ends_run):
            return
        run.meter.settle()
        metrics, predictions = self._evaluator.evaluate(material)
        say(f"step {number} validation: {describe_metrics(metrics)}")
        if run.writes:
            run.folder.metrics.append(number, metrics)
            for prediction in predictions[:SAMPLES_KEPT]:
                run.folder.samples.append(number, prediction._asdict())
        if self._best_by and self._improves(self._best_by, metrics[self._best_by]):
            run.state.best = Best(step=number, value=metrics[self._best_by])

    def _improves(self, metric: str, value: float) -> bool:
        best, sign = self._run.state.best, -1 if metric.removeprefix("eval/") in LOWER_IS_BETTER else 1
        return math.isfinite(value) and (best is None or sign * value > sign * best.value)


class Saver:
    def __init__(self, run: Run) -> None:
        self._run, self._saved_at = run, time.monotonic()

    def __call__(self, moment: Moment) -> None:
        run, settings, number = self._run, self._run.settings.checkpoint, moment.step.number
        best = run.state.best.step if run.state.best else None
        overdue = settings.minutes is not None and time.monotonic() - self._saved_at > 60 * settings.minutes
        due = moment.falls_on(settings.every) or moment.step.ends_stage or moment.stopping
        # Even where none is to be kept, the best weights have to last until the run ends.
        if number != best and (settings.keep == 0 or not (due or run.engine.cluster.any(overdue))):
            return
        run.meter.settle()
        save_checkpoint(run.folder.checkpoints, run.engine, run.backend, run.state)
        self._saved_at = time.monotonic()
        if run.writes:
            run.folder.record(step=number, best=run.state.best and run.state.best.model_dump())
            run.folder.checkpoints.prune(settings.keep, protected=[best, *run.curriculum.order.stage_ends])

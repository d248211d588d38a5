"""The loop's hooks: logging, validating and saving, in that order."""

import math
import time
from contextlib import AbstractContextManager, suppress
from datetime import timedelta

from accel_train.console import say, warn
from accel_train.distributed import launcher
from accel_train.kernels.matmul import peak_flops
from accel_train.metrics.loading import LOWER_IS_BETTER
from accel_train.runs.checkpoints import Best, Totals, TrainState
from accel_train.tracking.progress import ProgressDisplay, describe_metrics
from accel_train.training.checkpointing import CheckpointWriter
from accel_train.training.evaluation import SAMPLES_KEPT, Evaluator, Interrupted
from accel_train.training.loop import StepInfo
from accel_train.training.run import ActiveRun
from accel_train.training.stopping import Stopper

_SECONDS_BETWEEN_REFRESHES = 1
_PATIENCE_WITH_SHARDS = timedelta(minutes=2)
"""How long a rank that has failed waits for the others, which may be waiting for its shard of a layer."""


class Logger:
    def __init__(self, run: ActiveRun, display: ProgressDisplay) -> None:
        self._run = run
        self._display = display
        self._refreshed = -math.inf
        self._peak = sum(run.engine.world.gather(peak_flops(run.engine.hardware.device, run.engine.hardware.dtype)))

    def __call__(self, info: StepInfo) -> None:
        run, number = self._run, info.step.number
        due = info.falls_on(run.settings.log.every) or info.step.ends_stage or self._may_end_early(info)
        if not (due or run.engine.world.any(time.monotonic() - self._refreshed > _SECONDS_BETWEEN_REFRESHES)):
            return
        run.meter.settle()
        self._refreshed = time.monotonic()
        tally = run.state.unlogged
        loss = tally.loss / tally.weight if tally.weight else math.nan
        self._display.update(number, loss, tally.tokens / tally.seconds)
        if due:
            run.state.unlogged = Totals()
            self._display.print_line(number)
        if due and run.writes:
            run.record_metrics(self._line(info, loss, tally))

    def _may_end_early(self, info: StepInfo) -> bool:
        """A run's last step has a line, and that comes before the validation which makes it the last."""
        settings = self._run.settings
        return self._run.state.unimproved + 1 == settings.train.early_stopping and info.falls_on(settings.eval.every)

    def _line(self, info: StepInfo, loss: float, tally: Totals) -> dict[str, object]:
        state, hardware = self._run.state, self._run.engine.hardware
        scaling = {"train/skipped_steps": state.skipped_steps, "train/loss_scale": state.loss_scale.value}
        return {
            "train/loss": loss,
            "train/lr": info.rate,
            "train/grad_norm": self._run.meter.grad_norm,
            "train/tokens": state.tokens,
            "train/epoch": info.step.epochs,
            "train/stage": info.stage.name,
            **(scaling if hardware.precision == "fp16" else {}),
            "perf/step_seconds": tally.seconds / tally.steps,
            "perf/tokens_per_second": tally.tokens / tally.seconds,
            "perf/data_wait_share": tally.waited / tally.seconds,
            "perf/mfu": tally.flops / tally.seconds / self._peak,
            "perf/peak_memory_mb": hardware.peak_memory_mb(),
        }


class Saver:
    """Saves when it is due and, whatever `checkpoint.keep` says, when the run stops short or its scoring fails."""

    def __init__(self, run: ActiveRun, stopper: Stopper) -> None:
        self._run = run
        self._stopper = stopper
        self._writer = CheckpointWriter(run.folder.checkpoints, run.engine)
        self._begun_at = time.monotonic()
        self._grace = launcher.grace_seconds()
        self._quickest_step, self._steps = math.inf, 0

    def __call__(self, info: StepInfo) -> bool:
        run = self._run
        self._watch_grace(info)
        asked = self._stopper.wants_stop(info.step.number) or run.callbacks.should_stop
        finishes = info.ends_run or run.ends_early
        last = finishes or run.engine.world.any(asked)
        if stops_short := last and not finishes:
            self.announce_preemption()
        if stops_short or self._is_due(info, last):
            self.save(wait=last)
        else:
            self.complete(wait=last)
        return last

    def save(self, *, wait: bool = True) -> None:
        """Saves the current step. If that has its checkpoint already, only the state is written again."""
        run = self._run
        run.meter.settle()
        self.complete(wait=True)
        self._begun_at = time.monotonic()
        if self._writer.restate(run.state):
            self._record(run.state)
        else:
            self._writer.begin(run.state)
            self.complete(wait=wait)

    def saving_on_failure(self) -> AbstractContextManager[None]:
        """If the block fails on any rank, the step is saved, whatever `checkpoint.keep` says. It changes no weight."""

        def rescue(error: Exception) -> None:
            if interrupted := isinstance(error, Interrupted):
                self.announce_preemption()
            self.save()
            if not interrupted:
                say(f"The training is saved, and the same command goes on from step {self._run.state.step}.")

        engine = self._run.engine
        return engine.world.on_failure(rescue, _PATIENCE_WITH_SHARDS if engine.backend.shares.weights < 1 else None)

    def announce_preemption(self) -> None:
        """Tells the trackers, if that is why the run stops. It comes before the save, which a kill may cut short."""
        if self._run.engine.world.any(self._stopper.preempted()):
            self._run.callbacks.preempted()

    def complete(self, *, wait: bool) -> None:
        if saved := self._writer.seal(wait=wait):
            self._record(saved)

    def _record(self, saved: TrainState) -> None:
        """Older checkpoints are pruned only once the new one is whole."""
        if (run := self._run).writes:
            run.folder.record(step=saved.step, last_checkpoint=saved.step, best=saved.best and saved.best.model_dump())
            protected = [saved.step, saved.best.step if saved.best else None, *run.plan.sampler.stage_ends]
            run.folder.checkpoints.prune(run.settings.checkpoint.keep, protected)

    def _watch_grace(self, info: StepInfo) -> None:
        self._quickest_step = min(self._quickest_step, info.seconds)  # the first ones include warming up
        self._steps += 1
        seconds = self._quickest_step + self._writer.seconds
        if self._grace is not None and self._steps >= 3 and seconds > self._grace:
            warn(
                f"A step and a save take at least {seconds:.1f} s, and the launcher kills the run {self._grace:.0f} s "
                "after SIGTERM or Ctrl-C, so the steps since the last checkpoint would be lost. "
                + launcher.how_to_wait_longer()
            )
            self._grace = None

    def _is_due(self, info: StepInfo, last: bool) -> bool:
        settings, best = self._run.settings.checkpoint, self._run.state.best
        if best and best.step == info.step.number:  # even where none is to be kept, it has to last until the end
            return True
        overdue = settings.minutes is not None and time.monotonic() - self._begun_at > 60 * settings.minutes
        due = info.falls_on(settings.every) or info.step.ends_stage or last
        return settings.keep != 0 and (due or self._run.engine.world.any(overdue))


class Validator:
    def __init__(self, run: ActiveRun, evaluator: Evaluator, best_by: str | None, saver: Saver) -> None:
        self._run, self._evaluator, self._best_by, self._saver = run, evaluator, best_by, saver

    def __call__(self, info: StepInfo) -> None:
        if info.stage.validation and (info.falls_on(self._run.settings.eval.every) or info.ends_run):
            self._run.meter.settle()
            self._run.state.unvalidated = True
            if info.ends_run and self._run.settings.checkpoint.keep != 0:
                self._saver.save()  # it is due anyway, and so outlasts even a validation that kills the process
            self.catch_up()

    def catch_up(self) -> None:
        """Does the validation that is due, unless a signal comes first: it may well outlast the grace period."""
        with suppress(Interrupted):
            with self._saver.saving_on_failure():
                score = self._validate()
            self._note(score)

    def _validate(self) -> float | None:
        """Returns the score that `checkpoint.best` goes by."""
        run = self._run
        dataset = next(stage.validation for stage in run.plan.stages if stage.name == run.state.stage)
        assert dataset is not None
        metrics, predictions = self._evaluator.evaluate(dataset)
        say(f"step {run.state.step} validation: {describe_metrics(metrics)}")
        run.record_metrics(metrics, [prediction._asdict() for prediction in predictions[:SAMPLES_KEPT]])
        return metrics[self._best_by] if self._best_by else None

    def _note(self, score: float | None) -> None:
        state = self._run.state
        state.unvalidated = False
        if self._best_by is None or score is None:
            return
        if self._improves(self._best_by, score):
            state.best, state.unimproved = Best(step=state.step, value=score), 0
        else:
            state.unimproved += 1

    def _improves(self, metric: str, value: float) -> bool:
        best, sign = self._run.state.best, -1 if metric.rpartition("/")[2] in LOWER_IS_BETTER else 1
        return math.isfinite(value) and (best is None or sign * value > sign * best.value)

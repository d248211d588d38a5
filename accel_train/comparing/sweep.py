"""Runs a sweep's trials in turn. All its state is in their run folders, so the same command resumes it."""

import signal
from collections.abc import Sequence
from dataclasses import replace

import yaml

from accel_train.api import Run
from accel_train.comparing.dropping import Rival
from accel_train.comparing.goal import Goal
from accel_train.comparing.listing import Row, ranked
from accel_train.comparing.trials import Trial
from accel_train.comparing.worker import DIVERGED, Referee, Workers
from accel_train.config.keys import dotted
from accel_train.console import say, warn
from accel_train.errors import UserError, suggest


class Sweep:
    """Trains each trial until it has finished, been dropped, diverged or failed. Only a failed one is tried again."""

    def __init__(self, trials: Sequence[Trial], goal: Goal, *, drops: bool) -> None:
        self._trials, self._goal, self._drops = trials, goal, drops
        self._rivals: dict[str, Rival] = {}
        self._failed: list[Trial] = []

    def run(self) -> bool:
        """Returns False if it was stopped with trials left to do."""
        for trial in filter(_has_finished, self._trials):
            self._warn_if_scored_otherwise(trial)
            self._enter(trial)
        workers = Workers()
        with workers.listening():
            for number, trial in enumerate(self._trials, 1):
                if self._is_settled(trial):
                    continue
                if workers.signalled:
                    return False
                say(f"\nTrial {number} of {len(self._trials)}: {trial.label}", style="bold")
                if not self._train(trial, workers):
                    return False
        return True

    def rows(self) -> list[Row]:
        """Returns a row for each trial, the best first, with only what tells the trials apart."""
        rows = []
        for trial in self._trials:
            path = trial.folder.path
            row = Row.read(path) if _has_begun(trial) else Row(name=path.name, folder=str(path), status="waiting")
            row.settings, row.status = dict(trial.tried), "failed" if trial in self._failed else row.status
            row.metrics = {name: each for name, each in row.metrics.items() if name == self._goal.metric}
            row.started = row.notes = None
            rows.append(row)
        return ranked(rows, self._goal)

    def _train(self, trial: Trial, workers: Workers) -> bool:
        """Returns whether the sweep goes on."""
        referee = self._referee(trial)
        status = workers.train(trial.words, referee)
        self._require_goal(referee)
        if _has_finished(trial):
            self._enter(trial)
        elif status == DIVERGED:
            trial.folder.record(sweep=_of_the_sweep(trial) and _of_the_sweep(trial) | {"diverged": True})
        elif not self._is_settled(trial):
            if workers.signalled or status == 0:
                return False
            cause = f" Its process was ended by {signal.Signals(-status).name}." if status < 0 else ""
            warn(f"The trial {trial.label} failed, and the sweep goes on.{cause} The same command tries it again.")
            self._failed.append(trial)
        return True

    def _is_settled(self, trial: Trial) -> bool:
        """Tells whether nothing is left to train, and drops the trial if its log calls for that."""
        if not _has_begun(trial):
            return False
        status, noted = Run(trial.folder.path).status, _of_the_sweep(trial)
        if status == "running":
            raise UserError(f"{trial.folder.path} is being trained, perhaps by another sweep. Stop that, or wait.")
        if status == "finished" or noted.get("diverged"):
            return True
        referee = self._referee(trial)
        is_same_race = self._drops and noted.get("goal") == str(self._goal) and noted.get("behind") in self._rivals
        if not (status == "dropped" and is_same_race):
            if (step := referee.hopeless_at()) is None:
                return False
            leader = max(referee.rivals, key=lambda rival: rival.merit).name
            sweep = {"goal": str(self._goal), "behind": leader}
            trial.folder.record(status="dropped", sweep=sweep, last_checkpoint=None, best=None)
            say(f"Dropped {trial.label} at step {step:,} of {trial.total_steps:,}: it will not catch up with {leader}.")
        for step in trial.folder.checkpoints.steps():
            trial.folder.checkpoints.discard(step)
        trial.folder.checkpoints.clear_leftovers()
        return True

    def _referee(self, trial: Trial) -> Referee:
        """A run that something else began is never dropped, since that would delete its checkpoints."""
        referee = Referee(trial.folder, self._goal, trial.total_steps, trial.warmup_steps)
        is_own = not _has_begun(trial) or _of_the_sweep(trial)
        return replace(referee, rivals=list(self._rivals.values())) if self._drops and is_own else referee

    def _enter(self, trial: Trial) -> None:
        """Makes a finished trial one that the others have to catch up with."""
        referee, name = self._referee(trial), trial.folder.path.name
        self._require_goal(referee)
        if (merit := self._goal.merit(Row.read(trial.folder.path).metrics)) is not None:
            self._rivals[name] = Rival(name, referee.curve(), merit)

    def _require_goal(self, referee: Referee) -> None:
        """Only a validation tells which metrics a run has."""
        if known := referee.metrics_without_the_goal():
            metric = self._goal.metric
            raise UserError(
                f"--best {metric} is not among the metrics of {referee.folder.path}. {suggest(metric, known)}"
            )

    def _warn_if_scored_otherwise(self, trial: Trial) -> None:
        """These settings are no part of a run's identity, so a run that is reused may have had others."""
        is_loss = self._goal.name in ("loss", "perplexity", "bits_per_byte")
        keys = ("eval.max_examples", *(() if is_loss else ("eval.generate_examples", "generation.")))
        saved = dotted(yaml.safe_load(trial.folder.config.read_bytes()))
        for key, value in dotted(trial.settings.model_dump(mode="json")).items():
            if key.startswith(keys) and saved.get(key, value) != value:
                warn(
                    f"{trial.folder.path} has already finished, and was scored with {key}={saved[key]}, not {value}. "
                    "Its score may not compare with the others. To train every trial anew, give another output_dir."
                )


def _has_begun(trial: Trial) -> bool:
    return trial.folder.exists()


def _has_finished(trial: Trial) -> bool:
    return _has_begun(trial) and trial.folder.metadata()["status"] == "finished"


def _of_the_sweep(trial: Trial) -> dict[str, object]:
    """Returns what a sweep has noted of the run, which is nothing if something else began it."""
    return trial.folder.metadata().get("sweep") or {}

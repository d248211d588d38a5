"""A run that is under way, and what it says of itself: in its folder, and to its trackers and callbacks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from accel_train.config.identity import as_recipe
from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.data.corpus import SPLITS, Corpus
from accel_train.distributed.hardware import library_versions
from accel_train.files import write_text
from accel_train.plan.plan import Plan
from accel_train.runs.checkpoints import TrainState
from accel_train.runs.folder import RunFolder
from accel_train.runs.naming import new_id
from accel_train.tracking.callbacks import CallbackList, RunInfo
from accel_train.training.engine import Engine
from accel_train.training.meter import Meter


@dataclass(frozen=True)
class ActiveRun:
    name: str
    folder: RunFolder
    engine: Engine
    plan: Plan
    state: TrainState
    meter: Meter
    callbacks: CallbackList = field(default_factory=CallbackList)

    @property
    def settings(self) -> Settings:
        return self.engine.blueprint.settings

    @property
    def total_steps(self) -> int:
        return self.plan.sampler.total_steps

    @property
    def writes(self) -> bool:
        """Whether this rank writes the folder."""
        return self.engine.world.is_main

    @property
    def is_past_stop(self) -> bool:
        return self.state.step >= (self.settings.train.stop_after or math.inf)

    @property
    def ends_early(self) -> bool:
        """Whether `train.early_stopping` has cut the run short."""
        patience = self.settings.train.early_stopping or math.inf
        return self.state.unimproved >= patience and self.state.step < self.total_steps

    @property
    def has_trained(self) -> bool:
        """Whether only finishing is left."""
        return (self.state.step == self.total_steps or self.ends_early) and not self.state.unvalidated

    def record_start(self, corpus: Corpus) -> None:
        engine, state, parent = self.engine, self.state, self.settings.branches_from
        self.folder.checkpoints.clear_leftovers()
        if self.settings.resume == "restart":
            self.folder.move_aside()
        elif self.folder.facts().get("step") and not state.step:
            say("The run has no checkpoint, so it starts again from its first step.")
        earlier_id = self.folder.facts().get("id")
        self.folder.record(
            name=self.name,
            id=earlier_id or new_id(self.settings),
            status="running",
            step=state.step,
            total_steps=self.total_steps,
            best=state.best and state.best.model_dump(),
            world_size=engine.world.size,
            backend=engine.backend.name,
            precision=engine.hardware.precision,
            fast_path=not engine.network.pads,
            train_records=corpus.count("train") - self.plan.skipped("train"),
            validation_records=corpus.count("validation") - self.plan.skipped("validation"),
            skipped_records=sum(corpus.survey(split).skipped + self.plan.skipped(split) for split in SPLITS),
            versions=library_versions(),
            identity=state.identity,
            **({"branched_from": str(parent)} if parent else {}),
        )
        write_text(self.folder.config, as_recipe(self.settings))
        self.folder.rewind(state.step, unvalidated=state.unvalidated)
        facts, path, resumed = self.folder.facts(), self.folder.path, bool(earlier_id)
        self.callbacks.start(
            RunInfo(self.name, facts["id"], path, self.settings, state.step, self.total_steps, resumed, facts)
        )

    def record_metrics(self, metrics: Mapping[str, Any], samples: Sequence[Mapping[str, str]] = ()) -> None:
        if not self.writes:
            return
        self.folder.metrics.append(self.state.step, metrics)
        self.callbacks.metrics(self.state.step, metrics)
        for sample in samples:
            self.folder.samples.append(self.state.step, sample)
        if samples:
            self.callbacks.samples(self.state.step, samples)

    def record_end(self, status: str, scores: Mapping[str, float]) -> None:
        """`scores` are the final model's."""
        if not self.writes:
            return
        self.folder.checkpoints.clear_leftovers()  # on a full disk, this makes the room to say so
        self.folder.record(status=status, step=self.state.step, stopped_early=self.ends_early)
        if status == "finished" and self.settings.checkpoint.keep == 0:  # a best one, or one from a failure
            self.folder.checkpoints.prune(0, protected=())
        self.folder.metrics.close()
        self.folder.samples.close()
        best, metric = self.state.best, (self.settings.checkpoint.best or "").removeprefix("eval/")
        self.callbacks.end(
            status, {**scores, **({"best/step": best.step, f"best/{metric}": best.value} if best else {})}
        )
        if status == "finished":
            say(f"Finished. The model is in {self.folder.model}", style="bold")
        elif status == "stopped":
            saved = max(self.folder.checkpoints.steps(), default=0)
            command = "Without train.stop_after, the same command" if self.is_past_stop else "The same command"
            asked = ", as a callback asked" if self.callbacks.should_stop else ""
            say(f"Stopped at step {self.state.step}{asked}. {command} goes on from step {saved}.", style="bold")

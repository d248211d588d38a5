"""A run that is under way, and what it says of itself in `run.json`."""

import math
from dataclasses import dataclass
from importlib.metadata import version

from accel_train import __version__
from accel_train.config.identity import as_recipe
from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.data.corpus import SPLITS, Corpus
from accel_train.files import write_text
from accel_train.training.curriculum import Curriculum
from accel_train.training.engine import Engine
from accel_train.training.meter import Meter
from accel_train.training.run_folder import RunFolder
from accel_train.training.state import State


@dataclass(frozen=True)
class Run:
    name: str
    folder: RunFolder
    engine: Engine
    curriculum: Curriculum
    state: State
    meter: Meter

    @property
    def settings(self) -> Settings:
        return self.engine.blueprint.settings

    @property
    def total_steps(self) -> int:
        return self.curriculum.order.total_steps

    @property
    def writes(self) -> bool:
        """Whether this rank writes the folder."""
        return self.engine.cluster.is_main

    @property
    def is_past_stop(self) -> bool:
        return self.state.step >= (self.settings.train.stop_after or math.inf)

    def record_start(self, corpus: Corpus) -> None:
        engine, state, parent = self.engine, self.state, self.settings.branches_from
        self.folder.checkpoints.clear_leftovers()
        if self.settings.resume == "restart":
            self.folder.move_aside()
        elif self.folder.facts().get("step") and not state.step:
            say("The run has no checkpoint, so it starts again from its first step.")
        libraries = {name: version(name) for name in ("torch", "transformers", "accelerate", "tokenizers")}
        self.folder.record(
            name=self.name,
            status="running",
            step=state.step,
            total_steps=self.total_steps,
            best=state.best and state.best.model_dump(),
            world_size=engine.cluster.size,
            backend=engine.backend.name,
            precision=engine.hardware.precision,
            fast_path=not engine.network.pads,
            train_records=corpus.count("train"),
            validation_records=corpus.count("validation"),
            skipped_records=sum(corpus.survey(split).skipped for split in SPLITS),
            versions={"accel-train": __version__, **libraries},
            identity=state.identity,
            **({"branched_from": str(parent)} if parent else {}),
        )
        write_text(self.folder.config, as_recipe(self.settings))
        self.folder.rewind(state.step, unvalidated=state.unvalidated)

    def record_end(self, status: str) -> None:
        if not self.writes:
            return
        self.folder.checkpoints.clear_leftovers()  # on a full disk, this makes the room to say so
        self.folder.record(status=status, step=self.state.step)
        if status == "finished":
            say(f"Finished. The model is in {self.folder.model}", style="bold")
        elif status == "stopped":
            saved = max(self.folder.checkpoints.steps(), default=0)
            command = "Without train.stop_after, the same command" if self.is_past_stop else "The same command"
            say(f"Stopped at step {self.state.step}. {command} goes on from step {saved}.", style="bold")

"""This trains from Python. The `train` and `status` commands run the same code."""

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from accel_train.config.recipes import read_mapping
from accel_train.config.resolving import RunRequest, resolve_layer
from accel_train.console import say
from accel_train.data.corpus import find_corpus
from accel_train.errors import UserError
from accel_train.files import expanded
from accel_train.gc_tuning import reduced_gc
from accel_train.runs.folder import RunFolder
from accel_train.training.command import command_of, words_of
from accel_train.training.stopping import Stopper

_ONE_AT_A_TIME = threading.Lock()
"""Accelerate's state and PyTorch's generator belong to the process, so runs on several threads take turns."""


class Run:
    """This is a run's folder, finished or not. Each property reads it afresh."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = expanded(folder).absolute()
        self._files = RunFolder(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def name(self) -> str:
        return self._facts["name"]

    @property
    def status(self) -> Literal["running", "interrupted", "stopped", "finished", "failed", "dropped"]:
        """An interrupted run was killed before it could say so. A dropped one is a trial that its sweep gave up."""
        status = self._facts["status"]
        return "interrupted" if status == "running" and not self._files.is_locked() else status

    @property
    def step(self) -> int:
        """It is the last step that the run has reported."""
        return max(self._facts["step"], self._files.metrics.last_step())

    @property
    def model(self) -> Path | None:
        """It is the folder for `from_pretrained`, once the run has finished."""
        return self._files.model if self.status == "finished" else None

    @property
    def history(self) -> list[dict[str, Any]]:
        """It has the lines of `metrics.jsonl`, each with its "step"."""
        _ = self._facts  # a folder that is no run's is refused
        return self._files.metrics.rows()

    @property
    def metrics(self) -> dict[str, Any]:
        """It has the latest value of each metric."""
        return {key: value for row in self.history for key, value in row.items() if key != "step"}

    @property
    def _facts(self) -> dict[str, Any]:
        if not (facts := self._files.metadata()):
            raise UserError(f"{self.folder} is not a run folder: it has no run.json. Give one of the folders in runs/.")
        return facts


def train(recipe: str | os.PathLike[str], settings: Mapping[str, Any] | None = None) -> Run:
    """Trains as `accel-train train` does, and returns once the run has finished or stopped. The same call resumes.

    `recipe` is a name or a YAML file. `settings` has dotted keys, nested ones, or both. Raises `UserError` if they or
    the data are wrong, and `RunError` if the run cannot go on for a known reason.
    """
    with _ONE_AT_A_TIME:
        typed, problems = read_mapping(settings or {})
        request = resolve_layer(os.fspath(recipe), typed, problems)
        return Run(run_training(request, [f"recipe={os.fspath(recipe)}", *words_of(typed)]).path)


def run_training(request: RunRequest, words: Sequence[str], stopper: Stopper | None = None) -> RunFolder:
    """Trains what `words` ask for. It imports torch only once the data has been found, since that takes seconds."""
    request = replace(request, command=command_of(words, request.settings))
    stopper, corpus = stopper or Stopper(request.settings.train), find_corpus(request.settings)
    if request.settings.demo:
        say(f"This is a demo: a short run on {', '.join(corpus.names('train'))}")
    with reduced_gc():
        from accel_train.models.transformers_log import warnings_relayed
        from accel_train.training import run
    with warnings_relayed():
        return run.train(request, corpus, stopper)

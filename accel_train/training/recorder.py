"""A run says how it is going in its folder, and to its trackers and callbacks."""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from accel_train.config.identity import as_recipe
from accel_train.config.privacy import shown_facts
from accel_train.config.resolving import RunRequest
from accel_train.console import say
from accel_train.data.corpus import SPLITS
from accel_train.distributed.backend import Backend
from accel_train.distributed.hardware import library_versions
from accel_train.files import write_text
from accel_train.plan.plan import Plan
from accel_train.runs.checkpoints import TrainState
from accel_train.runs.folder import RunFolder, finite_or_null, timestamp
from accel_train.runs.naming import new_id
from accel_train.tracking.callbacks import CallbackList, RunInfo

_SECONDS_BETWEEN_CLOCKINGS = 10
"""The time spent is noted with a line of metrics, at most this often, so that a kill loses little of it."""


class Recorder:
    """Only the first rank's writes anything."""

    def __init__(self, name: str, folder: RunFolder, request: RunRequest, state: TrainState, *, is_main: bool) -> None:
        self._name, self._folder, self._state, self._is_main = name, folder, state, is_main
        self._request, self._settings = request, request.settings
        self._earlier_seconds, self._clocked_at = 0.0, request.asked_at
        self.callbacks = CallbackList()

    def start(self, plan: Plan, backend: Backend) -> None:
        """Writes the run's first files, or winds them back to the step that it goes on from."""
        state, corpus, total, parent = self._state, plan.corpus, plan.sampler.total_steps, self._settings.branches_from
        self._folder.checkpoints.clear_leftovers()
        if self._settings.resume == "restart":
            self._folder.move_aside()
        elif self._folder.metadata().get("step") and not state.step:
            say("The run has no checkpoint, so it starts again from its first step.")
        earlier = self._folder.metadata()
        earlier_id, self._earlier_seconds = earlier.get("id"), earlier.get("seconds", 0.0)
        self._folder.record(
            name=self._name,
            id=earlier_id or new_id(self._settings),
            status="running",
            step=state.step,
            total_steps=total,
            **self._origin(earlier),
            ended=None,
            seconds=self._seconds(),
            extends_from=state.extends_from,
            best=state.best and state.best.model_dump(),
            world_size=backend.world.size,
            backend=backend.name,
            precision=backend.hardware.precision,
            fast_path=not backend.network.pads,
            train_records=corpus.count("train") - plan.skipped("train"),
            validation_records=corpus.count("validation") - plan.skipped("validation"),
            skipped_records=sum(corpus.stats(split).skipped + plan.skipped(split) for split in SPLITS),
            versions=library_versions(),
            identity=state.identity,
            **({"branched_from": str(parent)} if parent else {}),
        )
        note(self._folder, self._request)
        write_text(self._folder.config, as_recipe(self._settings))
        self._folder.rewind(state.step, unvalidated=state.unvalidated)
        facts, path, resumed = shown_facts(self._folder.metadata()), self._folder.path, bool(earlier_id)
        self.callbacks.start(RunInfo(self._name, facts["id"], path, self._settings, state.step, total, resumed, facts))

    def metrics(self, metrics: Mapping[str, Any], samples: Sequence[Mapping[str, str]] = ()) -> None:
        if not self._is_main:
            return
        self._folder.metrics.append(self._state.step, metrics)
        if time.monotonic() - self._clocked_at > _SECONDS_BETWEEN_CLOCKINGS:
            self._clocked_at = time.monotonic()
            with suppress(OSError):  # a full disk must not end the training for this
                self._folder.record(seconds=self._seconds())
        self.callbacks.metrics(self._state.step, metrics)
        for sample in samples:
            self._folder.samples.append(self._state.step, sample)
        if samples:
            self.callbacks.samples(self._state.step, samples)

    def end(self, status: str, scores: Mapping[str, float], *, early: bool) -> None:
        """Closes the records. `scores` are the final model's."""
        if not self._is_main:
            return
        self._folder.checkpoints.clear_leftovers()  # on a full disk, this makes the room to say so
        self._folder.record(
            status=status,
            step=self._state.step,
            stopped_early=early,
            ended=timestamp(time.time()),
            seconds=self._seconds(),
            scores=finite_or_null(scores),
        )
        if status == "finished" and self._settings.checkpoint.keep == 0:  # a best one, or one from a failure
            self._folder.checkpoints.prune(0, protected=())
        self._folder.metrics.close()
        self._folder.samples.close()
        best, metric = self._state.best, (self._settings.checkpoint.best or "").removeprefix("eval/")
        self.callbacks.end(
            status, {**scores, **({"best/step": best.step, f"best/{metric}": best.value} if best else {})}
        )

    def _origin(self, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Returns who began the run, and when. It stays a sweep's own only while nothing else has trained it."""
        request = self._request
        began = earlier if earlier.get("command") else {"command": request.command, "directory": str(Path.cwd())}
        is_trial = request.sweep and (not earlier or earlier.get("sweep"))
        return {
            "command": began["command"],
            "directory": began.get("directory"),
            "sweep": {"goal": request.sweep} if is_trial else None,
            "started": self._folder.started() or timestamp(time.time() - (time.monotonic() - request.asked_at)),
        }

    def _seconds(self) -> float:
        """Returns the time over all resumes, with each one's start-up."""
        return round(self._earlier_seconds + time.monotonic() - self._request.asked_at, 3)


def note(folder: RunFolder, request: RunRequest) -> None:
    """Keeps the request's notes. One that has none leaves the run's own, as does a recipe file once there are some."""
    if "notes" in request.typed or (request.settings.notes and not folder.metadata().get("notes")):
        folder.annotate(request.settings.notes)

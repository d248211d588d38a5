"""Callbacks follow a run as it trains. The trackers are callbacks, and plugins can register more."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel_train.config.settings import Settings
from accel_train.console import warn
from accel_train.registry import CALLBACKS

_FAILURES = (Exception, SystemExit)


@dataclass(frozen=True)
class RunInfo:
    """Describes a run to a callback as the run starts or resumes."""

    name: str
    """This is the run's name."""
    id: str
    """This id stays the same after a resume, and is new for a branch or a restart."""
    folder: Path
    """This is the run's folder."""
    settings: Settings
    """These are the run's settings, as in `settings.optimizer.lr`."""
    step: int
    """This many steps are done already."""
    total_steps: int
    """The run has this many steps in all."""
    resumed: bool
    """It is true if the run has been started before. After a kill, the steps past `step` may be reported again."""
    facts: Mapping[str, Any]
    """This is the content of `run.json` at the start, less the command, its directory and the notes."""


class Callback:
    """Receives a run's events, in the first process only. One that raises is dropped, and the run goes on."""

    should_stop = False
    """Set it, and every process saves and stops after the current step."""

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Is called before any work, and may raise `UserError` to refuse the run."""

    def on_start(self, run: RunInfo) -> None:
        """Is called before the first step, and again whenever the run resumes."""

    def on_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Receives a line of `metrics.jsonl`. A step may have three: for training, validation and the test set."""

    def on_samples(self, step: int, samples: Sequence[Mapping[str, str]]) -> None:
        """Receives a validation's samples after its metrics. Each has an `input`, an `output` and a `reference`."""

    def on_preemption(self) -> None:
        """Is called when the machine is being taken away. The run saves and stops, unless it is killed first."""

    def on_end(self, status: str, summary: Mapping[str, float]) -> None:
        """Receives `finished`, `stopped` or `failed`, and a summary of `best/…` and the final model's scores."""


class CallbackList:
    """Passes each event to a run's callbacks. It is empty until started, and only the first rank starts it."""

    def __init__(self) -> None:
        self._callbacks: dict[str, Callback] = {}
        self._is_preempted = False
        self.should_stop = False

    def start(self, run: RunInfo) -> None:
        for name in _names(run.settings):
            try:
                self._callbacks[name] = CALLBACKS[name]()
            except _FAILURES as error:
                _warn_dropped(name, error)
        self._call_each(lambda callback: callback.on_start(run))

    def metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._call_each(lambda callback: callback.on_metrics(step, dict(metrics)))

    def samples(self, step: int, samples: Sequence[Mapping[str, str]]) -> None:
        self._call_each(lambda callback: callback.on_samples(step, samples))

    def preempted(self) -> None:
        if not self._is_preempted:
            self._is_preempted = True
            self._call_each(lambda callback: callback.on_preemption())

    def end(self, status: str, summary: Mapping[str, float]) -> None:
        self._call_each(lambda callback: callback.on_end(status, summary))

    def _call_each(self, call: Callable[[Callback], None]) -> None:
        for name, callback in list(self._callbacks.items()):
            try:
                call(callback)
                self.should_stop |= bool(callback.should_stop)
            except _FAILURES as error:  # whatever it is, it is not worth the training
                del self._callbacks[name]
                _warn_dropped(name, error)


def check_callbacks(settings: Settings) -> None:
    """Refuses a run that asks for a callback which cannot work here."""
    names = _names(settings)
    for name in names:
        CALLBACKS[name].check(settings)
    for key in ("project", "samples", "model"):
        if getattr(settings.log, key) and "wandb" not in names:
            warn(f"log.{key} is for W&B, which is off. Add log.trackers=wandb.")


def _names(settings: Settings) -> list[str]:
    return list(dict.fromkeys([*settings.log.active_trackers, *settings.callbacks]))


def _warn_dropped(name: str, error: BaseException) -> None:
    warn(f"{name} failed, and the run goes on without it. {type(error).__name__}: {error}")

"""A callback follows a run. Trackers are callbacks, and so is what a plugin registers as one."""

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
    name: str
    id: str
    """The same after a resume, and new for a branch or a restart."""
    folder: Path
    settings: Settings
    step: int
    """The steps that are done already."""
    total_steps: int
    resumed: bool
    """Whether the run has been started before. If it was killed, the steps after `step` may then be told again."""
    facts: Mapping[str, Any]
    """`run.json`, as it is at the start."""


class Callback:
    """Is told how a run goes, in the first process only. One that raises is dropped, and the run goes on."""

    should_stop = False
    """Set it, and every process saves and stops after the current step."""

    @classmethod
    def check(cls, settings: Settings) -> None:
        """Before any work. Raise `UserError` to refuse the run."""

    def on_start(self, run: RunInfo) -> None:
        """Before the first step, and again in each process that resumes the run."""

    def on_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        """A line of `metrics.jsonl`. A step may have three: of training, of validation and of the test set."""

    def on_samples(self, step: int, samples: Sequence[Mapping[str, str]]) -> None:
        """After a validation's metrics. Each has an `input`, an `output` and a `reference`."""

    def on_preemption(self) -> None:
        """The machine is being taken away. The run saves and stops, unless it is killed first."""

    def on_end(self, status: str, summary: Mapping[str, float]) -> None:
        """`status` is `finished`, `stopped` or `failed`. `summary` has `best/…`, and the final model's scores."""


class CallbackList:
    """Empty until it is started, as it stays on every rank but the first."""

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
    """Refuses a run that asks for one which cannot work here."""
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

"""A run's trackers and callbacks, told of everything together."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from accel_train.config.settings import Settings
from accel_train.console import warn
from accel_train.registry import CALLBACKS
from accel_train.tracking.callback import Callback, RunInfo

_FAILURES = (Exception, SystemExit)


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
                _report(name, error)
        self._tell(lambda callback: callback.on_start(run))

    def metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        self._tell(lambda callback: callback.on_metrics(step, dict(metrics)))

    def samples(self, step: int, samples: Sequence[Mapping[str, str]]) -> None:
        self._tell(lambda callback: callback.on_samples(step, samples))

    def preempted(self) -> None:
        if not self._is_preempted:
            self._is_preempted = True
            self._tell(lambda callback: callback.on_preemption())

    def end(self, status: str, summary: Mapping[str, float]) -> None:
        self._tell(lambda callback: callback.on_end(status, summary))

    def _tell(self, news: Callable[[Callback], None]) -> None:
        for name, callback in list(self._callbacks.items()):
            try:
                news(callback)
                self.should_stop |= bool(callback.should_stop)
            except _FAILURES as error:  # whatever it is, it is not worth the training
                del self._callbacks[name]
                _report(name, error)


def _report(name: str, error: BaseException) -> None:
    warn(f"{name} failed, and the run goes on without it. {type(error).__name__}: {error}")

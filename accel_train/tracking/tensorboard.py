"""Logs a run to TensorBoard."""

from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from accel_train.config.privacy import shown_settings
from accel_train.config.settings import Settings
from accel_train.console import printable
from accel_train.errors import require_extra
from accel_train.registry import CALLBACKS
from accel_train.runs.folder import RunFolder
from accel_train.tracking.callbacks import Callback, RunInfo

_FOLDER = "tensorboard"


@CALLBACKS.register("tensorboard")
class TensorBoard(Callback):
    """Writes metrics, samples and settings to event files in the run folder."""

    @classmethod
    def check(cls, settings: Settings) -> None:
        require_extra("tensorboard", "log.trackers=tensorboard", "tensorboard")

    def on_start(self, run: RunInfo) -> None:
        from accelerate.tracking import TensorBoardTracker

        kept_up_to = run.step if (run.folder / _FOLDER).exists() else 0
        # TensorBoard hides the earlier events from `purge_step` on, which a kill left behind.
        self._tracker = TensorBoardTracker(_FOLDER, run.folder, purge_step=kept_up_to + 1)
        self._tracker.start()
        self._texts: dict[str, str] = {}
        settings = yaml.safe_dump(shown_settings(run.settings.model_dump(mode="json")), allow_unicode=True)
        self.on_metrics(kept_up_to, {"settings": settings})
        for row in RunFolder(run.folder).metrics:
            if (step := row.pop("step")) > kept_up_to:
                self.on_metrics(step, row)

    def on_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        texts = {name: value for name, value in metrics.items() if isinstance(value, str)}
        numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
        changed = {name: _verbatim(text) for name, text in texts.items() if self._texts.get(name) != text}
        self._texts |= texts
        self._tracker.log(numbers | changed, step)

    def on_samples(self, step: int, samples: Sequence[Mapping[str, str]]) -> None:
        shown = ("\n".join(f"{key + ':':<11}{text}" for key, text in sample.items()) for sample in samples)
        self._tracker.log({"samples": _verbatim("\n\n".join(shown))}, step)

    def on_end(self, status: str, summary: Mapping[str, float]) -> None:
        self._tracker.finish()


def _verbatim(text: str) -> str:
    """Indents text, since TensorBoard reads anything but an indented block as Markdown."""
    return "\n".join(f"    {line}" for line in printable(text).split("\n"))

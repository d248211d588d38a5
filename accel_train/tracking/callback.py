"""What a plugin subclasses to follow a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from accel_train.config.settings import Settings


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

"""The `log.*` settings, and what W&B's environment adds to them."""

import os

from pydantic import Field

from accel_train.config.section import PositiveCount, Section


class LogSettings(Section):
    every: PositiveCount = 10
    """Steps between lines of `metrics.jsonl`."""
    trackers: list[str] = Field(default=["auto"])
    """Out of `wandb` and `tensorboard`. `auto` is W&B where `WANDB_PROJECT` or `WANDB_MODE` is set, or in a sweep."""
    project: str | None = Field(default=None, pattern=r"^[^/\\#?%:]{1,128}$")
    """The W&B project; by default `WANDB_PROJECT`, or else `accel-train`."""
    samples: bool = False
    """Uploads a few validation inputs, outputs and references to W&B. Otherwise no text of the data is sent."""
    model: bool = False
    """Uploads the final model to W&B, as an artifact."""

    @property
    def active_trackers(self) -> list[str]:
        """`trackers`, with `auto` settled."""
        asked = any(os.environ.get(f"WANDB_{name}") for name in ("PROJECT", "MODE", "SWEEP_ID"))
        implied = ["wandb"] if "auto" in self.trackers and asked and os.environ.get("WANDB_MODE") != "disabled" else []
        return [name for name in dict.fromkeys(self.trackers + implied) if name != "auto"]

    @property
    def wandb_project(self) -> str:
        return self.project or os.environ.get("WANDB_PROJECT") or "accel-train"


def sweep_trial() -> str | None:
    """The id of the run that a W&B sweep's agent started this process for."""
    return os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None

"""The `log.*` settings."""

from pydantic import Field, field_validator

from accel_train.config.section import PositiveCount, Section


class LogSettings(Section):
    every: PositiveCount = 10
    """Steps between lines of `metrics.jsonl`."""
    trackers: list[str] = Field(default=[])
    """Must be empty: metrics go to `metrics.jsonl` and the terminal."""

    @field_validator("trackers")
    @classmethod
    def _none_yet(cls, trackers: list[str]) -> list[str]:
        if trackers:
            raise ValueError("this version has no trackers; metrics are written to metrics.jsonl")
        return trackers

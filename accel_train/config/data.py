"""The `data.*` settings."""

import os
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, ValidationInfo, field_validator

from accel_train.config.reading import ReadingSettings
from accel_train.config.section import INCIDENTAL, Folder, PositiveCount
from accel_train.files import expanded


class DataSettings(ReadingSettings):
    train: list[str] = Field(default=[])
    """Files, folders, globs, URLs or Hub data sets, concatenated unless there are `weights`."""
    weights: list[NonNegativeFloat] = Field(default=[])
    """One share for each of `train`, in examples: they are mixed in these proportions."""
    validation: list[str] = Field(default=[])
    """Sources for validation. Each of several also gets its own loss."""
    test: Annotated[list[str], INCIDENTAL] = Field(default=[])
    """The same, scored once and whole at the end."""
    validation_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.02
    """With no `validation`, this share of the records is held out, 10,000 at most."""
    max_records: PositiveCount | None = None
    """Trains on a seeded sample of this many records."""
    max_length: PositiveCount = 512
    """Most tokens in an example, or in its source side, special ones included."""
    max_target_length: PositiveCount = 128
    """Most tokens in a target, special ones included."""
    on_too_long: Literal["truncate", "skip", "stop"] = "truncate"
    """What happens to a record that does not fit. Each one is counted."""
    shuffle: bool = True
    """A fresh order each epoch; false keeps the order of the files."""
    cache_dir: Annotated[Folder | None, INCIDENTAL] = None
    """Where tokens are cached; by default `$XDG_CACHE_HOME/accel-train` or `~/.cache/accel-train`."""

    @field_validator("weights")
    @classmethod
    def _one_for_each_source(cls, weights: list[float], given: ValidationInfo) -> list[float]:
        if weights and "train" in given.data and len(weights) != (sources := len(given.data["train"])):
            raise ValueError(f"give one for each source of data.train, which has {sources}; a folder or a glob is one")
        if weights and not any(weights):
            raise ValueError("nothing would be trained on. Make one of them more than 0")
        return weights

    @property
    def cache(self) -> Path:
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "accel-train")
        return expanded(self.cache_dir or default)

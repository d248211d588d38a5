"""What a run must remember besides its tensors. It is saved with each checkpoint, as JSON."""

from pydantic import BaseModel

from accel_train.config.identity import Identity


class Tally(BaseModel):
    """Sums over consecutive steps and all ranks."""

    steps: int = 0
    loss: float = 0.0
    weight: float = 0.0
    tokens: int = 0
    flops: float = 0.0
    seconds: float = 0.0
    waited: float = 0.0
    """The part of `seconds` spent waiting for data."""


class Best(BaseModel):
    step: int
    value: float


class LossScale(BaseModel):
    """For fp16. One rule for every backend, so that each skips the same steps and resumes another's checkpoint."""

    value: float = 2.0**16
    steps_since_overflow: int = 0

    def update(self, overflowed: bool) -> None:
        self.steps_since_overflow = 0 if overflowed else self.steps_since_overflow + 1
        if overflowed:
            self.value /= 2
        elif self.steps_since_overflow % 2000 == 0:
            self.value *= 2


class State(BaseModel):
    identity: Identity
    step: int = 0
    stage: str = ""
    unvalidated: bool = False
    """A validation was due at this step and was interrupted, so a resumed run begins with it."""
    warmup_horizon: int | None = None
    """The number of steps that `schedule.warmup` is a share of. An extended run keeps its parent's."""
    tokens: int = 0
    unlogged: Tally = Tally()
    """The steps since the last line of metrics, so that a resumed run writes the line that an unbroken one would."""
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    best: Best | None = None
    unimproved: int = 0
    """Validations in a row that have not improved on `best`."""
    loss_scale: LossScale = LossScale()
    precision: str | None = None
    onednn: bool = False
    """Measured at the start and kept, since the two libraries round differently."""

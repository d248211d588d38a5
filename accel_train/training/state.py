"""What a run must remember besides its tensors. It is saved with each checkpoint, as JSON."""

from typing import Any

from pydantic import BaseModel


class Tally(BaseModel):
    """Sums over consecutive steps and all ranks."""

    steps: int = 0
    loss: float = 0.0
    weight: float = 0.0
    tokens: int = 0
    flops: float = 0.0
    seconds: float = 0.0


class Best(BaseModel):
    step: int
    value: float


class State(BaseModel):
    step: int = 0
    tokens: int = 0
    unlogged: Tally = Tally()
    """The steps since the last line of metrics, so that a resumed run writes the line that an unbroken one would."""
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    best: Best | None = None
    scaler: dict[str, Any] = {}
    precision: str | None = None
    onednn: bool = False
    """Measured at the start and kept, since the two libraries round differently."""

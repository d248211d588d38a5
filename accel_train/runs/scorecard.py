"""A scorecard says how good a model is on one split: its scores beside its baselines', and where it goes wrong."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, TypeAdapter, ValidationError

from accel_train.errors import UserError
from accel_train.files import read_json

Figure = Annotated[
    float | None, BeforeValidator(lambda value: value if value is None or math.isfinite(value) else None)
]


class Interval(BaseModel):
    """It is a score with the ends of its 95% interval. Any of them may be undefined."""

    value: Figure
    low: Figure = None
    high: Figure = None


class Score(BaseModel):
    model: Interval
    baselines: dict[str, Interval]
    records: int
    examples: int | None = None
    """Where records are not examples one for one, this many were cut from those records and scored."""


class Shortfall(BaseModel):
    """The model has not beaten this baseline in this metric."""

    baseline: str
    metric: str
    within_noise: bool
    """If it is true, the model is ahead, but by less than the records can tell."""


class PrecisionRecall(BaseModel):
    """Each point is a threshold on one class's probability, with the precision and the recall that it gives."""

    label: str
    points: list[tuple[float, float, float]]
    best: tuple[float, float, float]
    """This one has the highest F1."""
    setting: str
    """This word gives a model that threshold."""


class Scorecard(BaseModel):
    split: str
    scores: dict[str, Score]
    no_better_than: list[Shortfall]
    worst: list[dict[str, Any]] = []
    """These are the records with the highest loss, each with its place, input, output and reference."""
    precision_recall: PrecisionRecall | None = None


_CARDS = TypeAdapter(list[Scorecard])


def as_json(cards: Sequence[Scorecard]) -> list[dict[str, Any]]:
    return [card.model_dump() for card in cards]


def read_scorecards(file: Path) -> list[Scorecard]:
    """Returns none for a run that has not been judged."""
    try:
        return _CARDS.validate_python(read_json(file)) if file.is_file() else []
    except (ValueError, ValidationError):
        raise UserError(f"{file} is damaged. Remove it; `accel-train eval` gives the scores again.") from None

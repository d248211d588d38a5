"""What every group of settings is made of."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

INCIDENTAL = object()
"""In a setting's `Annotated` type: it leaves the trained model as it is, so a run may resume with another value."""
WHOLE_RUN = object()
"""In the `Annotated` type of a task's option: it is read once, as the model is built, so no stage or branch sets it."""


class Section(BaseModel):
    """A typed, frozen group of settings. The string under a field is its documentation."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def _scientific(value: Any) -> Any:
    """Lets `1e6` be a whole number."""
    return float(value) if isinstance(value, str) and "e" in value.lower() and value[0].isdigit() else value


Count = Annotated[int, Field(ge=0), BeforeValidator(_scientific)]
PositiveCount = Annotated[int, Field(gt=0), BeforeValidator(_scientific)]
Share = Annotated[float, Field(ge=0, le=1)]

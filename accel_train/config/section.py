"""What every group of settings is made of."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

INCIDENTAL = object()
"""In a setting's `Annotated` type: it leaves the trained model as it is, so a run may resume with another value."""
WHOLE_RUN = object()
"""In the `Annotated` type of a task's or optimizer's option: it shapes what is saved, so no stage or branch sets it."""


class Section(BaseModel):
    """A typed, frozen group of settings. The string under a field is its documentation."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def whole_run_keys(cls, group: str) -> list[str]:
        return [f"{group}.{name}" for name, field in cls.model_fields.items() if WHOLE_RUN in field.metadata]


def _scientific(value: Any) -> Any:
    """Lets `1e6` be a whole number."""
    return float(value) if isinstance(value, str) and "e" in value.lower() and value[0].isdigit() else value


def local_folder(folder: str) -> str:
    if "://" in folder:
        raise ValueError("it should be a folder on a disk. Mount the store; `accel-train export` uploads a model")
    return folder


Folder = Annotated[str, AfterValidator(local_folder)]
Count = Annotated[int, Field(ge=0), BeforeValidator(_scientific)]
PositiveCount = Annotated[int, Field(gt=0), BeforeValidator(_scientific)]
Share = Annotated[float, Field(ge=0, le=1)]

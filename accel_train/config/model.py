"""The `model.*` settings."""

from typing import Annotated, Any

from pydantic import Field

from accel_train.config.section import INCIDENTAL, Section


class ModelSettings(Section):
    name: str | None = None
    """A Hub id, a model folder or a run folder. Giving it loads those weights and that tokenizer."""
    type: str | None = None
    """In place of `name`: a Transformers model type such as `bert`, built from its defaults with no download."""
    pretrained: bool = True
    """False takes only the architecture, and starts from random weights."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: Annotated[bool, INCIDENTAL] = False
    """Lets the model's repository run its own code."""
    config: dict[str, Any] = Field(default={})
    """Overrides fields of the Transformers config."""

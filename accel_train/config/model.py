"""The `model.*` settings."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, model_validator

from accel_train.config.section import INCIDENTAL, Count, Section

ALL_LINEAR = "all-linear"


class LoraSettings(Section):
    rank: Count | None = None
    """Turns LoRA on: the model is frozen, and each linear layer learns an update of this rank."""
    alpha: PositiveFloat | None = None
    """The update is multiplied by alpha / rank. By default twice the rank."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """On each adapter's input."""
    target_modules: list[str] = Field(default=[ALL_LINEAR], min_length=1)
    """Patterns of the linear layers that get an adapter, such as `q_proj,v_proj`. The output layer gets none."""
    use_rslora: bool = False
    """Multiplies the update by alpha / √rank instead."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if not self.rank and (given := self.model_dump(exclude={"rank"}, exclude_defaults=True)):
            key, value = given.popitem()
            raise ValueError(f"model.lora.{key}={value} has no effect without a rank; add model.lora.rank=16")
        return self


class ModelSettings(Section):
    name: str | None = None
    """A Hub id, a model folder or a run folder. Giving it loads those weights and that tokenizer."""
    type: str | None = None
    """In place of `name`: a Transformers model type such as `bert`, built from its defaults with no download."""
    pretrained: bool = True
    """False takes only the architecture, and starts from random weights."""
    strict: bool = True
    """False lets weights of the model's body be missing from the checkpoint, or left over, as when layers are cut."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    trust_remote_code: Annotated[bool, INCIDENTAL] = False
    """Lets the model's repository run its own code."""
    config: dict[str, Any] = Field(default={})
    """Overrides fields of the Transformers config."""
    freeze: list[str] = Field(default=[])
    """Patterns of the parameters that are not trained, such as `embeddings` or `layer.[0-5]`."""
    lora: LoraSettings = LoraSettings()

    @model_validator(mode="after")
    def _lora_has_a_base(self) -> Self:
        if self.lora.rank and not self.pretrained:
            raise ValueError(
                f"model.lora.rank={self.lora.rank} adapts pretrained weights, and this run's are random "
                "(model.pretrained=false); give model.name, or remove model.lora.rank"
            )
        return self

    @model_validator(mode="after")
    def _strict_has_weights(self) -> Self:
        if not (self.strict or self.pretrained):
            raise ValueError("model.strict=false has no effect on random weights (model.pretrained=false); remove it")
        return self

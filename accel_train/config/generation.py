"""The `generation.*` settings."""

from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, model_validator

from accel_train.config.section import Count, PositiveCount, Section


class GenerationSettings(Section):
    """Greedy by default. `do_sample` is a switch between two sets of options, so that a recipe can hold both."""

    max_new_tokens: PositiveCount = 64
    """Most tokens in an output, the end token included. It stops sooner where a table of positions ends."""
    min_new_tokens: Count = 0
    """The end token is not allowed until there are this many others."""
    no_repeat_ngram_size: Count = 0
    """No run of this many tokens occurs twice in an output, though it may copy the input; 0 allows any."""
    repetition_penalty: PositiveFloat = 1.0
    """Above 1, makes the tokens so far less likely. For a decoder-only model that includes the prompt's."""
    do_sample: bool = False
    """False searches, by `num_beams` and `length_penalty`. True draws one output instead, by the last three options."""
    num_beams: PositiveCount = 1
    """When searching, how many drafts are kept; 1 is greedy."""
    length_penalty: float = 1.0
    """When searching with beams, an output's log-probability is divided by its length to this power."""
    temperature: PositiveFloat = 1.0
    """When sampling, divides the logits: below 1 is more predictable."""
    top_k: Count = 50
    """When sampling, only this many of the likeliest tokens can be drawn; 0 allows all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """When sampling, only the likeliest tokens that together have this probability can be drawn."""

    @model_validator(mode="after")
    def _minimum_fits(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError(
                f"generation.min_new_tokens={self.min_new_tokens} is more than "
                f"generation.max_new_tokens={self.max_new_tokens}; lower the first or raise the second"
            )
        return self

    @property
    def beams(self) -> int:
        """How many drafts are really kept for each input."""
        return 1 if self.do_sample else self.num_beams

    def in_effect(self) -> dict[str, Any]:
        """The options that apply. Transformers will not save a `GenerationConfig` that holds others."""
        idle = {"num_beams"} if self.do_sample else {"temperature", "top_k", "top_p"}
        if self.beams == 1:
            idle.add("length_penalty")
        return self.model_dump(exclude=idle)

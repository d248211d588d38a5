"""The `generation.*` settings."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, model_validator

from accel_train.config.section import Count, PositiveCount, Section

_OF_SAMPLING = {"temperature", "top_k", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}
_OF_BEAMS = {"length_penalty", "early_stopping", "num_return_sequences", "num_beam_groups", "diversity_penalty"}
_OF_STRATEGY = {"do_sample", "num_beams", *_OF_SAMPLING, *_OF_BEAMS}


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
        return self.model_dump(exclude=_idle(self.model_dump()))

    def laid_over(self, base: Mapping[str, Any], *, is_encoder_decoder: bool) -> dict[str, Any]:
        """The options of a saved generation config: the base model's, under those that the user chose.

        A recipe's way to decode is saved only where the base has none of its own.
        """
        chosen, in_effect = self.model_dump(exclude_unset=True), self.in_effect()
        options = self.with_limit(base, is_encoder_decoder=is_encoder_decoder)
        if not base.keys() & _OF_STRATEGY:
            options = self.model_dump(exclude_defaults=True, include=in_effect.keys() - {"max_new_tokens"}) | options
        if chosen.keys() & in_effect.keys() & _OF_STRATEGY:  # it would be idle in another strategy than the run's
            options["do_sample"] = self.do_sample
            options |= {"num_beams": self.beams} if self.beams > 1 else {}
            options = _without(options, _idle(options | chosen))
        options |= _without(chosen, _idle(options | chosen))
        if not is_encoder_decoder and options.get("no_repeat_ngram_size") == self.no_repeat_ngram_size:
            del options["no_repeat_ngram_size"]  # there it would also ban the prompt's n-grams
        return _without(options, {f"{end}_length" for end in ("min", "max") if f"{end}_new_tokens" in chosen})

    def with_limit(self, saved: Mapping[str, Any], *, is_encoder_decoder: bool) -> dict[str, Any]:
        """Returns saved options without a `max_new_tokens` that nobody chose, since vLLM takes that for a cap."""
        # Release 0.1 saved it unasked, and always beside `min_new_tokens`.
        is_old = saved.get("min_new_tokens") == 0 and saved.get("max_new_tokens") == self.max_new_tokens
        options = _without(saved, {"max_new_tokens"} - self.model_fields_set if is_old else set())
        if is_encoder_decoder and "max_new_tokens" not in options:  # or Transformers would stop at 20 tokens
            options.setdefault("max_length", self.max_new_tokens + 1)
        return options


def _idle(options: Mapping[str, Any]) -> set[str]:
    """The options that do not apply, given `do_sample` and `num_beams` among these."""
    if options.get("do_sample"):
        return {"num_beams", *_OF_BEAMS}
    return _OF_SAMPLING | (_OF_BEAMS if options.get("num_beams", 1) == 1 else set())


def _without(options: Mapping[str, Any], names: set[str]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}

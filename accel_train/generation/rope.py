"""Handles rotary positions that depend on a sequence's length, which Transformers takes to be its batch's longest."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from accel_train.generation.prompt import Prompt
from accel_train.generation.steppers import DecoderStepper


class RopeSwitch(NamedTuple):
    """Says where a model changes its rotary frequencies."""

    length: int
    """The model keeps its first frequencies for up to this many tokens."""
    dynamic: bool
    """It is true if they go on changing with each token. LongRoPE changes them once."""


def rope_switch(config: PreTrainedConfig) -> RopeSwitch | None:
    """Returns where the model changes its frequencies, or None if it never does."""
    parameters = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in parameters.values() if isinstance(each, dict)]
    for rope in by_layer_type or [parameters]:
        if rope.get("rope_type") == "longrope":
            return RopeSwitch(rope["original_max_position_embeddings"], dynamic=False)
        if rope.get("rope_type") == "dynamic":
            return RopeSwitch(config.max_position_embeddings, dynamic=True)
    return None


class UnbatchedStepper:
    """Runs each prompt alone, so that none is given the frequencies of a longer one."""

    can_join = True

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Prompt], switch: RopeSwitch) -> None:
        cls = _DynamicStepper if switch.dynamic else _LongRopeStepper
        self._steppers = [cls(model, prompt, switch.length) for prompt in prompts]
        self._beams = 1

    def start(self, *, every_position: bool) -> list[Tensor]:
        return [each.start(every_position=every_position)[0] for each in self._steppers]

    def select(self, parents: Tensor) -> None:
        self._steppers = [self._steppers[index] for index in (parents[:, 0] // self._beams).tolist()]
        for stepper, rows in zip(self._steppers, (parents % self._beams).split(1), strict=True):
            stepper.select(rows)
        self._beams = parents.shape[1]

    def join(self, other: Self) -> None:
        self._steppers += other._steppers

    def advance(self, tokens: Tensor) -> Tensor:
        return torch.cat([each.advance(own) for each, own in zip(self._steppers, tokens.split(1), strict=True)])


class _LongRopeStepper(DecoderStepper):
    """Reads the whole text again as it passes the switch, since the cached keys have the old frequencies."""

    def __init__(self, model: PreTrainedModel, prompt: Prompt, switch: int) -> None:
        super().__init__(model, [prompt])
        self._switch = switch
        self._text = self._inputs

    def select(self, parents: Tensor) -> None:
        super().select(parents)
        self._text = {name: each[parents.flatten()] for name, each in self._text.items()}

    def _extend(self, tokens: Tensor) -> None:
        super()._extend(tokens)
        self._text = {name: torch.cat([each, self._inputs[name]], 1) for name, each in self._text.items()}
        if self._inputs["position_ids"][0, -1] == self._switch:
            self._inputs, self._cache = self._text, None


class _DynamicStepper(DecoderStepper):
    """Resets the frequencies by reading one token, since the model keeps those of the longest text that it has read."""

    def __init__(self, model: PreTrainedModel, prompt: Prompt, switch: int) -> None:
        super().__init__(model, [prompt])
        self._switch = switch

    def _forward(self, logits_to_keep: int = 1) -> Tensor:
        if self._inputs["position_ids"].max() + 1 >= self._switch:
            self._model.base_model(input_ids=self._inputs["input_ids"][:1, :1], use_cache=False)
        return super()._forward(logits_to_keep)

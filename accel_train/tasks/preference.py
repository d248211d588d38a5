"""Defines the task of tuning a decoder on pairs of a chosen and a rejected answer, and its options."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, model_validator

from accel_train.config.settings import WHOLE_RUN, Settings
from accel_train.data.batch import Batch
from accel_train.data.chat.columns import PREFERENCES
from accel_train.data.chat.messages import Chat
from accel_train.data.chat.preferences import SIDES, compared_chats
from accel_train.data.corpus import Corpus
from accel_train.data.examples import GroupedRecords, LengthLimit, WholeRecords
from accel_train.data.hashing import Ints
from accel_train.data.records import BadRecord, Record
from accel_train.data.tokens.cache import TokenCache
from accel_train.models.kinds import dropout_fields
from accel_train.registry import TASKS
from accel_train.tasks.base import REFERENCE, Counts
from accel_train.tasks.chat import ChatOptions, InstructionTuning

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig, PreTrainedTokenizerBase

    from accel_train.models.networks.base import Inputs, Network

_OF_THE_LOSS = {"loss", "beta", "margin"}


class PreferenceOptions(ChatOptions):
    """Holds the options of `task.name=preference`."""

    loss: Annotated[Literal["dpo", "ipo", "orpo", "simpo"], WHOLE_RUN] = "dpo"
    """`dpo` and `ipo` measure each answer against the model that the run began with; `orpo` and `simpo` do not."""
    beta: PositiveFloat | None = None
    """Scales the rewards, or under `orpo` weighs the odds ratio. The default is 0.1, or 2 under `simpo`."""
    margin: NonNegativeFloat | None = None
    """Under `simpo`, the chosen answer's reward must win by this margin. The default is 0.5."""

    @model_validator(mode="after")
    def _nothing_ignored(self) -> Self:
        if self.margin is not None and self.loss != "simpo":
            raise ValueError(
                f"task.margin={self.margin} has no effect on {self.loss}; remove it, or add task.loss=simpo"
            )
        return self


@TASKS.register("preference")
class PreferenceTuning(InstructionTuning):
    """Tunes a decoder to prefer one answer to another, by DPO, IPO, ORPO or SimPO."""

    Options = PreferenceOptions
    options: PreferenceOptions
    schema = PREFERENCES
    sample = "preferences.jsonl"
    reference = "chosen"
    chance: ClassVar = {"reward_accuracy": 0.5}

    def __init__(self, settings: Settings, tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig) -> None:
        super().__init__(settings, tokenizer, config)
        self._typed_fields = set(settings.model.config)
        self._beta = self.options.beta or (2.0 if self.options.loss == "simpo" else 0.1)

    def customise(self, corpus: Corpus | None) -> None:
        """Turns dropout off, since its noise would be far larger than the rewards."""
        super().customise(corpus)
        self.config.update(dict.fromkeys(dropout_fields(self.config) - self._typed_fields, 0.0))

    def describe(self, corpus: Corpus) -> dict[str, str]:
        against = "against the starting model" if self.needs_reference() else "with no reference model"
        return {"loss": f"{self.options.loss} at beta {self._beta:g}, {against}"}

    def encoding_options(self) -> Any:
        template, tokens, options, ends = super().encoding_options()
        return [template, tokens, {name: each for name, each in options.items() if name not in _OF_THE_LOSS}, ends]

    def _examples(self, cache: TokenCache, sides: Mapping[str, LengthLimit]) -> GroupedRecords:
        return GroupedRecords(cache, sides, skip=self.data.on_too_long == "skip")

    def collate(self, examples: WholeRecords, indices: Ints, key: int) -> Batch:
        """Each chosen chat is followed by its rejected one. A prompt that is too long is cut alike in both."""
        assert isinstance(examples, GroupedRecords)
        rows = examples.sequences(indices).values
        longer = examples.cache["target"].lengths(rows).reshape(-1, 2).max(1)
        unknown = {REFERENCE: np.full((len(indices), 2), np.nan, np.float32)} if self.needs_reference() else {}
        batch = self._batch(examples.cache, rows, longer.repeat(2))
        return replace(batch, extras=unknown, divisor=len(indices), shares_prefixes=True)

    def sequence_names(self, batch: Batch) -> Sequence[str]:
        return SIDES

    def judged_by(self, metrics: Collection[str]) -> Sequence[str]:
        return [name for name in ["reward_accuracy"] if name in metrics]

    def needs_reference(self) -> bool:
        return self.options.loss in ("dpo", "ipo")

    def reference_values(self, network: Network, inputs: Inputs) -> Tensor:
        return _by_answer(inputs, network.log_probs(inputs))

    def loss(self, network: Network, inputs: Inputs) -> tuple[Tensor, Counts]:
        from torch.nn.functional import logsigmoid

        kind, beta, margin = self.options.loss, self._beta, self.options.margin
        scores = _by_answer(inputs, network.log_probs(inputs))
        if self.needs_reference():
            scores = scores - inputs.extras[REFERENCE]
        if kind != "dpo":  # the others go by the mean over an answer's tokens
            scores = scores / _by_answer(inputs, inputs.weights)
        gap = scores[:, 0] - scores[:, 1]
        match kind:
            case "dpo":
                losses = -logsigmoid(beta * gap)
            case "ipo":
                losses = (gap - 1 / (2 * beta)).square()
            case "simpo":
                losses = -logsigmoid(beta * gap - (0.5 if margin is None else margin))
            case "orpo":
                log_odds = scores - (-scores.clamp(max=-1e-7).expm1()).log()  # a certain answer has infinite odds
                losses = -scores[:, 0] - beta * logsigmoid(log_odds[:, 0] - log_odds[:, 1])
        chosen, rejected = beta * scores.sum(0)
        rewards = {"accuracy": (gap > 0).sum(), "margin": chosen - rejected, "chosen": chosen, "rejected": rejected}
        return losses.sum(), {f"reward_{name}": each for name, each in rewards.items()}

    def _chat(self, record: Record) -> Chat:
        """An input for `predict` is a plain chat."""
        return compared_chats(record)[0] if self.reference in record.values else super()._chat(record)

    def _uses_tools(self, record: Record) -> bool:
        return any(chat.uses_tools for chat in compared_chats(record))

    def _pieces(self, record: Record) -> list[list[str]]:
        chosen, rejected = map(self._pieces_of, compared_chats(record))
        if len(chosen) > 1 or len(rejected) > 1:
            reason = "the chats differ in several answers, and this template rewrites earlier ones"
            raise BadRecord(reason, "End both chats at their first answers that differ", record.place)
        return chosen + rejected


def _by_answer(inputs: Inputs, values: Tensor) -> Tensor:
    """Adds up [labels] to [pairs, 2]."""
    return inputs.sum_by_sequence(values).view(-1, 2)

"""What the tasks share whose model continues a prompt."""

from __future__ import annotations

from typing import TYPE_CHECKING

from accel_train.data.tokens.boundary import PromptTokens
from accel_train.data.tokens.encoding import Encoder
from accel_train.inference.prompt import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def end_ids(config: PreTrainedConfig) -> list[int]:
    """The tokens at which the model stops, of which a config gives none, one or a list."""
    ids = getattr(config, "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or ())


def as_prompt(tokens: PromptTokens, encoder: Encoder) -> Prompt:
    """A space that was left off the prompt has to begin the output."""
    return Prompt(tokens.ids, banned_first=encoder.unspaced_ids if tokens.owes_space else ())

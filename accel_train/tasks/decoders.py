"""What the tasks share whose model continues a prompt."""

from accel_train.data.tokens.boundary import PromptTokens
from accel_train.data.tokens.encoding import Encoder
from accel_train.inference.prompt import Prompt


def as_prompt(tokens: PromptTokens, encoder: Encoder) -> Prompt:
    """A space that was left off the prompt has to begin the output."""
    return Prompt(tokens.ids, banned_first=encoder.unspaced_ids if tokens.owes_space else ())

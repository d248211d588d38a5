"""A prompt is what a task hands to decoding. Making one needs no torch."""

from collections.abc import Sequence
from dataclasses import dataclass

from accel_train.data.tokens.encoding import Encoder, PromptTokens

_CONTEXT_TOKENS = 32


@dataclass
class Prompt:
    """Holds the tokens that a decoder continues, or that an encoder reads."""

    ids: Sequence[int]
    """These are the token ids."""
    positions: Sequence[int] | None = None
    """For a decoder, these are the ids' positions, by default 0, 1, 2, …. New tokens count on from the last."""
    token_types: Sequence[int] | None = None
    """For a decoder, these are the ids' token types. New tokens repeat the last."""
    banned_first: Sequence[int] = ()
    """The output may not begin with these tokens."""

    def __post_init__(self) -> None:
        for name, values in (("positions", self.positions), ("token_types", self.token_types)):
            if values is not None and len(values) != len(self.ids):
                raise ValueError(f"A prompt of {len(self.ids)} ids has {len(values)} {name}.")

    @property
    def position_ids(self) -> Sequence[int]:
        return range(len(self.ids)) if self.positions is None else self.positions


def as_prompt(tokens: PromptTokens, encoder: Encoder) -> Prompt:
    """Makes a prompt whose output must begin with a space, if one was left off the end of its text."""
    return Prompt(tokens.ids, banned_first=encoder.unspaced_ids if tokens.owes_space else ())


class Continuation:
    """Decodes what follows a prompt together with the prompt's end, since some tokenizers drop a text's first space."""

    def __init__(self, prompt: PromptTokens, encoder: Encoder) -> None:
        self._encoder, self._owes_space = encoder, prompt.owes_space
        ends = (prompt.ids[-_CONTEXT_TOKENS - more :] for more in range(4))  # a character has up to four tokens
        self._context = next((ids for ids in ends if encoder.text(ids)[:1] not in ("", "\ufffd")), prompt.ids)
        self._known = encoder.text(self._context)

    def text(self, new: list[int]) -> str:
        text, known = self._encoder.text(self._context + new), self._known
        known = known if text.startswith(known) else known.rstrip("\ufffd")  # the output completes a character
        return text[len(known) :].removeprefix(" " * self._owes_space)

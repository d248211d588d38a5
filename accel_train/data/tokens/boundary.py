"""The tokens of a prompt as training had them, which is with more text to follow.

On its own, a text that ends in whitespace ends in tokens that hardly occur within one. Most tokenizers join a space to
the word after it, and GPT-2's makes one token of two line breaks only when no word follows.
"""

from bisect import bisect_right
from operator import itemgetter
from typing import NamedTuple

from tokenizers import Tokenizer


class PromptTokens(NamedTuple):
    """These are the token ids of a prompt."""

    ids: list[int]
    owes_space: bool
    """This tells whether the text's last space is left for the next token to begin with."""


def encode_prompt(backend: Tokenizer, text: str) -> PromptTokens:
    def ids(text: str) -> list[int]:
        return backend.encode(text, add_special_tokens=False).ids

    if not text[-1:].isspace():
        return PromptTokens(ids(text), owes_space=False)
    owes_space = text.endswith(" ") and ids(text) != ids(text[:-1])
    end, continued = len(text) - owes_space, backend.encode(text + "A", add_special_tokens=False)
    offsets = continued.offsets
    kept = bisect_right(offsets, end, key=itemgetter(1))
    return PromptTokens(continued.ids[:kept] if kept and offsets[kept - 1][1] == end else ids(text[:end]), owes_space)


def unspaced_ids(backend: Tokenizer) -> list[int]:
    """The tokens that do not begin with a space. Each is decoded after a word, since a text's first may lose it."""
    word = backend.encode("a", add_special_tokens=False).ids
    texts = backend.decode_batch([[*word, token] for token in range(backend.get_vocab_size())], False)
    spaced = backend.decode(word, False) + " "
    return [token for token, text in enumerate(texts) if not text.startswith(spaced)]

"""Tokenises what a chat template writes, in which only the template's own special tokens are special.

Those in a message are masked before the template sees them. The template's are then swapped for aliases, and the text
goes whole through a tokenizer that knows the aliases alone. Encoding it piece by piece would give other ids, since
tokenizers treat the start of a text apart.
"""

import json
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate, takewhile
from operator import eq, itemgetter
from typing import Any, NamedTuple

from tokenizers import AddedToken, Encoding, Tokenizer

from accel_train.data.tokens.encoding import Encoder, PromptTokens, encode_prompt
from accel_train.data.tokens.special_tokens import any_of

_MASK = "\ud800"
"""This is half a surrogate pair, which no valid text holds."""


class Tokens(NamedTuple):
    """These are a chat's token ids, and for each whether the loss scores it."""

    ids: list[int]
    scored: list[bool]


class ChatTokenizer:
    """Tokenises a template's text, in which the special tokens that a message spells stay plain text."""

    def __init__(self, tokenizer: Any, *, parse_special_tokens: bool) -> None:
        self._tokenizer, self._parse_special_tokens = tokenizer, parse_special_tokens
        named = set(tokenizer.all_special_ids)
        added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        self._tokens = {number: token for number, token in added.items() if token.special or number in named}
        self.special = any_of(token.content for token in self._tokens.values())
        """This finds the special tokens in a text, but not those that are masked."""
        self._alias = f"\uffff{secrets.token_hex(8)}"

    def masked(self, value: Any) -> Any:
        """Masks the special tokens in a message's text, at any depth, before the template is given it."""
        if isinstance(value, str) and not self._parse_special_tokens:
            return self.special.sub(lambda match: match[0][0] + _MASK + self.masked(match[0][1:]), value)
        if isinstance(value, dict):
            return {self.masked(key): self.masked(item) for key, item in value.items()}
        return [self.masked(item) for item in value] if isinstance(value, list) else value

    def encode(self, chats: Sequence[Sequence[str]]) -> list[Tokens]:
        """Tokenises chats. Each is given as its text in pieces, of which every second is scored."""
        is_plain = [not any(_MASK in piece for piece in pieces) for pieces in chats]
        texts = ["".join(pieces) for pieces, plain in zip(chats, is_plain, strict=True) if plain]
        encodings = iter(self._stock.encode_batch(texts))
        return [
            _scored(self._stock, pieces, next(encodings)) if plain else self._unmasked(pieces)
            for pieces, plain in zip(chats, is_plain, strict=True)
        ]

    def prompt(self, text: str) -> PromptTokens:
        """Returns the tokens that `encode` gives this text when a scored piece follows it."""
        if _MASK not in text:
            return encode_prompt(self._stock, text)
        tokens = encode_prompt(self._aliased[0], self._with_aliases(text))
        return tokens._replace(ids=self._real(tokens.ids))

    def decode(self, ids: Sequence[int], shown: str = "") -> str:
        """Returns a model's text. Its special tokens are left out, unless they are parsed or occur in `shown`."""
        if not self._parse_special_tokens:  # a model that was taught to write them is shown doing so
            ids = [each for each in ids if each not in self._tokens or self._tokens[each].content in shown]
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False).strip()

    def _unmasked(self, pieces: Sequence[str]) -> Tokens:
        backend, pieces = self._aliased[0], list(map(self._with_aliases, pieces))
        tokens = _scored(backend, pieces, backend.encode("".join(pieces)))
        return tokens._replace(ids=self._real(tokens.ids))

    def _with_aliases(self, text: str) -> str:
        return self.special.sub(lambda match: self._alias + match[0], text).replace(_MASK, "")

    def _real(self, ids: list[int]) -> list[int]:
        return [self._aliased[1].get(token, token) for token in ids]

    @cached_property
    def _stock(self) -> Tokenizer:
        return _bare(self._tokenizer.backend_tokenizer)

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """Gives the tokenizer that knows the aliases, and the real id of each alias."""
        backend = _bare(Encoder(self._tokenizer, parse_special_tokens=False).backend)
        backend.add_special_tokens(list(self._tokens.values()))  # the unknown token too: it often ends texts
        backend.encode_special_tokens = True
        aliases = {
            number: AddedToken(
                self._alias + token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
            )
            for number, token in self._tokens.items()
        }
        backend.add_tokens(list(aliases.values()))
        vocabulary = backend.get_vocab()
        return backend, {vocabulary[alias.content]: number for number, alias in aliases.items()}


def _bare(backend: Tokenizer) -> Tokenizer:
    """Returns a copy that adds and cuts nothing, and whose offsets keep their spaces."""
    definition = json.loads(backend.to_str()) | dict.fromkeys(("truncation", "padding", "post_processor"))
    return Tokenizer.from_str(json.dumps(definition))


def _scored(backend: Tokenizer, pieces: Sequence[str], encoding: Encoding) -> Tokens:
    text, offsets, bounds = "".join(pieces), encoding.offsets, list(accumulate(map(len, pieces)))
    tokens = Tokens(encoding.ids, [False] * len(offsets))
    # From the last answer back, since mending one moves the tokens after it.
    for start, end in reversed(list(zip(bounds[::2], bounds[1::2], strict=False))):
        first, last = bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))
        tokens.scored[first:last] = [True] * (last - first)
        inside = bisect_left(offsets, start, key=itemgetter(0))
        before = text[start - 1]
        if first < inside or before == " " or (before.isspace() and not text[start].isalnum()):
            _mend(backend, tokens, encode_prompt(backend, text[:start]).ids, inside)
    return tokens


def _mend(backend: Tokenizer, tokens: Tokens, prompt: list[int], inside: int) -> None:
    """Makes the tokens begin with the prompt's, and scores the rest of those before `inside`.

    How an answer begins can change the tokens before it, and at inference there is no answer yet.
    """
    same = sum(takewhile(bool, map(eq, tokens.ids, prompt)))
    if same == len(prompt):
        tokens.scored[same:inside] = [True] * (inside - same)
        return
    joint, own = _spelled(backend, tokens.ids[same:inside]), _spelled(backend, prompt[same:])
    if joint.startswith(own):
        rest = [token.id for token in backend.model.tokenize(joint.removeprefix(own))]
        tokens.ids[same:inside] = prompt[same:] + rest
        tokens.scored[same:inside] = [False] * (len(prompt) - same) + [True] * len(rest)


def _spelled(backend: Tokenizer, ids: list[int]) -> str:
    """Spells ids in the vocabulary's own symbols, so that a part can be tokenised as the middle of a text."""
    return "".join(backend.id_to_token(token) or "" for token in ids)

"""Tokenises what a chat template writes, in which only the template's own special tokens are special.

Those in a message are masked before the template sees them. The template's are then swapped for aliases, and the text
goes whole through a tokenizer that knows the aliases alone. Encoding it piece by piece would give other ids, since
tokenizers treat the start of a text apart.
"""

import json
import re
import secrets
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from accel_train.data.tokens.encoding import Encoder

_MASK = "\ud800"
"""Half a surrogate pair, which no valid text holds."""


class Tokens(NamedTuple):
    ids: list[int]
    scored: list[bool]


class ChatTokenizer:
    def __init__(self, tokenizer: Any, *, parse_special_tokens: bool) -> None:
        self._tokenizer, self._parse_special_tokens = tokenizer, parse_special_tokens
        named = set(tokenizer.all_special_ids)
        added: dict[int, AddedToken] = tokenizer.added_tokens_decoder
        self._tokens = {number: token for number, token in added.items() if token.special or number in named}
        spellings = sorted((token.content for token in self._tokens.values()), key=len, reverse=True)
        self.special = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        """Finds the special tokens in a text, but not those that are masked."""
        self._alias = f"\uffff{secrets.token_hex(8)}"

    def masked(self, value: Any) -> Any:
        """A message's text, at any depth, as it is given to the template."""
        if isinstance(value, str) and not self._parse_special_tokens:
            return self.special.sub(lambda match: match[0][0] + _MASK + self.masked(match[0][1:]), value)
        if isinstance(value, dict):
            return {self.masked(key): self.masked(item) for key, item in value.items()}
        return [self.masked(item) for item in value] if isinstance(value, list) else value

    def encode(self, chats: Sequence[Sequence[str]]) -> list[Tokens]:
        """Each chat is its text in pieces, of which every second is scored. So is a token that is partly in one."""
        is_plain = [not any(_MASK in piece for piece in pieces) for pieces in chats]
        texts = ["".join(pieces) for pieces, plain in zip(chats, is_plain, strict=True) if plain]
        encodings = iter(self._stock.encode_batch(texts))
        return [
            _scored(pieces, (encoding := next(encodings)).ids, encoding.offsets) if plain else self._unmasked(pieces)
            for pieces, plain in zip(chats, is_plain, strict=True)
        ]

    def _unmasked(self, pieces: Sequence[str]) -> Tokens:
        backend, real_ids = self._aliased
        pieces = [self.special.sub(lambda match: self._alias + match[0], each).replace(_MASK, "") for each in pieces]
        encoding = backend.encode("".join(pieces))
        return _scored(pieces, [real_ids.get(token, token) for token in encoding.ids], encoding.offsets)

    @cached_property
    def _stock(self) -> Tokenizer:
        return _bare(self._tokenizer.backend_tokenizer)

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        """The tokenizer, and the real id of each alias."""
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
    """A copy that adds and cuts nothing, and whose offsets keep their spaces."""
    definition = json.loads(backend.to_str()) | dict.fromkeys(("truncation", "padding", "post_processor"))
    return Tokenizer.from_str(json.dumps(definition))


def _scored(pieces: Sequence[str], ids: list[int], offsets: list[tuple[int, int]]) -> Tokens:
    scored, bounds = [False] * len(ids), list(accumulate(map(len, pieces)))
    for start, end in zip(bounds[::2], bounds[1::2], strict=False):
        first, last = bisect_right(offsets, start, key=itemgetter(1)), bisect_left(offsets, end, key=itemgetter(0))
        scored[first:last] = [True] * (last - first)
    return Tokens(ids, scored)

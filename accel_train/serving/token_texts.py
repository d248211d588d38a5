"""Spells single tokens for `logprobs`, and finds where each stands in a text."""

import re
from codecs import getincrementaldecoder
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

from accel_train.data.tokens.encoding import Encoder
from accel_train.data.tokens.token_bytes import TokenBytes


class Placed(NamedTuple):
    """Holds where a token begins in a text, and how the text spells it."""

    offset: int
    name: str
    may_grow: bool = False
    """The text ends here and lacks some of the token's spaces, which a longer text may have."""


class TokenTexts:
    """Gives each token's bytes, as they are in the middle of a text. A token may hold only a part of a character."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder, self._backend, self._special = encoder, encoder.backend, frozenset(encoder.special_ids)
        self._token_bytes = TokenBytes(encoder.backend)
        self.bytes_of = cache(self._bytes)

    def name(self, token: int) -> str:
        return _name(self.bytes_of(token))

    def text(self, tokens: list[int]) -> str:
        return self._backend.decode(tokens, skip_special_tokens=False)

    def unframed(self, tokens: Sequence[int], text: str) -> slice:
        """Returns the part of a text's tokens that lies between the special tokens that were added at its ends.

        A text may spell such a token too, parsed or not, so one was added only if the tokens spell it more often.
        """

        def is_added(token: int) -> bool:
            if token not in self._special or self._encoder.text([token]):  # the unknown token stands for text
                return False
            spelled, own = b"".join(map(self.bytes_of, tokens[start:end])), _bare(self.bytes_of(token))
            return _bare(spelled).count(own) > _bare(text.encode()).count(own)

        start, end = 0, len(tokens)
        while start < end and is_added(tokens[start]):
            start += 1
        while start < end and is_added(tokens[end - 1]):
            end -= 1
        return slice(start, end)

    def placed(self, tokens: Iterable[int], text: str) -> Iterator[Placed]:
        """Finds each token in `text`, whose spaces and case may differ from theirs, and which may lack special ones."""
        decoder, cursor = getincrementaldecoder("utf-8")("replace"), 0
        for token in tokens:
            own = self.bytes_of(token)
            if not b"\x80" <= own < b"\xc0":  # so any character that was begun is broken
                cursor = min(cursor + len(decoder.decode(b"", final=True)), len(text))
            piece = decoder.decode(own)
            if text.startswith(piece, cursor):
                yield Placed(cursor, _name(own))
                cursor += len(piece)
            elif token in self._special or not (found := _any_case(piece.strip()).search(text, cursor)):
                yield Placed(cursor, _name(own))
            else:
                start, cursor = cursor + len(text[cursor : found.start()].rstrip()), found.end()
                is_whole = piece.encode() == own
                yield Placed(start, text[start:cursor] if is_whole else _name(own.lstrip()), cursor == len(text))

    def _bytes(self, token: int) -> bytes:
        if token in self._special:
            return (self._backend.id_to_token(token) or "").encode()
        return self._token_bytes.within_text(token)


def _name(token: bytes) -> str:
    """Returns a token's text or, as OpenAI does for a part of a character, `bytes:\\xe2\\x80`."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _bare(text: bytes) -> bytes:
    """Drops the spaces and the case, which a tokenizer may change."""
    return b"".join(text.split()).lower()


def _any_case(text: str) -> re.Pattern[str]:
    return re.compile(re.escape(text), re.IGNORECASE)

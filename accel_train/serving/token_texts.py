"""Spells single tokens for `logprobs`, and finds where each stands in a text."""

import re
from codecs import getincrementaldecoder
from collections.abc import Iterable, Iterator
from functools import cache

from transformers.convert_slow_tokenizer import bytes_to_unicode

from accel_train.data.tokens.encoding import Encoder

_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class TokenTexts:
    """Gives each token's bytes, as they are in the middle of a text. A token may hold only a part of a character."""

    def __init__(self, encoder: Encoder) -> None:
        self._encoder = encoder
        self._special = frozenset(encoder.special_ids)
        self.bytes_of = cache(self._bytes)

    def is_special(self, token: int) -> bool:
        return token in self._special

    def name(self, token: int) -> str:
        """Returns the token's text or, as OpenAI does for a part of a character, `bytes:\\xe2\\x80`."""
        try:
            return self.bytes_of(token).decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self.bytes_of(token))

    def text(self, tokens: list[int]) -> str:
        return self._encoder.backend.decode(tokens, skip_special_tokens=False)

    def offsets(self, tokens: Iterable[int], text: str) -> Iterator[int]:
        """Yields where each token begins in `text`, from which a task may have dropped spaces and special tokens."""
        decoder, cursor = getincrementaldecoder("utf-8")("replace"), 0
        for token in tokens:
            if not b"\x80" <= self.bytes_of(token) < b"\xc0":  # so any character that was begun is broken
                cursor += len(decoder.decode(b"", final=True))
            piece = decoder.decode(self.bytes_of(token))
            start = cursor
            if text.startswith(piece, cursor):
                cursor += len(piece)
            elif not self.is_special(token) and (found := text.find(piece.strip(), cursor)) >= 0:
                start, cursor = found, found + len(piece.strip())
            yield min(start, len(text))

    def _bytes(self, token: int) -> bytes:
        backend = self._encoder.backend
        spelling = backend.id_to_token(token) or ""  # an output layer may have more rows than there are tokens
        if self.is_special(token):
            return spelling.encode()
        if suffix := getattr(backend.model, "end_of_word_suffix", None):
            return spelling.replace(suffix, " ").encode()
        word = self._encoder.ids("a")
        text = self.text([*word, token]).removeprefix(self.text(word))
        if "\ufffd" not in text or "\ufffd" in spelling:
            return text.encode()
        byte = _BYTE_TOKEN.fullmatch(spelling)
        return bytes.fromhex(byte[1]) if byte else bytes(_BYTES[character] for character in spelling)

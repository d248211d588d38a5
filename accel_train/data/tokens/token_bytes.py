"""Decodes single tokens to bytes, since a token may hold only a part of a character."""

import re

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF = {symbol: bytes([byte]) for byte, symbol in bytes_to_unicode().items()}


class TokenBytes:
    """Reads both ways of spelling a byte: GPT-2's symbol for each, and SentencePiece's `<0xE6>`."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend, self._added = backend, backend.get_added_tokens_decoder()
        self._word = backend.encode("a", add_special_tokens=False).ids[-1:]
        self.is_byte_level: bool = backend.decoder is not None and backend.decoder.decode(["Ã©"]) == "é"

    def of_symbols(self, symbols: str) -> bytes:
        """Returns the bytes that an entry of the vocabulary spells."""
        if self.is_byte_level:
            return b"".join(_BYTE_OF.get(symbol) or symbol.encode() for symbol in symbols)
        byte = _BYTE_TOKEN.fullmatch(symbols)
        return bytes.fromhex(byte[1]) if byte else symbols.encode()

    def after(self, previous: int | None, token: int) -> bytes:
        """Returns the bytes that a token adds to the text. Whether it adds a space may depend on the one before."""
        if previous is not None:
            return self._added_to(self._word if self._fragment(previous) else [previous], token)
        own = self._added_to(self._word, token)
        return own if self._backend.decode([token], False).startswith(" ") else own.removeprefix(b" ")

    def within_text(self, token: int) -> bytes:
        """Returns a token's bytes in the middle of any text, with the space that it marks before or after it."""
        if suffix := getattr(self._backend.model, "end_of_word_suffix", None):
            symbols = self._backend.id_to_token(token) or ""  # an output layer may have more rows than there are tokens
            return self.of_symbols(symbols.replace(suffix, " "))
        return self._added_to(self._word, token)

    def _added_to(self, context: list[int], token: int) -> bytes:
        if fragment := self._fragment(token):
            return fragment
        before, both, alone = (self._backend.decode(ids, False) for ids in (context, [*context, token], [token]))
        return (both.removeprefix(before) if both.startswith(before) else alone).encode()

    def _fragment(self, token: int) -> bytes | None:
        """Returns the bytes of a token that the tokenizer cannot decode alone."""
        if "\ufffd" not in self._backend.decode([token], False):
            return None
        symbols = self._backend.id_to_token(token) or ""
        if token in self._added and not _BYTE_TOKEN.fullmatch(symbols):
            return symbols.encode()
        return None if "\ufffd" in symbols else self.of_symbols(symbols)

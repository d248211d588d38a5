"""Counts the UTF-8 bytes that tokens stand for, which makes the losses of different tokenizers comparable."""

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel_train.data.hashing import Ints
from accel_train.data.tokens.token_bytes import TokenBytes

_UNSPACED = "\u0e00-\u0e7f\u2e80-\u30ff\u3400-\u9fff\uff00-\uffef"  # Thai, Chinese and Japanese
_JOINS_LEFT = re.compile(rf"[-.,;:!?%)\]}}'\u2019\u201d/_{_UNSPACED}]")
_JOINS_RIGHT = re.compile(rf"[-$#@(\[{{'\"\u2018\u2019\u201c/_{_UNSPACED}]")


class _Spelling(NamedTuple):
    """Two tokens have a space between them, beyond their own sizes, where both allow one."""

    is_text: bool
    size: int
    space_before: bool
    space_after: bool


class ByteCounter:
    """Reads each token's spelling when it first meets it, so a large vocabulary costs nothing.

    A tokenizer that drops spaces, such as WordPiece, is taken to have had them where prose does.
    """

    def __init__(self, tokenizer: Any) -> None:
        backend = self._backend = tokenizer.backend_tokenizer
        self._added, self._special = backend.get_added_tokens_decoder(), set(tokenizer.all_special_ids)
        self._special |= {number for number, token in self._added.items() if token.special}
        self._bytes = TokenBytes(backend)
        self._space = "Ġ" if self._bytes.is_byte_level else "▁"
        self._prefix = getattr(backend.model, "continuing_subword_prefix", None) or ""
        self._suffix = getattr(backend.model, "end_of_word_suffix", None) or ""
        probe = "".join(tokenizer.tokenize("a a")).replace(self._space, " ")
        self._drops_spaces, self._adds_first_space = " " not in probe, probe.startswith(" ")
        self._spelling = cache(self._spell)

    def count(self, previous: Ints, tokens: Ints) -> tuple[Ints, NDArray[np.bool_]]:
        """Returns the bytes that each token adds after its previous one, and whether it is text: not special."""
        distinct, places = np.unique(np.concatenate([previous, tokens]), return_inverse=True)
        table = np.array(list(map(self._spelling, distinct.tolist())), np.int64).reshape(-1, len(_Spelling._fields))
        (*_, space_after), (is_text, size, space_before, _) = (table[each].T for each in np.split(places, 2))
        return size + space_after * space_before, is_text == 1

    def _spell(self, token: int) -> _Spelling:
        piece = self._backend.id_to_token(token)
        if piece is None or token in self._special:
            return _Spelling(False, 0, False, False)
        if token in self._added:
            bare = piece if self._bytes.is_byte_level else piece.replace(self._space, " ")
            size = len(bare.encode())
        else:
            bare = piece.removeprefix(self._prefix).removesuffix(self._suffix).replace(self._space, " ")
            size = len(self._bytes.of_symbols(bare))
        if self._drops_spaces:
            begins_word = not (self._prefix and piece.startswith(self._prefix))
            ends_word = piece.endswith(self._suffix) or token in self._added
            joins_left, joins_right = _JOINS_LEFT.match(bare), _JOINS_RIGHT.match(bare[-1:])
            return _Spelling(True, size, begins_word and not joins_left, ends_word and not joins_right)
        optional = self._adds_first_space and bare.startswith(" ")  # at a text's start it is the tokenizer's own
        return _Spelling(True, size - optional, optional, True)

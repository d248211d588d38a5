"""Cuts a long text into pieces whose tokens, end to end, are the whole text's.

A tokenizer takes about a hundred bytes for each byte of a text, and one core.
"""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from tokenizers import Tokenizer

PIECE_CHARACTERS = 1 << 16
MAX_UNCUT_CHARACTERS = 1 << 22
_CONTEXT = 128
"""This many characters on each side of a cut are checked. No normalizer, added token or word rule looks farther."""
_UP_TO_A_SPACE = re.compile(r".*\S(?= )", re.DOTALL)


class Piece(NamedTuple):
    """A piece is `text[start:end]`. Its first `lead` tokens belong to the piece before, and are to be dropped.

    They are there so that what a tokenizer does to a text's start, such as adding a space, is dropped with them.
    """

    start: int
    end: int
    lead: int


class UnsplittableText(Exception):
    """A text has over `MAX_UNCUT_CHARACTERS` in a row with no safe cut."""


class TextSplitter:
    """Finds the places at which a text can be cut without changing one tokenizer's ids."""

    def __init__(self, backend: Tokenizer) -> None:
        self._backend = backend

    def pieces(self, text: str) -> Iterator[Piece]:
        start, lead, at = 0, 0, PIECE_CHARACTERS + _CONTEXT
        while at + 3 * _CONTEXT <= len(text):
            if at - start > MAX_UNCUT_CHARACTERS:
                raise UnsplittableText
            cut = next((each for each in self._barriers(text, at) if self._holds(text, each)), None)
            if cut is None:
                at += 2 * _CONTEXT
            else:
                yield Piece(start, cut, lead)
                start, lead, at = cut - _CONTEXT, len(self._ids(text[cut - _CONTEXT : cut])), cut + PIECE_CHARACTERS
        yield Piece(start, len(text), lead)

    def _barriers(self, text: str, at: int) -> Iterator[int]:
        """Yields places soon after `at` that no token spans: between words, or symbols that no entry has together."""
        window = self._backend.encode(text[at - _CONTEXT : at + 3 * _CONTEXT], add_special_tokens=False)
        tokens, words = window.tokens, window.word_ids
        for before, (_, end) in enumerate(window.offsets[:-1]):
            if not _CONTEXT <= end < 3 * _CONTEXT:
                continue
            cut = at - _CONTEXT + end
            if text[cut - 1].isspace() or text[cut - 1 : cut + 1].isnumeric():
                continue  # how a run of spaces or digits is split may depend on its far end
            if words[before] != words[before + 1] or self._never_joined(tokens[before], tokens[before + 1]):
                yield cut

    def _holds(self, text: str, cut: int) -> bool:
        """Tells whether what follows the cut leaves the tokens before it alone, and is the same from several starts."""
        rests = set()
        for start in range(cut - _CONTEXT, cut - _CONTEXT + 3):
            left, both = self._ids(text[start:cut]), self._ids(text[start : cut + _CONTEXT])
            if both[: len(left)] != left:
                return False
            rests.add(tuple(both[len(left) :]))
        return len(rests) == 1

    def _never_joined(self, left: str, right: str) -> bool:
        return self._neighbours is not None and left[-1:] + right[:1] not in self._neighbours

    @cached_property
    def _neighbours(self) -> set[str] | None:
        """Gives the pairs of symbols within the vocabulary's entries; None if the model needs its words whole."""
        model = json.loads(self._backend.to_str())["model"]
        if model["type"] == "BPE" and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"]):
            entries = list(model["vocab"])
        elif model["type"] == "Unigram" and not model["byte_fallback"]:
            entries, scores = zip(*model["vocab"], strict=True)  # type: ignore[assignment]
            # Ties are broken by a sum over the word so far. Only SentencePiece's short floats add without rounding.
            if (np.array(scores, np.float32) != np.array(scores)).any():
                return None
        else:
            return None
        return {entry[at : at + 2] for entry in entries for at in range(len(entry) - 1)}

    def _ids(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids


def passages(value: object) -> Iterator[str]:
    """Yields the texts in a record's value, however deep. A long one comes in pieces, cut before a space if any."""
    if isinstance(value, list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from passages(each)
    elif isinstance(value, str):
        start = 0
        while len(value) - start > PIECE_CHARACTERS:
            words = _UP_TO_A_SPACE.match(value, start, start + PIECE_CHARACTERS)
            end = words.end() if words else start + PIECE_CHARACTERS
            yield value[start:end]
            start = end
        yield value[start:]

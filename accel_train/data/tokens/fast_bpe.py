"""Tokenises with gigatoken, where it is installed and is seen to give the tokenizer's own ids.

It is tens of times as fast on byte-level BPE. But it knows a later Unicode, and so splits some words elsewhere.
"""

import json
import random
import re
import unicodedata
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer

from accel_train.data.ragged import Ragged

RELOAD_CHARACTERS = 1 << 28
"""Its cache of words has no limit, so it is loaded anew after this many."""
_SPOT_CHECKS, _SPOT_CHARACTERS = 4, 500
_UNTRIED, _ALIKE, _UNLIKE = range(3)
_PARTS = [*"'\"sA1!.-_/é日\t\r\n\x1c\x85\xa0\u3000", " ", " ", "  ", "\r\n", "'ll", "'T", "the", "The", "2345", "..."]
_SURROUNDINGS = "a{0}'s 1{0}23 {0}!\n\n{0}The{0}he  {0}  A{0}B"
"""A tokenizer splits this in another way for a letter of each case, a digit, a space and any other character."""


class FastBpe:
    """Checks made-up texts at the start, each character when it first occurs, and a sample of every batch."""

    def __init__(self, backend: Tokenizer, definition: dict[str, Any]) -> None:
        self._backend, self._definition = backend, json.dumps(definition | {"added_tokens": []})
        added = (re.escape(each["content"]) for each in definition["added_tokens"])
        self._added, self._composes = re.compile("|".join(added) or "(?!)"), definition["normalizer"] is not None
        self._characters = np.full(0x110000, _UNTRIED, np.uint8)
        self._load()

    @classmethod
    def of(cls, backend: Tokenizer) -> Self | None:
        """Returns None unless it can stand in for `backend`."""
        if find_spec("gigatoken") is None:
            return None
        definition = json.loads(backend.to_str())
        model, is_plain = definition["model"], definition["normalizer"] in (None, {"type": "NFC"})
        if model["type"] != "BPE" or model["byte_fallback"] or model["dropout"] or not is_plain:
            return None
        try:
            fast = cls(backend, definition)
        except (RuntimeError, ValueError):  # a kind that it does not know
            return None
        draw = random.Random(0)
        probes = ["".join(draw.choices(_PARTS, k=number % 40)) for number in range(1000)]
        probes += [_SURROUNDINGS.format(chr(code)) for code in range(128)]
        return fast if all(fast._agree([each for each in probes if not fast._added.search(each)])) else None

    def encode(self, texts: list[str]) -> Ragged | None:
        """Returns None if it has been found to differ, and is not to be used again."""
        doubtful = self._doubtful(texts)
        sample = [texts[at] for at in range(0, len(texts), 1 + len(texts) // _SPOT_CHECKS) if at not in doubtful]
        if not all(self._agree([text[:_SPOT_CHARACTERS] for text in sample])):
            return None
        if self._done > RELOAD_CHARACTERS:
            self._load()
        self._done += sum(map(len, texts))
        own = self._backend.encode_batch_fast([texts[at] for at in doubtful], add_special_tokens=False)
        return self._ids(texts).with_rows({at: each.ids for at, each in zip(doubtful, own, strict=True)})

    def _load(self) -> None:
        import gigatoken

        self._fast, self._done = gigatoken.Tokenizer.from_json(self._definition), 0

    def _ids(self, texts: Sequence[str]) -> Ragged:
        if not texts:
            return Ragged.of([])
        layout = self._fast.encode_batch(list(texts)).layout
        return Ragged(np.asarray(layout.content.data, np.int64), np.diff(layout.offsets.data).astype(np.int64))

    def _agree(self, texts: Sequence[str]) -> list[bool]:
        own = self._backend.encode_batch_fast(texts, add_special_tokens=False)
        return [each.ids == ids for each, ids in zip(own, self._ids(texts).tolist(), strict=True)]

    def _doubtful(self, texts: list[str]) -> set[int]:
        """Returns which texts have an added token, a character that the two treat differently, or one to compose."""
        found = set()
        if self._added.search("\0".join(texts)):
            found = {at for at, text in enumerate(texts) if self._added.search(text)}
        wide = [at for at, text in enumerate(texts) if not text.isascii()]
        if self._composes:
            found |= {at for at in wide if not unicodedata.is_normalized("NFC", texts[at])}
        codes = np.frombuffer("".join(texts[at] for at in wide).encode("utf-32-le"), np.uint32)
        new = [chr(code) for code in np.unique(codes[self._characters[codes] == _UNTRIED]).tolist()]
        for character, agrees in zip(new, self._agree(list(map(_SURROUNDINGS.format, new))), strict=True):
            self._characters[ord(character)] = _ALIKE if agrees and unicodedata.category(character) != "Cn" else _UNLIKE
        ends, unlike = np.cumsum([len(texts[at]) for at in wide]), np.flatnonzero(self._characters[codes] == _UNLIKE)
        return found | {wide[each] for each in np.unique(np.searchsorted(ends, unlike, side="right")).tolist()}

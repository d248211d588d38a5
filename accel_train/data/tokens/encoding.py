"""Turns records' text and prompts into token ids. It adds no special tokens, since framing is the task's job."""

import json
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import chain, islice, pairwise
from operator import itemgetter, ne
from typing import Any, NamedTuple, cast

import numpy as np
from tokenizers import Encoding, Tokenizer
from tokenizers.models import Unigram

from accel_train.data.ragged import Ragged
from accel_train.data.records import BadRecord, Record, Value
from accel_train.data.tokens import long_texts
from accel_train.data.tokens.building import encode_lock_released
from accel_train.data.tokens.fast_bpe import FastBpe
from accel_train.errors import UserError
from accel_train.files import fingerprint

FAST_AFTER_CHARACTERS = 1 << 20
"""Less text does not repay the second that a faster tokenizer takes to load and to check."""
_UNSPELLABLE = "\uffff"
_PIECES_AT_ONCE = 32


class Frame(NamedTuple):
    """A frame is the special tokens that a tokenizer puts around one text, or around and between two."""

    gaps: list[list[int]]
    """These stand before the first text, and after each."""
    gap_types: list[list[int]]
    text_types: list[int]

    @property
    def size(self) -> int:
        """Gives the number of special tokens."""
        return sum(map(len, self.gaps))

    @property
    def markers(self) -> set[int]:
        return set(chain.from_iterable(self.gaps))

    def around(self, *texts: Ragged) -> Ragged:
        """Returns a `Ragged` with the special tokens around each row of one `Ragged` of ids, or of two."""
        return _interleaved(self.gaps, texts)

    def token_types(self, *texts: Ragged) -> Ragged:
        """Returns a `Ragged` with the type id of each token that `around` gives."""
        return _interleaved(
            self.gap_types, [each.like(kind) for each, kind in zip(texts, self.text_types, strict=True)]
        )


class Encoder:
    """Tokenises texts of any length without a frame, and reads special tokens in them only if it is asked to."""

    def __init__(self, tokenizer: Any, *, parse_special_tokens: bool) -> None:
        self._tokenizer, self._parse_special_tokens = tokenizer, parse_special_tokens
        self.vocab_size, self._characters = len(tokenizer), 0

    @cached_property
    def key(self) -> str:
        """Gives a key that changes whenever the ids could."""
        return fingerprint([self._definition, self._parse_special_tokens])

    def column(
        self, records: Sequence[Record], name: str, prefix: str = "", markers: Collection[int] | None = None
    ) -> Ragged:
        """Returns the ids of one column, whose values are texts or lists of ids.

        `markers` are the tokens that the task puts around each, by default the tokenizer's frame. A value that has
        them at its ends already loses them there.
        """
        markers = self._markers if markers is None else markers
        values = [record.values.get(name, "") for record in records]
        if prefix:
            values = [self._after(prefix, *each, markers) for each in zip(values, records, strict=True)]
        if set(map(type, values)) == {str} and max(map(len, cast(list[str], values))) <= long_texts.PIECE_CHARACTERS:
            return self._all_unframed(self._short_texts(cast(list[str], values)), markers)
        texts = [value if isinstance(value, str) else "" for value in values]
        rows = [array("i") for _ in records]  # 32 bits, since one record may hold a hundred million
        for row, encoding, lead in self._in_pieces(texts, records, self.backend.encode_batch_fast):
            rows[row].fromlist(encoding.ids[lead:])
        for ids, value, record in zip(rows, values, records, strict=True):
            if isinstance(value, list):
                ids.fromlist(self._checked(value, record))
            _keep(ids, *self._inside(ids, markers))
        return _ragged(rows)

    def words(self, records: Sequence[Record], name: str, markers: Collection[int] = ()) -> tuple[Ragged, Ragged]:
        """Returns the ids of one column of text, and for each whether it begins a word."""
        texts = [record.values[name] for record in records]
        rows, starts = [array("i") for _ in records], [bytearray() for _ in records]
        for row, encoding, lead in self._in_pieces(cast(list[str], texts), records, self.backend.encode_batch):
            rows[row].fromlist(encoding.ids[lead:])
            words = [-1, *encoding.word_ids]
            starts[row].extend(map(ne, words[lead:], words[lead + 1 :]))
        for own, flags in zip(rows, starts, strict=True):
            inside = self._inside(own, markers)
            _keep(own, *inside)
            _keep(flags, *inside)
        ids = _ragged(rows)
        return ids, Ragged(np.frombuffer(b"".join(starts), bool), ids.lengths)

    def unframed(self, ids: list[int], markers: Collection[int]) -> list[int]:
        """Returns the ids without any of `markers` at either end, nor the padding or spaces beyond those."""
        start, end = self._inside(ids, markers)
        return ids if end - start == len(ids) else ids[start:end]

    def ids(self, text: str) -> list[int]:
        """Returns the ids of one text, with no special tokens around it."""
        return self.backend.encode(text, add_special_tokens=False).ids

    def opening(self, value: Any, tokens: int) -> list[str]:
        """Returns the start of a record's text, as it was typed, cut after each of its first tokens."""
        text = self.text(value)[: 50 * tokens]
        ends = sorted({end for _, end in self.backend.encode(text, add_special_tokens=False).offsets[:tokens]})
        return [text[start:end] for start, end in pairwise([0, *ends])]

    def text(self, value: Any) -> str:
        """Returns a record's value, or a list of generated ids, as text."""
        if not isinstance(value, list):
            return str(value)
        if value and isinstance(value[0], dict):
            return json.dumps(value, ensure_ascii=False)
        if value and isinstance(value[0], str):
            return " ".join(value)
        shown = [token for token in value if token not in self._unwritten]
        return self._tokenizer.decode(shown, clean_up_tokenization_spaces=False)

    def frame(self, texts: int = 1) -> Frame:
        """Returns the `Frame` for one text or for a pair.

        It is read from a probe, since tokenizers describe their templates in different ways.
        """
        probe: Encoding = self.backend.encode("a", "a" if texts == 2 else None)
        frame, current = Frame([[]], [[]], []), None
        for token, kind, text in zip(probe.ids, probe.type_ids, probe.sequence_ids, strict=True):
            if text is None:
                frame.gaps[-1].append(token)
                frame.gap_types[-1].append(kind)
            elif text != current:
                current = text
                frame.gaps.append([])
                frame.gap_types.append([])
                frame.text_types.append(kind)
        return frame

    @cached_property
    def special_ids(self) -> list[int]:
        flagged = (each["id"] for each in json.loads(self._definition)["added_tokens"] if each["special"])
        return sorted({*self._tokenizer.all_special_ids, *flagged})

    @cached_property
    def unspaced_ids(self) -> list[int]:
        """Lists the tokens that begin with no space. Each is decoded after a word, as a text's first may lose it."""
        backend, word = self.backend, self.ids("a")
        texts = backend.decode_batch([[*word, token] for token in range(backend.get_vocab_size())], False)
        spaced = backend.decode(word, False) + " "
        return [token for token, text in enumerate(texts) if not text.startswith(spaced)]

    @cached_property
    def unparsed(self) -> list[str]:
        """Lists the special tokens that a text cannot hold unless they are parsed."""
        tokens = self._tokenizer.convert_ids_to_tokens(sorted(self._unwritten))
        spellings = [token.removeprefix("▁") for token in tokens]  # mT5's sentinels begin with a space
        return [each for each in spellings if each and self._unwritten.isdisjoint(self.ids(each))]

    @cached_property
    def _markers(self) -> set[int]:
        return self.frame().markers

    @cached_property
    def _is_filler(self) -> Callable[[int], bool]:
        padding = self._tokenizer.pad_token_id
        return cache(lambda token: token == padding or not self.backend.decode([token], False).strip())

    @cached_property
    def _unwritten(self) -> set[int]:
        """Gives the special ids, but for the unknown token: dropping that would hide that a word is missing."""
        return set(self.special_ids) - ({self._tokenizer.unk_token_id} - {self._tokenizer.eos_token_id})

    @cached_property
    def _definition(self) -> str:
        return self._tokenizer.backend_tokenizer.to_str()

    @cached_property
    def backend(self) -> Tokenizer:
        definition = json.loads(self._definition) | {"truncation": None, "padding": None}
        if not self._parse_special_tokens:
            _hide_special_tokens(definition, self._tokenizer.unk_token, self._tokenizer.eos_token)
        backend = Tokenizer.from_str(json.dumps(definition))
        restore_scores(backend, definition)
        backend.encode_special_tokens = not self._parse_special_tokens
        return backend

    @cached_property
    def _fast(self) -> FastBpe | None:
        return FastBpe.of(self.backend)

    @cached_property
    def _splitter(self) -> long_texts.TextSplitter:
        return long_texts.TextSplitter(self.backend)

    def _short_texts(self, texts: list[str]) -> Ragged:
        self._characters += sum(map(len, texts))
        if self._characters > FAST_AFTER_CHARACTERS and self._fast:
            if (ids := self._fast.encode(texts)) is not None:
                return ids
            self._fast = None
        rows = [each.ids for each in _batch(self.backend.encode_batch_fast, texts)]
        lengths = np.fromiter(map(len, rows), np.int64, len(rows))
        return Ragged(np.fromiter(chain.from_iterable(rows), np.int64, lengths.sum()), lengths)

    def _all_unframed(self, ids: Ragged, markers: Collection[int]) -> Ragged:
        """Looks only at the rows that hold a marker, which few do."""
        places = np.flatnonzero(np.isin(ids.values, list(markers), kind="sort"))
        rows = np.unique(np.searchsorted(ids.starts, places, side="right") - 1).tolist()
        own = ((row, ids.values[ids.starts[row] : ids.starts[row] + ids.lengths[row]].tolist()) for row in rows)
        return ids.with_rows({row: self.unframed(each, markers) for row, each in own})

    def _inside(self, ids: Sequence[int], markers: Collection[int]) -> tuple[int, int]:
        """Returns where the ids between the markers at their two ends start and end."""
        end = len(ids) - self._margin(reversed(ids), markers)
        return min(self._margin(ids, markers), end), end

    def _margin(self, ids: Iterable[int], markers: Collection[int]) -> int:
        margin = 0
        for count, token in enumerate(ids, 1):
            if token in markers:
                margin = count
            elif not self._is_filler(token):
                break
        return margin

    def _after(self, prefix: str, value: Any, record: Record, markers: Collection[int]) -> Value:
        """Puts the prefix before a value. It must not come between the start of a frame and the text."""
        if isinstance(value, list):
            return self.ids(prefix.rstrip()) + self.unframed(self._checked(value, record), markers)
        for marker in markers if self._parse_special_tokens else ():
            value = value.removeprefix(self.backend.id_to_token(marker))
        return prefix + value

    def _in_pieces(
        self, texts: Sequence[str], records: Sequence[Record], encode: Callable[..., list[Encoding]]
    ) -> Iterator[tuple[int, Encoding, int]]:
        """Yields, for each piece of each text, the text's index, the encoding, and how many first tokens to drop."""
        pieces = ((row, piece) for row, text in enumerate(texts) for piece in self._pieces(text, records[row]))
        while batch := list(islice(pieces, len(texts) + _PIECES_AT_ONCE)):
            encodings = _batch(encode, [texts[row][piece.start : piece.end] for row, piece in batch])
            yield from ((row, each, piece.lead) for (row, piece), each in zip(batch, encodings, strict=True))

    def _pieces(self, text: str, record: Record) -> Iterator[long_texts.Piece]:
        try:
            yield from self._splitter.pieces(text)
        except long_texts.UnsplittableText:
            raise BadRecord(
                f"this record has over {long_texts.MAX_UNCUT_CHARACTERS:,} characters in a row that the tokenizer must "
                "take at once, which would need gigabytes",
                "Break it into words, or several records",
                record.place,
            ) from None

    def _checked(self, ids: list[int], record: Record) -> list[int]:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            raise UserError(
                f"{record.place}: token id {max(ids) if min(ids) >= 0 else min(ids)} is outside the vocabulary of "
                f"{self.vocab_size:,}. Give the model.name whose tokenizer made these ids."
            )
        return ids


class PromptTokens(NamedTuple):
    """These are the token ids of a prompt."""

    ids: list[int]
    owes_space: bool
    """This tells whether the text's last space is left for the next token to begin with."""


def encode_prompt(backend: Tokenizer, text: str) -> PromptTokens:
    """Returns the tokens of a prompt as training had them, which is with more text to follow.

    On its own, a text that ends in whitespace ends in tokens that hardly occur within one. Most tokenizers join a space
    to the word after it, and GPT-2's makes one token of two line breaks only when no word follows.
    """

    def ids(text: str) -> list[int]:
        return backend.encode(text, add_special_tokens=False).ids

    if not text[-1:].isspace():
        return PromptTokens(ids(text), owes_space=False)
    owes_space = text.endswith(" ") and ids(text) != ids(text[:-1])
    end, continued = len(text) - owes_space, backend.encode(text + "A", add_special_tokens=False)
    offsets = continued.offsets
    kept = bisect_right(offsets, end, key=itemgetter(1))
    return PromptTokens(continued.ids[:kept] if kept and offsets[kept - 1][1] == end else ids(text[:end]), owes_space)


def restore_scores(backend: Tokenizer, definition: dict[str, Any]) -> None:
    """Mends a Unigram tokenizer that was made from JSON, as one is by unpickling.

    The library's parser is off in some scores' last bit, which could break a tie such as 00|0 or 0|00.
    """
    if (model := definition["model"])["type"] == "Unigram":
        backend.model = Unigram(list(map(tuple, model["vocab"])), model["unk_id"], model["byte_fallback"])


def _hide_special_tokens(definition: dict[str, Any], unknown: str | None, end: str | None) -> None:
    """Leaves no way for text to spell a special token, but for `<unk>`, which corpora use as a word."""
    specials = {each["content"]: each for each in definition["added_tokens"] if each["special"]}
    if unknown and unknown in specials and unknown != end and "unk" in unknown.lower():  # not `<|endoftext|>`
        specials.pop(unknown)["special"] = False
    if definition["model"]["type"] == "Unigram":  # it would still match them, as pieces of its own vocabulary
        for piece in definition["model"]["vocab"]:
            if piece[0] in specials and piece[0] != unknown:
                specials[piece[0]]["content"] = piece[0] = _UNSPELLABLE + piece[0]


def _batch(encode: Callable[..., list[Encoding]], texts: list[str]) -> list[Encoding]:
    with encode_lock_released():
        return encode(texts, add_special_tokens=False)


def _keep(row: "array[int] | bytearray", start: int, end: int) -> None:
    """Cuts the row in place, since it may be huge."""
    del row[end:]
    del row[:start]


def _ragged(rows: Sequence["array[int]"]) -> Ragged:
    """Joins rows into a ragged array. One huge row is not copied, nor widened."""
    values = np.frombuffer(rows[0] if len(rows) == 1 else b"".join(rows), np.int32)
    wide = len(values) <= long_texts.MAX_UNCUT_CHARACTERS
    return Ragged(values.astype(np.int64) if wide else values, np.fromiter(map(len, rows), np.int64, len(rows)))


def _interleaved(gaps: list[list[int]], texts: Sequence[Ragged]) -> Ragged:
    return Ragged.joined(gaps[0], *(part for pair in zip(texts, gaps[1:], strict=True) for part in pair))

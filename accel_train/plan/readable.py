"""Turns an example's token ids back into text that a person can read, in which what is scored is marked."""

import codecs
import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from rich.text import Text

from accel_train.console import printable
from accel_train.data.tokens.token_bytes import TokenBytes
from accel_train.models.kinds import NO_LABEL, ModelKind
from accel_train.models.spec import ModelSpec

_SCORED = "bold green"
_MISLEADING = re.compile("[⟦⟧\u2028-\u202e\u2066-\u2069]")
"""These are the marks themselves, and the characters that break a line or reorder it around them."""


class _Piece(NamedTuple):
    """A piece is some whole characters that the model reads, and its target there if that is something else."""

    text: str
    is_scored: bool
    target: str | None = None
    is_special: bool = False


class ReadableText:
    """Shows the examples of one model."""

    def __init__(self, spec: ModelSpec) -> None:
        self._kind, self._config, self._size = spec.kind, spec.config, len(spec.tokenizer)
        self._special = set(spec.tokenizer.all_special_ids) - {spec.tokenizer.unk_token_id}
        self._bytes = TokenBytes(spec.tokenizer.backend_tokenizer)

    def legend(self) -> str:
        if self._kind in (ModelKind.MASKED, ModelKind.TAGGER):
            return "What is scored stands between ⟦ and ⟧. At ⟦a→b⟧ the model reads a, and is to give b."
        if self._kind is ModelKind.EMBEDDER:
            return "Each text is embedded whole. A pair's score, if it has one, stands between ⟦ and ⟧."
        return "What is scored stands between ⟦ and ⟧."

    def example(self, example: dict[str, Any], score: float | None = None) -> Text:
        """Takes an example as the stock model does, and the `score` of the pair that it ends, if there is one."""
        ids, labels = example["input_ids"], example.get("labels")
        if self._kind is ModelKind.SEQ2SEQ:
            return self._answered(ids, _decoded(b"".join(self._spelled(example["labels"]))))
        if self._kind is ModelKind.CLASSIFIER or score is not None:
            return self._answered(ids, self._classes(labels) if score is None else self._name(score))
        pieces = list(self._pieces(ids, labels or [NO_LABEL] * len(ids)))
        return Text().join(_marked(_as_words(pieces) if self._kind is ModelKind.TAGGER else pieces))

    def _answered(self, ids: Sequence[int], answer: str) -> Text:
        """Shows an input, and below it the target of the whole."""
        text = _decoded(b"".join(self._spelled(ids)))
        return Text.assemble(_safe(text), "\n→ ", (f"⟦{_safe(answer)}⟧", _SCORED))

    def _pieces(self, ids: Sequence[int], labels: Sequence[Any]) -> Iterator[_Piece]:
        """Cuts the text as it was before any masking, and never within a character."""
        truth = [label if self._is_token(label) else token for token, label in zip(ids, labels, strict=True)]
        meant = self._spelled(truth)
        read = [
            own if token == truth[at] else self._bytes.after(truth[at - 1] if at else None, token)
            for at, (token, own) in enumerate(zip(ids, meant, strict=True))
        ]
        for span in _characters(meant):
            given = [label for label in labels[span] if not _is_unlabelled(label)]
            names = [self._name(label) for label in given if not self._is_token(label)]
            text, original = (_decoded(b"".join(each[span])) for each in (read, meant))
            if truth[span] == ids[span]:
                yield _Piece(text, bool(given), " ".join(names) or None, ids[span.start] in self._special)
            else:  # a mask is spaced as the word that it hides
                space, word = _unspaced(original)
                yield _Piece(space + _unspaced(text)[1], True, word)

    def _spelled(self, ids: Sequence[int]) -> list[bytes]:
        return [self._bytes.after(previous, token) for previous, token in zip([None, *ids], ids, strict=False)]

    def _is_token(self, label: Any) -> bool:
        """Tells whether a label is a token. A task's own loss may have any numbers for targets."""
        return not self._kind.has_labels and isinstance(label, int) and 0 <= label < self._size

    def _name(self, label: Any) -> str:
        if isinstance(label, list):
            return " ".join(map(self._name, label))
        if isinstance(label, float):
            return f"{label:.6g}"
        return self._config.id2label.get(label, str(label)) if self._kind.has_labels else str(label)

    def _classes(self, labels: Any) -> str:
        if self._config.problem_type == "multi_label_classification" and set(labels) <= {0, 1}:
            return ", ".join(self._name(number) for number, flag in enumerate(labels) if flag)
        return self._name(labels)


def _characters(tokens: Sequence[bytes]) -> Iterator[slice]:
    """Yields the shortest runs of tokens that end where a character does."""
    decoder, start = codecs.getincrementaldecoder("utf-8")("replace"), 0
    for end, token in enumerate(tokens, 1):
        decoder.decode(token)
        if end == len(tokens) or not decoder.getstate()[0]:
            yield slice(start, end)
            start = end


def _as_words(pieces: Sequence[_Piece]) -> list[_Piece]:
    """Joins to a tagged token the rest of its word."""
    words: list[_Piece] = []
    for piece in pieces:
        if words and words[-1].is_scored and not (piece.is_scored or piece.is_special or piece.text[:1].isspace()):
            words[-1] = words[-1]._replace(text=words[-1].text + piece.text)
        else:
            words.append(piece)
    return words


def _marked(pieces: Sequence[_Piece]) -> Iterator[Text]:
    has_targets = any(piece.target is not None for piece in pieces)

    def inside(text: str) -> str:
        return _safe(text).replace("→", r"\u2192") if has_targets else _safe(text)

    for (is_scored, is_itself), run in groupby(pieces, lambda piece: (piece.is_scored, piece.target is None)):
        if is_itself:
            text = "".join(piece.text for piece in run)
            yield Text(f"⟦{inside(text)}⟧", _SCORED) if is_scored else Text(_safe(text))
            continue
        for text, _, target, _ in run:
            space, read = _unspaced(text)
            yield Text.assemble(space, (f"⟦{inside(read)}→{inside(target or '')}⟧", _SCORED))


def _unspaced(text: str) -> tuple[str, str]:
    """Parts a word from the space before it, if it has one."""
    return (" ", text[1:]) if text.startswith(" ") and text.strip() else ("", text)


def _is_unlabelled(label: Any) -> bool:
    return all(map(_is_unlabelled, label)) if isinstance(label, list) else label == NO_LABEL


def _decoded(text: bytes) -> str:
    """Spells out the bytes of a character that a mask or the end of a block has cut."""
    return text.decode(errors="backslashreplace")


def _safe(text: str) -> str:
    return _MISLEADING.sub(lambda match: ascii(match[0])[1:-1], printable(text))

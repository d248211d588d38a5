"""Defines the columns that embeddings learn from: two texts that belong together, with negatives or with a score."""

import reprlib
from collections.abc import Mapping
from typing import Any

from accel_train.data.labels import as_number
from accel_train.data.reading.lists import read_list
from accel_train.data.records import BadRecord, Column, Value

_MOST_NUMBERED = 32


def texts_of(values: Mapping[str, Any]) -> list[str]:
    """Returns a record's anchor, then its positive if it has one, then its negatives."""
    negatives = (text for name, own in values.items() if name.startswith("negative") for text in own)
    return [*(values[name] for name in ("anchor", "positive") if name in values), *negatives]


def _read_texts(value: Any, _: Mapping[str, Value]) -> list[str]:
    texts = read_list(value) if isinstance(value, str) else value
    if isinstance(value, str) and not (texts is not None and all(isinstance(each, str) for each in texts)):
        texts = [value]
    if not isinstance(texts, list) or not all(isinstance(each, str) and each.strip() for each in texts):
        raise BadRecord(f"{reprlib.repr(value)} is empty, or is no text")
    return texts


def _read_text(value: Any, earlier: Mapping[str, Value]) -> str:
    texts = _read_texts([value] if isinstance(value, str) else value, earlier)
    if len(texts) != 1:
        raise BadRecord(f"there are {len(texts)} texts", "Give each a record of its own")
    return texts[0]


def _read_score(value: Any, earlier: Mapping[str, Value]) -> str:
    if (score := as_number(int(value) if isinstance(value, bool) else str(value).strip())) is None:
        raise BadRecord(f"the score {reprlib.repr(value)} is no number")
    if len(texts_of(earlier)) > 2:
        raise BadRecord("a score is of two texts, and there are negatives too", "Remove one or the other")
    return repr(score)


TEXT_PAIRS = (
    Column("anchor", ("query", "question", "sentence1", "text1", "source", "text"), read=_read_text),
    Column("positive", ("pos", "answer", "passage", "document", "sentence2", "text2", "target"), read=_read_text),
    Column("negative", ("negatives", "neg", "hard_negative", "hard_negatives"), required=False, read=_read_texts),
    *(Column(f"negative_{number + 1}", required=False, read=_read_texts) for number in range(_MOST_NUMBERED)),
    Column("score", ("similarity", "similarity_score", "label"), required=False, read=_read_score, all_or_none=True),
)

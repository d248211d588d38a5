"""Defines the columns that embeddings learn from: two texts that belong together, with negatives or with a score."""

import reprlib
from collections.abc import Mapping
from typing import Any

from accel_train.config.settings import ReadingSettings
from accel_train.data.corpus import Corpus
from accel_train.data.labels import as_number
from accel_train.data.reading.fields import FieldMap
from accel_train.data.reading.lists import read_list
from accel_train.data.reading.reader import first_rows
from accel_train.data.records import BadRecord, Column, Value

_MOST_NUMBERED = 100
_ROWS_REVIEWED = 1000
_TOP_OF_A_SCALE = 10
_SCORES = ("similarity", "similarity_score", "relatedness_score", "relevance", "is_duplicate", "label", "labels")


def texts_of(values: Mapping[str, Any]) -> list[str]:
    """Returns a record's anchor, then its positive if it has one, then its negatives."""
    negatives = (text for name, own in values.items() if name.startswith("negative") for text in own)
    return [*(values[name] for name in ("anchor", "positive") if name in values), *negatives]


def find_doubt(corpus: Corpus, settings: ReadingSettings) -> str | None:
    """Describes a column of scores that would teach nothing or the wrong order, or one that would be passed over."""
    for number, source in enumerate(corpus.sources("train")):
        fields, records = FieldMap(TEXT_PAIRS, settings), corpus.records("train", number)
        rows, keys = first_rows(source.files[0], fields, settings, _ROWS_REVIEWED)
        values = {key: {as_number(row.get(key)) for row in rows} for key in keys if not fields.ignores(key)}
        if not (path := fields.find(TEXT_PAIRS[-1], keys)):
            if key := next((key for key, own in values.items() if _are_scores(own)), None):
                return (
                    f"{source.name}: every pair would be taken for a match, though the column {key!r} may say which "
                    f"are. Add data.score_field={key} to read it, or data.ignore_columns={key}."
                )
        elif not settings.score_field and (fields.label_names or values.get(path[0]) == {0, 1, 2}):
            return (
                f"{source.name}: the column {path[0]!r} holds classes, which need not say how alike two texts are. "
                f"If higher means more alike, add data.score_field={path[0]}; or else keep only the pairs that match."
            )
        elif not settings.score_field and _are_counts(values.get(path[0], set())):
            return (
                f"{source.name}: the column {path[0]!r} may count votes, which do not say how alike two texts are. "
                f"If every pair is a match, add data.ignore_columns={path[0]}; or else add data.score_field={path[0]}."
            )
        elif (first := next(records, None)) and all(
            each.values.get("score") == first.values.get("score") for each in records
        ):
            return (
                f"{source.name}: all the pairs have one score, so there is no order to learn. "
                f"If they all match, add data.ignore_columns={path[0]}."
            )
    return None


def _are_scores(values: set[float | None]) -> bool:
    return values == {0, 1} or (None not in values and len(values) > 1 and any(each and each % 1 for each in values))


def _are_counts(values: set[float | None]) -> bool:
    numbers = [each for each in values if each is not None]
    return not any(each % 1 for each in numbers) and max(numbers, default=0) > _TOP_OF_A_SCALE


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
    Column("anchor", ("query", "question", "sentence1", "text1", "text", "source"), read=_read_text),
    Column("positive", ("pos", "answer", "passage", "document", "sentence2", "text2", "target"), read=_read_text),
    Column("negative", ("negatives", "neg", "hard_negative", "hard_negatives"), required=False, read=_read_texts),
    *(Column(f"negative_{number}", required=False, read=_read_texts) for number in range(_MOST_NUMBERED + 1)),
    Column("score", _SCORES, required=False, read=_read_score, all_or_none=True),
)

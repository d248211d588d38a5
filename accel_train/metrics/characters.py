"""Metrics that compare characters, and so need no notion of a word."""

import numpy as np
from sacrebleu.metrics import CHRF

from accel_train.metrics.base import TextMetric


class Chrf(TextMetric):
    """chrF (Popović 2015) over the whole set, as sacreBLEU computes it, from 0 to 1."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        return {"chrf": CHRF().corpus_score(predictions, [references]).score / 100}


class CharacterErrorRate(TextMetric):
    """All the edits needed, over all the references' characters. Outputs that are far too long take it above 1."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        edits = sum(map(edit_distance, predictions, references))
        return {"cer": edits / max(1, sum(map(len, references)))}


def edit_distance(first: str, second: str) -> int:
    """The fewest insertions, deletions and substitutions that turn one into the other."""
    codes = np.fromiter(map(ord, second), dtype=np.int32)
    columns = np.arange(len(second) + 1)
    row = columns.copy()  # the distance from what has been read of `first` to each prefix of `second`
    for character in first:
        row[1:] = np.minimum(row[1:] + 1, row[:-1] + (codes != ord(character)))
        row[0] += 1
        row = np.minimum.accumulate(row - columns) + columns  # insertions, which chain along the row
    return int(row[-1])

"""ROUGE (Lin 2004) for any script."""

import functools
import unicodedata
from statistics import fmean

from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

from accel_train.metrics.base import TextMetric
from accel_train.metrics.text import first_words, sentence_lines, words

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
PARTS = {"": "fmeasure", "_precision": "precision", "_recall": "recall"}


class _Tokenizer:
    """Gives `rouge_score` the words that its own tokenizer drops: all those beyond a-z and 0-9."""

    def __init__(self) -> None:
        self._english = functools.cache(DefaultTokenizer(use_stemmer=True).tokenize)

    def tokenize(self, text: str) -> list[str]:
        found = words(unicodedata.normalize("NFC", text).lower())
        return [token for word in found for token in (self._english(word) if word.isascii() else [word])]


class Rouge(TextMetric):
    """ROUGE-1, -2, -L and -Lsum: the mean over examples of each one's F1, precision and recall.

    `max_words` cuts both sides to that many words. English words get Porter's stemmer.
    """

    def _compute(self, predictions: list[str], references: list[str], max_words: int | None = None) -> dict[str, float]:
        def prepared(text: str) -> str:
            lines = sentence_lines(text)
            return lines if max_words is None else first_words(lines, max_words)

        scorer = RougeScorer(KINDS, tokenizer=_Tokenizer())
        scores = [
            scorer.score(target=prepared(reference), prediction=prepared(prediction))
            for prediction, reference in zip(predictions, references, strict=True)
        ]
        return {
            kind + suffix: fmean(getattr(score[kind], part) for score in scores)
            for kind in KINDS
            for suffix, part in PARTS.items()
        }

"""ROUGE (Lin 2004) for any script. It finds words and sentences with no dictionary or model to download."""

import functools
import unicodedata
from itertools import islice
from statistics import fmean

import regex
from rouge_score.rouge_scorer import RougeScorer
from rouge_score.tokenizers import DefaultTokenizer

_KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_PARTS = {"": "fmeasure", "_precision": "precision", "_recall": "recall"}

# A letter of a script that puts no spaces between words. It counts as a word, as is usual in ROUGE for these.
_UNSPACED = r"[\p{L}&&[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]]"
_SPACED = rf"[[\p{{L}}\p{{Nd}}]--{_UNSPACED}]"
# Marks stay with their letter: Hindi's vowels are marks, and without them its words fall apart.
_WORD = regex.compile(rf"{_UNSPACED}\p{{M}}*|(?:{_SPACED}\p{{M}}*)+", regex.VERSION1)
_WRITTEN_WORD = regex.compile(rf"{_UNSPACED}[\p{{M}}\p{{P}}]*|[\S--{_UNSPACED}]+", regex.VERSION1)
_SENTENCE_END = regex.compile(
    r"""
    (?: (?<! \b (?: \p{Latin} | \p{Lu} | (?i: mrs? | ms | dr | prof | st | vs ) ) ) \.  # not an initial or a title
      | [!?।॥؟]
    ) ["'\p{Pe}\p{Pf}]* (?=\s)
    | [。！？]+ [\p{Pe}\p{Pf}]*
    """,
    regex.VERBOSE,
)


def rouge_scores(outputs: list[str], references: list[str], max_words: int | None) -> dict[str, float]:
    """Returns the mean over examples of each kind's F1, precision and recall. English words get Porter's stemmer."""

    def prepared(text: str) -> str:
        lines = sentence_lines(text)
        return lines if max_words is None else first_words(lines, max_words)

    scorer = RougeScorer(_KINDS, tokenizer=_Tokenizer())
    scores = [
        scorer.score(target=prepared(reference), prediction=prepared(output))
        for output, reference in zip(outputs, references, strict=True)
    ]
    return {
        kind + suffix: fmean(getattr(score[kind], part) for score in scores)
        for kind in _KINDS
        for suffix, part in _PARTS.items()
    }


def words(text: str) -> list[str]:
    """Returns the runs of letters and digits."""
    return _WORD.findall(text)


def first_words(text: str, count: int) -> str:
    """Returns `text` up to the end of its first `count` words. Here spaces separate words, so `didn't` is one."""
    beyond = next(islice(_WRITTEN_WORD.finditer(text), count, None), None)
    return text[: beyond.start()].rstrip() if beyond else text


def sentence_lines(text: str) -> str:
    """Returns `text` with one sentence a line. A text of several lines is taken to be in that form already."""
    return text if "\n" in text.strip() else _SENTENCE_END.sub("\\g<0>\n", text)


class _Tokenizer:
    """Gives `rouge_score` the words that its own tokenizer drops: all those beyond a-z and 0-9."""

    def __init__(self) -> None:
        self._english = functools.cache(DefaultTokenizer(use_stemmer=True).tokenize)

    def tokenize(self, text: str) -> list[str]:
        found = words(unicodedata.normalize("NFC", text).lower())
        return [token for word in found for token in (self._english(word) if word.isascii() else [word])]

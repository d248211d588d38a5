"""Words and sentences in any script, with no dictionary or model to download."""

from itertools import islice

import regex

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


def words(text: str) -> list[str]:
    """The runs of letters and digits."""
    return _WORD.findall(text)


def first_words(text: str, count: int) -> str:
    """`text` up to the end of its first `count` words. Here spaces part words, so `didn't` is one."""
    beyond = next(islice(_WRITTEN_WORD.finditer(text), count, None), None)
    return text[: beyond.start()].rstrip() if beyond else text


def sentence_lines(text: str) -> str:
    """`text` with one sentence a line. A text that has several lines is taken to be in that form already."""
    return text if "\n" in text.strip() else _SENTENCE_END.sub("\\g<0>\n", text)

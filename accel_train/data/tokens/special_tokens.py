"""Finds special tokens that a data set uses as such, and that would be learned as plain text."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

from accel_train.data.corpus import SPLITS, Corpus
from accel_train.data.records import Record
from accel_train.data.tokens.encoding import Encoder
from accel_train.data.tokens.long_texts import passages
from accel_train.errors import UserError

_RECORDS = 1000
"""This many records at the start of each source are looked at."""
_FEWEST_SEPARATORS = 5


def refuse_spelled_tokens(tokenizer: Any, corpus: Corpus) -> None:
    """Stops at a source whose special tokens are too regular to be strays."""
    encoder = Encoder(tokenizer, parse_special_tokens=False)

    def find() -> str | None:
        special = any_of(encoder.unparsed)
        sources = ((split, source) for split in SPLITS for source in range(len(corpus.names(split))))
        found = (_regular_use(corpus.first_records(*each, _RECORDS), special) for each in sources)
        return next(filter(None, found), None)

    if use := corpus.remembered(["spelled", encoder.key, *map(corpus.key, SPLITS)], find):
        raise _refusal(use)


def refuse_spelled_setting(encoder: Encoder, key: str, text: str) -> None:
    """Stops at a special token in a setting whose text goes into every example."""
    if text and (token := any_of(encoder.unparsed).search(text)):
        raise _refusal(f"{key} holds the special token {token[0]}")


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that matches the longest of these that stands at a place."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")


def _refusal(use: str) -> UserError:
    return UserError(
        f"{use}. It would be spelled out as plain text. Add tokenizer.parse_special_tokens=true to read it as the "
        "special token, or tokenizer.parse_special_tokens=never if it is meant as text."
    )


def _regular_use(records: Iterable[Record], special: re.Pattern[str]) -> str | None:
    """Says so if most records hold a special token, or if one stands on lines of its own between documents."""
    total, holding, separators = 0, list[tuple[str, str]](), Counter[str]()
    for record in records:
        total += 1
        texts = [text for text in passages(record.values) if special.search(text)]
        if texts:
            holding.append((record.place, special.findall(texts[0])[0]))
        separators.update(
            line for text in texts for line in map(str.strip, text.split("\n")) if special.fullmatch(line)
        )
    if len(holding) > max(1, total / 2):
        place, token = holding[0]
        return f"{place}: {token} is a special token, and {len(holding):,} of the first {total:,} records hold one"
    for token, count in separators.most_common(1):
        if count >= max(_FEWEST_SEPARATORS, total / 100):
            return f"{holding[0][0]}: {token} is a special token, and stands alone on {count:,} lines from here on"
    return None

"""Scores a model's calls to tools against those that it should have made."""

import math
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from accel_train.data.chat.calls import CallFormat
from accel_train.metrics.scorers import Scorer

_TEXTS_REMEMBERED = 1 << 17


class _Calls(NamedTuple):
    """These are the calls in one text. Calls that are made together have no order."""

    names: Counter[str]
    whole: Counter[Hashable]
    has_malformed: bool


def call_scorer(call_format: CallFormat) -> Scorer:
    """Returns a scorer of texts that hold calls in this format. A share of no turns is NaN.

    `call_name_accuracy` is the share of the turns that want calls in which the right functions are called, and
    `call_accuracy` the share in which the arguments are right too. `no_call_accuracy` is the share of the other turns
    in which no call is made or tried.
    """

    @lru_cache(_TEXTS_REMEMBERED)  # an interval scores the same rows again
    def calls_in(text: str) -> _Calls:
        content, calls, unfinished = call_format.read(text.strip())
        names, whole = Counter(name for name, _ in calls), Counter(map(_comparable, calls))
        return _Calls(names, whole, call_format.opens(content + unfinished))

    @lru_cache(_TEXTS_REMEMBERED)
    def judged(output: str, reference: str) -> tuple[bool, bool, bool]:
        """Tells whether calls are wanted, whether the functions are right, and whether all is."""
        made, wanted = calls_in(output), calls_in(reference)
        is_sound = wanted.has_malformed or not made.has_malformed
        return bool(wanted.names), is_sound and made.names == wanted.names, is_sound and made.whole == wanted.whole

    def score(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        turns = [judged(*pair) for pair in zip(outputs, references, strict=True)]
        scores = {
            "call_accuracy": _share([is_right for wants, _, is_right in turns if wants]),
            "call_name_accuracy": _share([is_named for wants, is_named, _ in turns if wants]),
            "no_call_accuracy": _share([is_right for wants, _, is_right in turns if not wants]),
        }
        return scores if turns else {}

    return score


def _share(flags: Sequence[bool]) -> float:
    return sum(flags) / len(flags) if flags else math.nan


def _comparable(value: Any) -> Hashable:
    """Returns a key that is equal for equal JSON values: 1 is 1.0, but is neither true nor "1"."""
    if isinstance(value, dict):
        return frozenset((key, _comparable(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return tuple(map(_comparable, value))
    return (bool, value) if isinstance(value, bool) else value

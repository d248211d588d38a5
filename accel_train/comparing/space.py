"""Reads the values that a sweep is to try, and orders their combinations."""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import count, product
from typing import NamedTuple

from accel_train.errors import UserError

_NUMBER = r"-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER})\.\.({_NUMBER})")
_PIECE = re.compile(r"""(?<![^,\[ :])(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
"""A piece is a quoted text where a value can begin, or else one character."""
_DRAWS_FOR_EACH_TRIAL = 100

Combination = dict[str, str]


class _Range(NamedTuple):
    low: float
    high: float
    is_whole: bool

    def at(self, share: float) -> str:
        """A range over a power of ten or more is spread evenly in the logarithm, as suits a learning rate."""
        low, high = self.low, self.high + self.is_whole
        value = low * (high / low) ** share if 0 < 10 * low <= self.high else low + share * (high - low)
        if self.is_whole:
            return str(math.floor(value))
        digits = 3 + max(0, math.floor(math.log10(max(abs(low), abs(high)) / (high - low))))
        return repr(min(max(float(f"{value:.{digits}g}"), low), high))


def combinations(tried: Sequence[str], trials: int | None) -> list[Combination]:
    """Returns every combination or, given a number of `trials`, that many. More trials only add to the list."""
    space = _space(tried)
    lists = {key: values for key, values in space.items() if isinstance(values, list)}
    if len(lists) == len(space) and (trials or math.inf) >= math.prod(map(len, lists.values())):
        return _grid(lists)
    if trials is None:
        raise UserError(f"--try {min(space.keys() - lists)} has a range. Say how many to draw, as in --trials 10.")
    drawn: list[Combination] = []
    for number in range(1, _DRAWS_FOR_EACH_TRIAL * trials):
        shares = zip(sorted(space), (_halton(number, base) for base in _primes()), strict=False)
        values = {key: _drawn(space[key], share) for key, share in shares}
        if len(drawn) < trials and values not in drawn:
            drawn.append({key: values[key] for key in space})
    return drawn


def _space(tried: Sequence[str]) -> dict[str, list[str] | _Range]:
    listed: dict[str, list[str]] = {}
    for word in tried:
        key, equals, text = word.partition("=")
        if not (key and equals and all(values := _split(text))):
            raise UserError(f"--try {word} lacks a value. Write KEY=A,B,C with no spaces, or KEY=LOW..HIGH.")
        listed[key] = list(dict.fromkeys([*listed.get(key, []), *values]))
    return {key: _range(key, values) or values for key, values in listed.items()}


def _split(text: str) -> list[str]:
    """Splits at the commas that are in no brackets or quotes."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in "[{") - (piece in "]}")
        if piece == "," and not depth:
            values.append("")
        else:
            values[-1] += piece
    values = [value.strip() for value in values]
    return [value[1:-1] if len(value) > 1 and _PIECE.fullmatch(value) else value for value in values]


def _range(key: str, values: list[str]) -> _Range | None:
    if not (match := next(filter(None, map(_RANGE.fullmatch, values)), None)):
        return None
    low, high = map(float, match.groups())
    if len(values) > 1 or low >= high:
        raise UserError(f"--try {key}={','.join(values)} is no range. Write one alone, from low to high: 1e-5..1e-3.")
    return _Range(low, high, is_whole=all(end.lstrip("-").isdigit() for end in match.groups()) and high > 1)


def _grid(lists: dict[str, list[str]]) -> list[Combination]:
    """The middle values come first. A grid is centred on a good guess, and only a good trial gets others dropped."""

    def distance(combination: Combination) -> float:
        return sum(abs((lists[key].index(value) + 0.5) / len(lists[key]) - 0.5) for key, value in combination.items())

    every = (dict(zip(lists, values, strict=True)) for values in product(*lists.values()))
    return sorted(every, key=lambda combination: round(distance(combination), 9))


def _drawn(values: list[str] | _Range, share: float) -> str:
    return values[int(share * len(values))] if isinstance(values, list) else values.at(share)


def _halton(number: int, base: int) -> float:
    """Returns a term of a sequence that fills (0, 1) evenly, however early it is cut off."""
    return (number % base + _halton(number // base, base)) / base if number else 0.0


def _primes() -> Iterator[int]:
    return (number for number in count(2) if all(number % each for each in range(2, number)))

import math

import pytest

from accel_train.comparing.space import combinations
from accel_train.errors import UserError


def values(word, trials=None):
    return [each["key"] for each in combinations([word], trials)]


def test_a_grid_has_every_combination_once_and_begins_in_its_middle():
    grid = combinations(["a=1,2", "b=x,y", "a=2,3"], None)
    assert sorted((each["a"], each["b"]) for each in grid) == [(a, b) for a in "123" for b in "xy"]
    assert [each["a"] for each in grid[:2]] == ["2", "2"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[q,v],[q,k,v]", ["[q,v]", "[q,k,v]"]),
        ('"a, b",it\'s', ["a, b", "it's"]),
        ('{"a": "]", "b": 1},null', ['{"a": "]", "b": 1}', "null"]),
        ("../a.txt,1..2.txt", ["../a.txt", "1..2.txt"]),
    ],
)
def test_a_value_may_hold_commas(text, expected):
    assert values(f"key={text}") == expected


def test_a_range_is_covered_evenly_and_more_trials_keep_the_first():
    rates = values("key=1e-6..1e-2", 7)
    assert sorted(math.log10(float(each)) for each in rates) == pytest.approx(
        [-5.5, -5, -4.5, -4, -3.5, -3, -2.5], 1e-3
    )
    assert values("key=1e-6..1e-2", 3) == rates[:3]
    assert values("key=0..1", 3) == ["0.5", "0.25", "0.75"]
    assert sorted(values("key=2..4", 10)) == ["2", "3", "4"]
    assert len(set(values("key=0.999..0.9999", 8))) == 8


@pytest.mark.parametrize("word", ["key", "key=", "key=1,,2", "key=1,", "key=1..2", "key=3..2", "key=1..2,5"])
def test_what_names_no_values_is_refused(word):
    with pytest.raises(UserError, match="--try key"):
        combinations([word], None)

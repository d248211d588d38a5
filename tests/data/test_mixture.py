from fractions import Fraction
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_run, assert_trains_as_plain_pytorch, cli, preview, refusal, train, write_lines

from accel_train.config.resolving import resolve
from accel_train.data.mixture import apportion
from accel_train.data.reading.sources import short_names
from accel_train.data.sampler import Sampler, StageShape

BASE = resolve(["recipe=bert_mlm", "data.train=corpus"]).settings


def order(sizes, stages, steps=None, epochs=None):
    shapes = [StageShape(share, sum(sizes), batch, sizes, weights) for share, batch, weights in stages]
    return Sampler(BASE.replacing(train={"steps": steps, "epochs": epochs}), shapes)


def sources_of(indices, sizes):
    return np.searchsorted(np.cumsum(sizes), np.asarray(indices) % sum(sizes), side="right")


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8).filter(any))
def test_shares_never_fall_and_are_exact_where_they_can_be(weights):
    shares = np.array([apportion(count, list(map(Fraction, weights))) for count in range(sum(weights) + 1)])
    assert (np.sort(np.diff(shares, axis=0)) == [0] * (len(weights) - 1) + [1]).all()
    assert shares[-1].tolist() == weights
    assert np.abs(shares - np.outer(range(len(shares)), weights) / sum(weights)).max() <= 1.5


WEIGHTS = st.lists(st.sampled_from([0, 0.1, 1, 3]), min_size=3, max_size=3).filter(any) | st.just([])


@given(st.lists(st.integers(1, 12), min_size=3, max_size=3), WEIGHTS, WEIGHTS, st.integers(1, 9), st.integers(0, 6))
def test_each_source_goes_on_through_whole_passes_across_stages_and_seeks(sizes, first, second, batch, after):
    planned = order(sizes, [(0.4, batch, first), (None, 5, second)], steps=6)
    drawn = np.concatenate([step.indices for step in planned.steps()])
    assert len(set(drawn)) == len(drawn)  # no example twice in one pass
    for source, size in enumerate(sizes):
        passes = drawn[sources_of(drawn, sizes) == source] // sum(sizes)
        assert (passes == np.arange(len(passes)) // size).all()
        assert planned.passes[source] == len(passes) / size
    seeking, unbroken = planned.steps(after), islice(planned.steps(), after, None)
    assert [step.indices.tolist() for step in seeking] == [step.indices.tolist() for step in unbroken]


def test_an_epoch_is_as_many_examples_as_the_sources_in_use_hold():
    assert order([30, 10], [(None, 4, [1, 1])], epochs=3).passes == [2, 6]
    assert order([30, 10], [(None, 4, [])], epochs=3).passes == [3, 3]
    assert order([30, 10], [(None, 4, [0, 1])], epochs=3).passes == [0, 3]


def test_a_late_step_of_huge_sources_has_its_shares_spread_through_it():
    sizes = [10**9, 10**7]
    step = next(order(sizes, [(None, 8, [0.75, 0.25])], steps=10**9).steps(10**9 - 1))
    assert sources_of(step.indices, sizes).tolist() == [0, 0, 1, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        (["data/wiki.jsonl.gz", "s3://bucket/books/", "web/**/*.txt"], ["wiki", "books", "web"]),
        (["en/dev.tsv", "fr/dev.tsv", "fr/test.tsv"], ["en-dev", "fr-dev", "test"]),
        (["hf://datasets/wikimedia/wikipedia:20231101.en", "a.txt", "a.csv"], ["wikipedia-20231101-en", "a-2", "a-3"]),
        (["https://me:pw@one/dev.txt?sig=a/b", "https://token@two/dev.txt"], ["one-dev", "two-dev"]),
        (["https://host:8080/my notes.csv?to=a@b&next=https://c/d", "s3://key:a/b@books"], ["my-notes", "books"]),
    ],
)
def test_sources_get_short_and_distinct_names(entries, names):
    assert short_names(entries) == names


@pytest.mark.parametrize(
    ("key", "value", "clue"),
    [
        ("data.weights", "1", "which has 2"),
        ("data.weights", "0,0", "more than 0"),
        ("data.weights", "1,-1", "greater than or equal to 0"),
        ("stages.long.data.weights", "1,2,3", "which has 2"),
    ],
)
def test_wrong_weights_are_refused_before_the_sources_are_looked_for(key, value, clue):
    message = refusal("train", recipe="bert_mlm", **{"data.train": "gone,also-gone", key: value})
    assert f"{key}={value}" in message
    assert clue in message


@pytest.fixture
def mixture(job):
    """mixture(name): `job`'s records as a large and a small source, mixed 1 to 1."""

    def settings(name):
        given = job(name)
        rows, suffix = given["data.train"].read_text().split("\n"), given["data.train"].suffix
        large, small = write_lines(f"large{suffix}", rows[:36]), write_lines(f"small{suffix}", rows[36:])
        return given | {"data.train": f"{large},{small}", "data.weights": "1,1"}

    return settings


@pytest.mark.parametrize("name", ["bert", "summaries", "t5", "labels"])
def test_a_mixture_trains_as_plain_pytorch_on_its_preview(mixture, name):
    settings = mixture(name) | {"train.micro_batch_size": 4}
    assert_trains_as_plain_pytorch(train("run", settings), settings)


def test_a_stage_changes_the_shares_and_a_resumed_run_is_the_same(mixture):
    settings = mixture("t5") | {"train.batch_size": 8, "train.steps": 4}
    del settings["stages"], settings["data.weights"]
    settings |= {"stages.a.share": 0.5, "stages.a.data.weights": "3,1", "stages.b.data.weights": "1,3"}
    small = preview(mixture("t5") | {"data.train": "small.tsv", "data.weights": None})
    assert [int(example in small) for example in preview(settings)] == [0, 0, 1, 0] * 4 + [1, 0, 1, 1] * 4
    whole = train("whole", settings)
    assert "small.tsv: 4 records; 25.0%, then 75.0% of the examples; 4 passes" in whole.messages
    train("broken", settings | {"train.stop_after": 1})
    assert_same_run(train("broken", settings), whole)


def test_masks_are_fresh_in_each_pass_over_a_source(mixture):
    write_lines("one.txt", ["the value of a class is the name of the object that it is bound to"])
    settings = mixture("bert") | {"data.train": "large.txt,one.txt", "data.weights": "0,1", "train.steps": 6}
    assert len({tuple(example["labels"]) for example in preview(settings)}) > 3


def test_the_plan_warns_of_a_source_that_is_repeated(mixture):
    messages = cli("prepare", **mixture("t5") | {"train.steps": 200, "train.batch_size": 8}).stderr
    assert "200 passes over small.tsv" in messages
    assert "passes over large.tsv" not in messages


def test_a_source_left_with_nothing_is_refused(mixture):
    assert "large.tsv is left with no training example" in refusal(
        "prepare", **mixture("t5"), **{"data.max_records": 1}
    )


def test_each_validation_source_has_the_loss_that_it_has_alone(mixture):
    settings = mixture("bert")
    run = train("run", settings | {"data.validation": settings["data.train"], "eval.generate_examples": 40})
    losses, labels = [], []
    for name in ("large", "small"):
        alone = cli("eval", "run", **{"data.validation": f"{name}.txt", "eval.generate_examples": 0}).stdout
        losses.append(run.values(f"eval/{name}/loss")[-1])
        assert f'"eval/loss": {losses[-1]}' in alone
        own = {"data.train": f"{name}.txt", "data.weights": None, "train.steps": None, "train.epochs": 1}
        labels.append(sum(label != -100 for example in preview(settings | own) for label in example["labels"]))
    assert run.values("eval/loss")[-1] == pytest.approx(np.average(losses, weights=labels))


def test_held_out_records_are_scored_by_source_and_weigh_by_their_number(mixture):
    settings = mixture("t5") | {"data.weights": None, "data.validation_fraction": 0.5}
    settings |= {"data.source_field": 1, "data.target_field": 2, "data.group_field": 3}
    for name, source, count in [("large", "the value", 60), ("small", "a class", 20)]:
        write_lines(f"{name}.tsv", [f"{source}\tthe name\t{number}" for number in range(count)])
    whole, sampled = train("whole", settings), train("sampled", settings | {"eval.max_examples": 2})
    large, small, both = (whole.values(f"eval/{name}loss")[-1] for name in ("large/", "small/", ""))
    assert abs(both - large) < abs(both - small)
    assert sampled.values("eval/loss")[-1] == pytest.approx(both)

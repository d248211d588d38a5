import shutil
from collections import Counter
from pathlib import Path

import pytest
from support import cli, json_lines, refusal, train, write_lines

from accel_train.config.resolving import resolve
from accel_train.data.corpus import find_corpus

SIZES = {"usual": 900, "some": 85, "rare": 12, "lone": 1}


def split(*files, **settings):
    words = [f"{key}={value}" for key, value in {"data.train": ",".join(files), **settings}.items()]
    corpus = find_corpus(resolve(["recipe=text_classification", *words]).settings)
    return [[tuple(each.values.values()) for each in corpus.records(name)] for name in ("train", "validation")]


def rows(salt=""):
    return [{"text": f"{salt} {label} {n}", "label": label} for label, size in SIZES.items() for n in range(size)]


@pytest.mark.parametrize("salt", "abc")
def test_each_class_gets_its_share_and_keeps_its_only_record(salt):
    every = rows(salt)
    trained, held = split(write_lines("a.jsonl", every[::2]), write_lines("b.jsonl", every[1::2]))
    assert Counter(label for _, label in held) == {"usual": 18, "some": 2, "rare": 1}
    assert sorted(trained + held) == sorted(tuple(each.values()) for each in every)
    assert sorted(held) == sorted(split(write_lines("c.jsonl", every[::-1]))[1])


@pytest.mark.parametrize("deduplicate", [False, True])
def test_copies_stay_on_one_side(deduplicate):
    file = write_lines("a.jsonl", 3 * rows())
    split(file, **{"data.deduplicate": deduplicate, "data.stratify": False})  # which shares the cache
    trained, held = split(file, **{"data.deduplicate": deduplicate})
    assert held
    assert not set(trained) & set(held)
    assert len(trained + held) == sum(SIZES.values()) * (1 if deduplicate else 3)


def test_an_oversampled_class_still_gets_a_record():
    every = rows()
    held = split(write_lines("a.jsonl", every + 4 * [each for each in every if each["label"] == "rare"]))[1]
    assert Counter(label for _, label in held)["rare"] == 5


def test_scores_are_held_out_as_one_class():
    scored = [{"text": f"Text {n}", "label": n / 7} for n in range(500)]
    assert len(split(write_lines("a.jsonl", scored))[1]) == 10


def test_an_unstratified_run_keeps_its_split_through_resumes_and_branches(job):
    settings = job("labels") | {"data.validation_fraction": 0.3}
    train("run", settings | {"data.stratify": False, "train.stop_after": 1})
    assert "data.stratify was" in refusal("train", "data.stratify=true", **settings, output_dir="run")
    train("run", settings | {"train.stop_after": 2})
    train("branch", settings | {"resume": "run/checkpoints/step-000002"})
    assert train("run", settings).facts["status"] == "finished"
    train("new", settings)
    for name in ("run", "branch", "new"):
        cli("eval", name, "eval.baselines=false", "--predictions", f"{name}.jsonl")
    old, branch, new = (
        [row["place"] for row in json_lines(Path(f"{n}.jsonl").read_text())] for n in ("run", "branch", "new")
    )
    assert old == branch != new


@pytest.mark.parametrize("stratify", [False, True])
def test_a_branch_resumes_when_its_parents_checkpoints_are_gone(job, stratify):
    settings = job("labels") | {"data.validation_fraction": 0.3, "schedule.name": "wsd", "train.steps": 5}
    train("run", settings | {"data.stratify": stratify})
    longer = settings | {"resume": "run", "train.steps": 10}
    train("branch", longer | {"train.stop_after": 7})
    shutil.rmtree("run/checkpoints")
    facts = train("branch", longer).facts
    assert (facts["status"], "data.stratify" in facts["identity"]) == ("finished", stratify)

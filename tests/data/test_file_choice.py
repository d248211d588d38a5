"""A run with a budget prepares only the files that it needs."""

import shutil
from pathlib import Path

import pytest
from support import assert_same_run, cli, train, words, write_lines

from accel_train.config.resolving import resolve
from accel_train.data import file_choice
from accel_train.data.corpus import find_corpus
from accel_train.data.reading import stores


def files(folder, count=20):
    """Each has 1,400 characters, which are taken for 200 tokens."""
    Path(folder).mkdir()
    for file in range(count):
        write_lines(
            f"{folder}/{file:02}.txt",
            [f"{file:02} {line:02} in {folder[0]}, a line".ljust(28, ".") for line in range(50)],
        )
    return folder


@pytest.fixture
def budget(job):
    own = {"data.train": files("web"), "data.cache_dir": "cache", "train.steps": None, "train.tokens": 700}
    return job("llama") | own


def chosen(settings):
    sources = find_corpus(resolve(words(settings)).settings).sources("train")
    return [[Path(file.path).name for file in source.files] for source in sources]


def test_only_the_chosen_files_are_opened_and_the_plan_says_so(budget, monkeypatch):
    opened, original = set(), stores.File.open
    monkeypatch.setattr(stores.File, "open", lambda file: opened.add(Path(file.path).name) or original(file))
    said = cli("prepare", **budget | {"data.validation": write_lines("held.txt", ["Held out."])}).stderr
    assert "web: 4 of 20 files, 5.8 kB of 29.0 kB; a seeded choice" in said
    assert opened == {"held.txt", *chosen(budget)[0]}
    assert "passes over them" not in said


def test_the_choice_follows_from_the_seed_and_the_names(budget):
    [first], [longer] = chosen(budget), chosen(budget | {"train.tokens": 1500})
    assert set(first) < set(longer)
    assert chosen(budget | {"data.train": shutil.copytree("web", "moved")}) == [first] != chosen(budget | {"seed": 1})
    assert chosen(budget | {"data.shuffle": False}) == [["00.txt", "01.txt", "02.txt", "03.txt"]]


@pytest.mark.parametrize(
    ("own", "counts"),
    [
        ({"data.all_files": True}, [20]),
        ({"schedule.name": "wsd"}, [20]),
        ({"train.tokens": None, "train.steps": 1}, [20]),
        ({"train.tokens": 10**6}, [20]),
        ({"data.train": "web,books", "train.tokens": 1100}, [4, 2]),
        ({"data.train": "web,books", "train.tokens": 1100, "data.weights": "1,3"}, [2, 5]),
        ({"data.train": "web,books/00.txt"}, [20, 1]),
    ],
)
def test_each_source_keeps_its_share(budget, own, counts):
    files("books", 10)
    assert list(map(len, chosen(budget | own))) == counts


def test_the_choice_is_part_of_the_run(budget):
    train("run", budget | {"train.stop_after": 1})
    [taken] = chosen(budget)
    unchosen = next(path for path in Path("web").iterdir() if path.name not in taken)
    unchosen.write_text(unchosen.read_text().upper())
    assert_same_run(train("run", budget | {"data.cache_dir": "fresh"}), train("unbroken", budget))
    Path("web", taken[0]).write_text(unchosen.read_text())
    assert "data.train has other content" in cli("train", status=2, output_dir="run", **budget).stderr


def test_a_choice_that_falls_short_is_told(budget, monkeypatch):
    monkeypatch.setattr(file_choice, "CHARACTERS_A_TOKEN", 0.1)
    assert "add data.all_files=true" in cli("prepare", **budget | {"train.tokens": 10_000}).stderr

import gzip
import json
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from support import cli, train, write_lines

from accel_train.config.settings import DataSettings
from accel_train.data import records
from accel_train.data.corpus import Corpus
from accel_train.data.records import Column
from accel_train.errors import UserError

LINES = [f"record {number}" for number in range(2000)]


def corpus(rows=LINES, seed=0, name="data.txt", **settings):
    settings = {"train": [write_lines(name, rows)], "cache_dir": "cache", "validation_fraction": 0.1, **settings}
    return Corpus(DataSettings(**settings), (Column("text"),), seed)


def texts(corpus, split):
    found = [record.values["text"] for record in corpus.records(split)]
    assert len(found) == corpus.count(split)
    return found


@pytest.mark.quick
def test_the_split_is_by_content_alone():
    held_out, train = texts(corpus(), "validation"), texts(corpus(), "train")
    assert sorted(held_out + train) == sorted(LINES)
    assert 160 < len(held_out) < 240
    grown = corpus([*LINES[::-1], *LINES[:500], "new"], seed=7)
    assert set(texts(grown, "validation")) - {"new"} == set(held_out)


def test_a_group_stays_on_one_side():
    rows = [{"text": f"{number % 100} note {number}", "patient": number % 100} for number in range(1000)]
    grouped = corpus(rows, name="notes.jsonl", group_field="patient")
    train, held_out = ({text.split()[0] for text in texts(grouped, split)} for split in ("train", "validation"))
    assert held_out
    assert not train & held_out


def test_only_training_files_need_the_group():
    own = {split: [write_lines(f"{split}.jsonl", [{"text": split}])] for split in ("validation", "test")}
    grouped = corpus([{"text": "a", "patient": 1}], name="notes.jsonl", group_field="patient", **own)
    assert [texts(grouped, split) for split in own] == [["validation"], ["test"]]


def test_a_parser_may_be_any_callable_and_its_arguments_key_the_scan():
    class Repeat:
        def __init__(self, times):
            self.times = times

        def __call__(self, value):
            return value * self.times

    def repeat(value, times):
        return value * times

    settings = DataSettings(train=[write_lines("a.jsonl", [{"text": "a"}])], validation_fraction=0.999, cache_dir="c")
    parsers = [partial(repeat, times=1), partial(repeat, times=2), Repeat(3), Repeat(4), str.upper, Repeat(3)]
    corpora = [Corpus(settings, (Column("text", kind=parser),), 0) for parser in parsers]
    assert [texts(each, "validation") for each in corpora] == [["a"], ["aa"], ["aaa"], ["aaaa"], ["A"], ["aaa"]]
    assert corpora[2].key("train") == corpora[5].key("train")


def test_what_is_held_out_is_capped(monkeypatch):
    monkeypatch.setattr("accel_train.data.survey.MOST_HELD_OUT", 50)
    assert (len(texts(corpus(), "validation")), len(texts(corpus(), "train"))) == (50, 1950)


def test_the_split_and_its_cap_are_the_same_however_the_records_are_divided_into_sources(monkeypatch):
    monkeypatch.setattr("accel_train.data.survey.MOST_HELD_OUT", 50)
    monkeypatch.setattr(records, "CHUNK_RECORDS", 64)
    divided = corpus(train=[write_lines("a.txt", LINES[:1500]), write_lines("b.txt", LINES[1500:])])
    assert texts(divided, "validation") == texts(corpus(), "validation")
    assert texts(divided, "train") == texts(corpus(), "train")
    assert {record.place[:5] for record in divided.records("validation", 1)} == {"b.txt"}


def test_each_source_gives_its_share_of_max_records():
    sources = [write_lines("a.txt", LINES[:1500]), write_lines("b.txt", LINES[1500:])]
    sampled = corpus(train=sources, max_records=40, validation_fraction=0)
    assert [len(list(sampled.records("train", source))) for source in (0, 1)] == [30, 10]


def test_a_file_that_grows_between_two_passes_is_refused():
    growing = corpus()
    growing.count("train")
    write_lines("data.txt", [*LINES, "late"])
    with pytest.raises(UserError, match="changed while it was read"):
        texts(growing, "train")


@pytest.mark.parametrize("first", [lambda each: each.digests, lambda each: each.count("train")], ids=["digest", "scan"])
@pytest.mark.parametrize("use", [lambda each: texts(each, "train"), lambda each: each.remembered("key", int)])
def test_an_edit_that_keeps_the_size_and_the_count_leaves_nothing_in_the_cache(first, use):
    edited = corpus()
    first(edited)
    write_lines("data.txt", [line.upper() for line in LINES])
    with pytest.raises(UserError, match=r"data\.txt changed while it was read"):
        use(edited)
    assert set(texts(corpus(), "validation")) < set(LINES)


def compressed(path, to):
    Path(to).write_bytes(gzip.compress(Path(path).read_bytes()))


@pytest.mark.parametrize("entry", ["texts", "texts/*.txt", "./texts/../texts/"])
@pytest.mark.parametrize("split", ["validation", "test"])
@pytest.mark.parametrize(
    ("scored", "make"),
    [("link.txt", os.symlink), ("hard.txt", os.link), ("copy.txt", shutil.copy), ("texts/held.txt.gz", compressed)],
)
def test_a_scored_file_is_left_out_of_a_training_folder(entry, split, scored, make, capsys):
    Path("texts").mkdir()
    make(write_lines("texts/held.txt", ["held"]), scored)
    found = corpus(["kept"], name="texts/a.txt", train=[entry], validation_fraction=0, **{split: [scored]})
    assert (texts(found, "train"), texts(found, split)) == (["kept"], ["held"])
    assert "held.txt" in capsys.readouterr().err.partition("also scored:")[2]


def test_a_file_named_outright_is_trained_on_though_it_is_scored():
    both = corpus(validation=["./data.txt"])
    assert (texts(both, "train"), both.also_trained_on("validation")) == (LINES, ["./data.txt"])


def test_eval_holds_out_what_training_did(job, sample):
    Path("texts").mkdir()
    write_lines("texts/a.txt", sample("prose.txt", 40))
    held = write_lines("texts/b.txt", sample("prose.txt", 80)[40:])
    data = {"data.train": "texts", "data.test": held, "data.validation_fraction": 0.3, "train.steps": 1}
    run = train("run", job("llama") | data)
    assert json.loads(cli("eval", "run").stdout)["eval/loss"] == pytest.approx(run.values("eval/loss")[-1])
    Path(held).unlink()
    assert json.loads(cli("eval", "run").stdout)["eval/loss"] == pytest.approx(run.values("eval/loss")[-1])


def test_a_validation_file_holds_nothing_out():
    given = corpus(validation=[write_lines("validation.txt", ["own"])])
    assert (texts(given, "train"), texts(given, "validation")) == (LINES, ["own"])


def test_max_records_is_a_seeded_sample_of_the_training_side():
    first, other = (corpus(max_records=30, seed=seed) for seed in (0, 1))
    assert len(texts(first, "train")) == 30
    assert set(texts(first, "train")) < set(texts(corpus(), "train"))
    assert texts(first, "train") != texts(other, "train")
    assert first.key("train") != other.key("train")
    assert first.key("validation") == other.key("validation")


@pytest.mark.quick
def test_the_key_follows_content_and_options_but_not_the_path():
    key = corpus().key("train")
    assert corpus(name="copy.txt").key("train") == key
    others = [corpus(LINES[1:]).key("train"), corpus(format="paragraph").key("train"), corpus().key("validation")]
    assert len({key, *others, corpus(validation_fraction=0.2).key("train")}) == 5


def test_every_missing_source_is_reported():
    with pytest.raises(UserError) as refusal:
        corpus(validation=["gone"], test=["also-gone"])
    assert len(refusal.value.problems) == 2

import numpy as np
import pytest
from support import cli, train, write_lines

from accel_train.config.settings import DataSettings
from accel_train.data import corpus as corpus_module
from accel_train.data import deduplication
from accel_train.data.corpus import Corpus
from accel_train.data.records import Column


def texts(corpus, split):
    found = [record.values["text"] for record in corpus.records(split)]
    assert len(found) == corpus.count(split)
    return found


def corpus(**settings):
    return Corpus(DataSettings(cache_dir="cache", deduplicate=True, **settings), (Column("text"),), 0)


@pytest.mark.parametrize("rows_at_once", [16, 10_000])
def test_the_first_of_each_is_kept_unless_it_is_scored(rows_at_once, monkeypatch):
    monkeypatch.setattr(deduplication, "ROWS_AT_ONCE", rows_at_once)
    monkeypatch.setattr(corpus_module, "_FLAGS_AT_ONCE", 7)
    lines = [f"line {number}" for number in np.random.default_rng(0).integers(0, 150, 400)]
    validation, test = ["line 1", "line 2", "line 2", "other"], ["line 2", "line 3"]
    found = corpus(
        train=[write_lines("a.txt", lines[:250]), write_lines("b.txt", lines[250:])],
        validation=[write_lines("v.txt", validation)],
        test=[write_lines("t.txt", test)],
    )
    assert texts(found, "train") == [line for line in dict.fromkeys(lines) if line not in validation + test]
    assert (texts(found, "validation"), texts(found, "test")) == (validation, test)
    assert sum(found.dropped.copies) == len(lines) - len(set(lines))
    assert sum(found.dropped.scored) == len(set(lines) & {*validation, *test}) > 0


def test_a_text_in_two_groups_stays_only_where_it_is_held_out():
    rows = [{"text": f"note {number % 60}", "patient": number % 41} for number in range(200)]
    found = corpus(train=[write_lines("a.jsonl", rows)], group_field="patient", validation_fraction=0.1)
    assert texts(found, "validation")
    assert sorted(texts(found, "train") + texts(found, "validation")) == sorted({row["text"] for row in rows})


def test_a_run_counts_them_and_its_test_data_is_then_part_of_it(job, sample):
    lines = sample("prose.txt", 40)
    data = {"data.train": write_lines("a.txt", lines + lines[:5]), "data.test": write_lines("t.txt", lines[-2:])}
    settings = job("llama") | data | {"data.deduplicate": True}
    run = train("run", settings)
    assert "5 copies and 2 records also in validation or test" in run.messages
    assert run.facts["train_records"] == 38
    write_lines("t.txt", lines[-3:])
    assert "data.test has other content" in cli("train", status=2, output_dir="run", **settings).stderr


def test_the_same_text_in_another_column_is_no_copy():
    rows = [{"text": "a", "system": "b"}, {"text": "a", "input": "b"}, {"text": "a", "input": "b"}]
    own = {"cache_dir": "cache", "deduplicate": True, "validation_fraction": 0}
    settings = DataSettings(train=[write_lines("a.jsonl", rows)], **own)
    schema = (Column("text"), Column("system", required=False), Column("input", required=False))
    assert Corpus(settings, schema, 0).count("train") == 2

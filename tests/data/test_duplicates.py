import pytest
from support import write_lines

from accel_train.config.resolving import resolve
from accel_train.data import duplicates, records
from accel_train.data.corpus import find_corpus


def test_duplicates_are_estimated_where_there_are_too_many_to_remember(job, monkeypatch):
    monkeypatch.setattr(duplicates, "HASHES_KEPT", 1000)
    monkeypatch.setattr(records, "CHUNK_RECORDS", 300)
    write_lines("train.txt", [f"line {number % 6000}" for number in range(10_000)])
    corpus = find_corpus(resolve(["recipe=bert_mlm", "data.train=train.txt", "data.validation_fraction=0"]).settings)
    assert duplicates.count_duplicates(corpus) == (pytest.approx(4000, abs=600), True, {})  # three standard deviations

import threading
import time
from pathlib import Path

import numpy as np
import pytest
from support import cached

from accel_train.data.ragged import Ragged
from accel_train.data.records import BadRecord, Record
from accel_train.data.tokens.building import encode_lock_released
from accel_train.errors import UserError
from accel_train.files import built_once

pytestmark = pytest.mark.quick


def whole(column):
    return column.stream[np.arange(len(column.stream))].tolist()


def records(*values):
    return [Record({"text": value}, f"file:{number}") for number, value in enumerate(values, 1)]


@pytest.mark.parametrize("largest", [2**16 - 1, 2**16])
@pytest.mark.parametrize("shards", [1, 5])
def test_rows_come_back_from_the_cache_across_chunks(largest, shards, tmp_path, monkeypatch):
    monkeypatch.setattr("accel_train.data.records.CHUNK_RECORDS", 1)
    rows = [[], [1, largest], [], [3], [4, 5, 6]]

    def encode(chunk):
        return {"text": Ragged.of([record.values["text"] for record in chunk])}

    read = cached(tmp_path, records(*rows), encode, largest + 1, shards, keep_records=True)
    assert read["text"].rows(np.arange(5)[::-1], 2).tolist() == [row[:2] for row in rows[::-1]]
    assert list(read.records()) == records(*rows)


@pytest.mark.parametrize("late", [[-100], [70_000], [-100, 2**40 + 1], [2**63 - 1], [0.1, -2.5], [1e300], [np.inf]])
@pytest.mark.parametrize("shards", [1, 2])
def test_values_that_are_no_token_ids_come_back_exactly(late, shards, tmp_path, monkeypatch):
    monkeypatch.setattr("accel_train.data.records.CHUNK_RECORDS", 1)
    rows = [[1, 65_535], [], late, [7]]

    def encode(chunk):
        extra = Ragged.of([record.values["text"] for record in chunk])
        return {"ids": Ragged.repeated([1], len(chunk)), "extra": Ragged.joined([3], extra)}

    read = cached(tmp_path, records(*rows), encode, shards=shards)
    assert read["extra"].rows(np.arange(4), 9).tolist() == [[3, *row] for row in rows]
    assert sum(path.stat().st_size for path in tmp_path.glob("*/ids.ids")) == 2 * len(rows)


@pytest.mark.parametrize("rows", [[[2**63]], [[2**60 + 1, 0.5]], [[2**60 + 1], [0.5]], [[0.5], [2**60 + 1]]])
@pytest.mark.parametrize("shards", [1, 2])
def test_values_that_no_type_holds_are_refused(rows, shards, tmp_path, monkeypatch):
    monkeypatch.setattr("accel_train.data.records.CHUNK_RECORDS", 1)
    with pytest.raises(UserError, match="exactly"):
        cached(tmp_path, records(*rows), lambda chunk: {"a": Ragged.of([chunk[0].values["text"]])}, shards=shards)


@pytest.mark.parametrize("bad", [[], [0], [3, 4, 19], range(1, 20, 2), range(20)])
def test_records_that_cannot_be_encoded_are_left_out_and_noted(bad, tmp_path, monkeypatch):
    monkeypatch.setattr("accel_train.data.records.CHUNK_RECORDS", 7)
    given = records(*([number] for number in range(20)))

    def encode(chunk):
        if any(record.values["text"][0] in bad for record in chunk):
            raise BadRecord("it is odd")
        return {"text": Ragged.of([record.values["text"] for record in chunk])}

    read = cached(tmp_path, given, encode, shards=2, keep_records=True, skip=True)
    good = [number for number in range(20) if number not in bad]
    assert (whole(read["text"]), read.skipped.tolist()) == (good, list(bad))
    assert list(read.records()) == [given[number] for number in good]
    assert read.first_skips == [f"file:{number + 1}: it is odd" for number in bad][:5]


def test_chunks_overlap_in_the_tokenizer_and_nowhere_else(tmp_path, monkeypatch):
    monkeypatch.setattr("accel_train.data.records.CHUNK_RECORDS", 1)
    both, inside = threading.Barrier(2, timeout=60), []

    def encode(chunk):
        [ids] = (record.values["text"] for record in chunk)
        with encode_lock_released():
            if ids != [0]:
                both.wait()
        inside.append(ids)
        time.sleep(0.01)
        return {"text": Ragged.of([inside.pop(0) * (1 + len(inside))])}

    assert whole(cached(tmp_path, records(*([number] for number in range(5))), encode)["text"]) == [0, 1, 2, 3, 4]


def test_a_build_that_fails_leaves_nothing_to_be_mistaken_for_a_cache():
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        built_once(Path("entry"), interrupted)
    built_once(Path("entry"), lambda folder: (folder / "whole").touch())
    built_once(Path("entry"), interrupted)
    assert [path.name for path in Path("entry").iterdir()] == ["whole"]

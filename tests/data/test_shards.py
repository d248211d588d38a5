"""However the files are divided into shards, the examples are the same, and a change costs only its own."""

import gzip
import json
import os
import re
import resource
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli, one_epoch, refusal, write_lines

from accel_train.config.resolving import resolve
from accel_train.config.settings import DataSettings
from accel_train.data import corpus as corpus_module
from accel_train.data import shards
from accel_train.data.corpus import Corpus, find_corpus
from accel_train.data.reading import stores
from accel_train.data.records import Column
from accel_train.data.tokens import stream
from accel_train.errors import UserError
from accel_train.plan.plan import make_plan

LINES = [f"Líne {number} of the text." for number in range(300)]


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(stores, "PIECE_BYTES", 2000)


@pytest.fixture
def read(monkeypatch):
    """The places of all the records that jobs have read."""
    places, original = [], shards.file_records
    noting = lambda *given: (places.append(each.place) or each for each in original(*given))  # noqa: E731
    monkeypatch.setattr(shards, "file_records", noting)
    return places


def corpus(name, **settings):
    return Corpus(DataSettings(train=[name], cache_dir="cache", **settings), (Column("text", ("body",)),), 0)


def folder(rows, size, suffix=".txt"):
    Path("parts").mkdir()
    for start in range(0, len(rows), size):
        write_lines(f"parts/{start:04}{suffix}", rows[start : start + size])
    return "parts"


JSON = "".join(json.dumps({"text": line}) + "\n" for line in LINES)
DIVISIBLE = {
    "a.txt": "\n".join(LINES).encode(),
    "windows.txt": ("\ufeff" + "\r\n\r\n".join(LINES) + "\r\n").encode(),
    "a.jsonl": JSON.encode(),
    "keys.jsonl": ('{"body": "first"}\n' + JSON.replace("{", '{"body": "kept", ')).encode(),
}
INDIVISIBLE = {
    "a.txt.gz": gzip.compress(DIVISIBLE["a.txt"], 0),
    "wide.txt": "\n".join(LINES).encode("utf-16"),
    "a.csv": ("text\n" + "".join(f'"{line}\nmore"\n' for line in LINES)).encode(),
    "strings.jsonl": ('"first"\n' + JSON).encode(),
    "array.json": json.dumps([{"text": line} for line in LINES], indent=1).encode(),
}


@pytest.mark.parametrize("name", [*DIVISIBLE, *INDIVISIBLE, "a.parquet"])
@pytest.mark.usefixtures("small_pieces")
def test_the_pieces_of_a_file_have_its_records_at_their_lines(name):
    if name == "a.parquet":
        pq.write_table(pa.table({"text": LINES}), name, row_group_size=20, compression="none")
    else:
        Path(name).write_bytes((DIVISIBLE | INDIVISIBLE)[name])
    own = corpus(name, validation_fraction=0)
    found = own.shards("train", 0)
    assert len(found) == 1 if name in INDIVISIBLE else len(found) > 2
    assert [record for shard in found for record in shard.records(pytest.fail)] == list(own.records("train"))
    assert own.count("train") >= len(LINES)


@pytest.mark.parametrize("fault", [b'{"text": 3', b'{"text": "\xff"}'])
@pytest.mark.usefixtures("small_pieces")
def test_a_fault_in_a_late_piece_is_told_at_its_line(fault, monkeypatch):
    monkeypatch.setattr("accel_train.data.reading.formats.stream.CHUNK_BYTES", 500)
    Path("a.jsonl").write_bytes(JSON.encode() + fault + b"\n" + JSON.encode())
    with pytest.raises(UserError, match=r"a\.jsonl:301: "):
        corpus("a.jsonl").count("train")


@pytest.mark.parametrize("name", ["llama", "preferences", "embeddings"])
@pytest.mark.parametrize("options", [{}, {"data.max_records": 17}], ids=["all", "sampled"])
def test_a_split_has_the_examples_of_its_records_alone(job, name, options, monkeypatch):
    monkeypatch.setattr(corpus_module, "_FLAGS_AT_ONCE", 3)
    settings = job(name) | {"data.cache_dir": "cache"}
    path = settings["data.train"]
    parts = folder(path.read_text().splitlines(), 11, path.suffix)
    divided = settings | {"data.train": parts, "data.validation_fraction": 0.3, **options}
    own = find_corpus(resolve([f"{key}={value}" for key, value in divided.items()]).settings)
    places = [record.place.split(":") for record in own.records("train")]
    kept = [Path(file).read_text().splitlines()[int(line) - 1] for file, line in places]
    assert 10 < len(kept) < 38
    assert one_epoch(divided) == one_epoch(settings | {"data.train": write_lines(f"kept{path.suffix}", kept)})


@pytest.mark.usefixtures("small_pieces")
def test_each_record_is_read_once_and_a_change_costs_only_its_shards(job, read):
    settings = job("llama") | {"data.cache_dir": "cache", "data.train": folder(LINES, 150)}
    settings |= {"data.validation_fraction": 0.1}
    cli("prepare", **settings)
    assert len(read) == len(set(read)) == len(LINES)
    read.clear()
    write_lines("parts/0001.txt", ["A late arrival."])
    write_lines("parts/0150.txt", [*LINES[150:], "One more."])
    cli("prepare", **settings)
    assert {"parts/0001.txt:1", "parts/0150.txt:151"} <= set(read)
    assert not [place for place in read if place.startswith("parts/0000") or place == "parts/0150.txt:1"]
    assert one_epoch(settings) == one_epoch(settings | {"data.cache_dir": "fresh"})


def test_a_damaged_shard_alone_is_made_again(job, read):
    settings = job("llama") | {"data.cache_dir": "cache", "data.train": folder(LINES, 100)}
    expected = one_epoch(settings)
    read.clear()
    os.truncate(next(Path("cache/shards").glob("*/text.ids")), 10)
    assert one_epoch(settings) == expected
    assert len(read) == 100


def test_small_files_share_shards_and_a_new_one_changes_few(monkeypatch):
    monkeypatch.setattr(shards, "MANY_FILES", 16)
    before = {shard.survey_folder for shard in corpus(folder(LINES, 1)).shards("train", 0)}
    write_lines("parts/0100a.txt", ["A late arrival."])
    after = {shard.survey_folder for shard in corpus("parts").shards("train", 0)}
    assert 5 < len(before) < 60
    assert 1 <= len(after - before) <= 2


def test_many_shards_are_not_kept_open_nor_cleared_from_under_a_run(job, monkeypatch):
    monkeypatch.setattr(stream, "SMALLEST_MAPPED", 1)
    settings = job("llama") | {"data.cache_dir": "cache", "data.train": folder(LINES, 10), "data.shuffle": False}
    expected = one_epoch(settings)[0]["input_ids"]
    monkeypatch.setattr(resource, "getrlimit", lambda _: (64, 64))
    resolved, before = resolve([f"{key}={value}" for key, value in settings.items()]).settings, len(stream._maps)
    plan = make_plan(resolved, find_corpus(resolved))
    assert len(stream._maps) - before < 10
    assert re.search(r"^shards .* in 30 parts$", cli("cache", "data.cache_dir=cache").stdout, re.MULTILINE)
    assert "a run is reading them: 2" in cli("cache", "clear", "data.cache_dir=cache").stderr
    assert plan.stages[0].train.collate(next(plan.sampler.steps()).indices[:1], 0).tokens.tolist() == [expected]


def test_a_record_that_is_too_long_is_named_among_shards_with_gaps(job):
    rows = ["a\tb"] * 3 + [f"{number}\tb" for number in range(30)] + ["word " * 100 + "\tb"]
    settings = job("t5") | {"data.train": folder(rows, 10, ".tsv"), "data.on_too_long": "stop"}
    assert "parts/0030.tsv:4: this record is longer" in refusal("prepare", **settings | {"data.deduplicate": True})


def test_progress_tells_bytes_tokens_and_the_time_left(job, monkeypatch):
    monkeypatch.setattr("accel_train.console.SECONDS_BETWEEN_LINES", -1)
    shutil.copy(job("llama")["data.train"], "a.txt")
    said = cli("prepare", **job("llama") | {"data.train": "a.txt", "data.cache_dir": "cache"}).stderr
    assert re.search(r"Tokenising the train records: ([\d.]+ kB) of \1, [\d,]+ tokens, 0:00:00 left", said)


def test_a_shard_may_have_all_its_records_skipped(job):
    Path("held").mkdir()
    for name, tag in (("a", "B-PER"), ("b", "B-NEW")):
        write_lines(f"held/{name}.jsonl", [{"text": ["Ann"], "label": [tag]}])
    rows = [{"text": ["Ann", "ran"], "label": ["B-PER", "O"]}] * 3
    own = {"data.train": write_lines("a.jsonl", rows), "data.validation": "held", "data.on_bad_record": "skip"}
    settings = job("labels") | {"recipe": "token_classification"} | own
    assert "3 train, 1 validation" in cli("prepare", **settings).stderr
    assert "make no example" in refusal("prepare", **settings | {"data.validation": "held/b.jsonl"})

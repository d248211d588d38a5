import errno
import mmap
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import PATIENCE, cli, refusal, train, write_lines

from accel_train import files
from accel_train.config.resolving import resolve
from accel_train.data import chunks, copies, examples
from accel_train.data.corpus import find_corpus
from accel_train.data.ragged import Ragged
from accel_train.data.reading import sources
from accel_train.data.schema import Record
from accel_train.data.tokens import cache
from accel_train.data.tokens.building import write_cache
from accel_train.planning.blueprint import Blueprint
from accel_train.planning.curriculum import Curriculum

HERE = {"data.cache_dir": "cache"}

BUILDER = """
import sys
from pathlib import Path
from accel_train.data import cache_folder, chunks, ragged, schema
from accel_train.data.tokens import building, cache

def records():
    for number in range(100):
        if number == 50:
            print("halfway", flush=True)
            sys.stdin.readline()
        yield schema.Record({"text": [number]}, "")

def encode(chunk):
    return {"text": ragged.Ragged.of([each.values["text"] for each in chunk])}

chunks.RECORDS = 4
print("started", flush=True)
build = lambda draft: building.write_cache(draft, records(), encode, 100, keep_records=False)
print(cache.TokenCache(cache_folder.stored(Path("cache"), "tokens", "key", "numbers", build))["text"].stream.tolist())
"""
WHOLE = f"{list(range(100))}\n"


@pytest.fixture
def builder():
    """builder(): a process that builds an entry, and waits halfway for a line of input."""
    processes = []

    def start():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes.append(process := subprocess.Popen([sys.executable, "-c", BUILDER], **pipes))
        assert process.stdout.readline() == "started\n"
        return process

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.mark.slow
def test_of_two_builders_one_builds_and_clearing_leaves_it_alone(builder):
    first = builder()
    assert first.stdout.readline() == "halfway\n"
    second = builder()
    assert "still being built: 1" in cli("cache", "clear", **HERE).stderr
    assert first.communicate("\n", PATIENCE)[0] == WHOLE
    assert second.communicate("\n", PATIENCE)[0] == WHOLE


@pytest.mark.slow
def test_what_a_killed_builder_leaves_is_listed_and_never_used(builder):
    first = builder()
    assert first.stdout.readline() == "halfway\n"
    first.kill()
    first.wait()
    assert "numbers, unfinished" in cli("cache", **HERE).stdout
    assert builder().communicate("\n", PATIENCE)[0] == "halfway\n" + WHOLE
    assert "unfinished" not in cli("cache", **HERE).stdout


def kinds(*arguments):
    return sorted(line.split()[0] for line in cli("cache", *arguments, **HERE).stdout.splitlines())


def test_the_cache_is_listed_and_cleared_by_last_use_and_nothing_else_is_touched(job):
    settings = job("bert") | HERE
    cli("prepare", **settings)
    assert f"{settings['data.train']} (train, for mlm)" in cli("cache", **HERE).stdout
    foreign = [Path("cache/notes.txt"), Path("cache/tokens/mine/entry.json"), Path(f"cache/tokens/{'0' * 32}/a.txt")]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    cli("prepare", **job("t5") | HERE)
    for folder in Path("cache").glob("*/*/"):
        os.utime(folder, (0, time.time() - 3 * 86_400))
    cli("prepare", **settings)
    assert kinds("--older-than", 4) == []
    assert "Removed 4 entries" in cli("cache", "clear", "--older-than", 2, **HERE).stdout
    assert kinds() == ["digests", "surveys", "tokens"]
    cli("cache", "clear", recipe="bert_mlm", **HERE)
    assert kinds() == []
    assert [path.read_text() for path in foreign] == ["mine"] * 3


@pytest.mark.parametrize("word", ["purge", "data.cachedir=x"])
def test_the_cache_command_refuses_what_it_does_not_know(word):
    assert "list or clear" in refusal("cache", word)


def test_a_recipe_says_which_cache_and_nothing_typed_passes_for_a_filter(job):
    cli("prepare", **job("bert") | HERE)
    write_lines("mine.yaml", ["extends: bert_mlm", "data: {cache_dir: cache}"])
    assert "data.train has no effect" in refusal("cache", "clear", "recipe=mine.yaml", "data.train=foo")
    assert "Removed 3 entries" in cli("cache", "clear", "recipe=mine.yaml").stdout


def test_a_cache_that_cannot_be_written_serves_what_it_has(job, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    settings = job("bert") | HERE
    expected = cli("preview", **settings).stdout
    shutil.rmtree("cache/facts")
    monkeypatch.setattr(files, "FileLock", refuse)
    monkeypatch.setattr(sources, "write_json", refuse)
    settings["data.train"].touch()
    assert cli("preview", **settings).stdout == expected
    assert (
        cli("preview", **settings | {"data.train": shutil.copy(settings["data.train"], "copy.txt")}).stdout == expected
    )
    message = refusal("prepare", **settings | {"task.whole_word": True})
    assert "cache/tokens cannot be written: Read-only file system. Give another data.cache_dir" in message


def test_a_file_in_the_way_of_the_cache_is_named(job):
    Path("cache").mkdir()
    Path("cache/surveys").touch()
    assert "cache/surveys cannot be written" in refusal("records", **job("bert") | HERE)


def curriculum_of(settings):
    resolved = resolve([f"{key}={value}" for key, value in settings.items()]).settings
    corpus = find_corpus(resolved)
    return Curriculum(Blueprint.new(resolved, corpus), corpus)


def test_clearing_takes_nothing_from_a_run_that_has_started(job):
    validation = curriculum_of(job("t5") | HERE | {"data.validation_fraction": 0.3}).stages[0].validation
    cli("cache", "clear", **HERE)
    source = validation.cache.records()[0].values["source"]
    assert validation.cache["source"].rows(np.arange(1), 999).tolist() == [validation.task.encoder.ids(source)]


def test_a_build_that_would_not_fit_is_refused_at_its_start(job, monkeypatch):
    settings, usage = job("bert", lines=600) | HERE, shutil.disk_usage(".")
    monkeypatch.setattr(chunks, "CHARACTERS", 20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    assert "has 1.0 kB free. Give another data.cache_dir" in cli("prepare", status=1, **settings).stderr
    assert "tokens" not in kinds()


@pytest.mark.parametrize("validation", [{"data.validation": "a.jsonl"}, {}])
def test_a_group_that_splits_nothing_is_pointed_out(job, validation):
    write_lines("a.jsonl", [{"text": f"the value {number}", "ward": number} for number in range(20)])
    settings = job("bert") | {"data.train": "a.jsonl", "data.group_field": "ward"}
    assert "data.group_field=ward has no effect" in cli("prepare", **settings | validation).stderr
    assert "no effect" not in cli("prepare", **settings | {"data.validation_fraction": 0.3}).stderr


def test_a_name_among_numbered_labels_is_pointed_out(job):
    data = write_lines("labels.csv", ["text,label", "a,0", "b,n/a", "c,1"])
    settings = job("labels") | {"data.train": data, "model.pretrained": False}
    assert "labels.csv:3: the label 'n/a' becomes a class" in cli("prepare", **settings).stderr


@pytest.mark.parametrize("name", ["bert", "t5", "labels"])
def test_a_warm_start_opens_no_source(job, name, monkeypatch):
    monkeypatch.setattr(sources, "SETTLING_SECONDS", -1)
    settings = job(name) | HERE | {"data.validation_fraction": 0.3}
    cold = cli("preview", **settings).stdout
    monkeypatch.setattr(sources.File, "open", lambda file: pytest.fail(f"{file.name} was opened"))
    assert cli("preview", **settings).stdout == cold


def test_a_validation_parses_only_the_records_that_it_generates_for(job, monkeypatch):
    parsed, original = [], cache.KeptRecords.__getitem__
    settings = job("t5") | {"data.validation_fraction": 0.5, "eval.every": 0, "checkpoint.best": None}
    cli("prepare", **settings)
    monkeypatch.setattr(cache.KeptRecords, "__getitem__", lambda *given: parsed.append(1) or original(*given))
    assert train("run", settings).values("eval/loss")
    assert not parsed


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_prefetching_asks_for_all_that_collating_reads(job, name, monkeypatch):
    asked, read = {}, {}

    class Watched(mmap.mmap):
        def madvise(self, advice, start, size):
            asked.setdefault(id(self), set()).update(range(start, start + size))
            super().madvise(advice, start, size)

    def cut(column, starts, lengths, original=cache.TokenColumn.cut):
        read.setdefault(id(column._ids), set()).update(2 * cache.spans(starts, lengths) + 1)
        return original(column, starts, lengths)

    monkeypatch.setattr(mmap, "mmap", Watched)
    monkeypatch.setattr(cache.TokenColumn, "cut", cut)
    settings = job(name, lines=300)
    settings |= {"data.train": f"{settings['data.train']},{job(name)['data.train']}", "data.weights": "1,1"}
    curriculum = curriculum_of(settings)
    step, dataset = next(curriculum.order.steps()), curriculum.stages[0].train
    dataset.prefetch(step.indices)
    dataset.collate(step.indices, step.key)
    assert len(read) >= 2
    assert all(places <= asked[file] for file, places in read.items())


@pytest.mark.parametrize("skip", [False, True])
def test_long_records_are_counted_and_skipped_a_span_at_a_time(skip, tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "_RECORDS_AT_ONCE", 7)
    lengths = np.random.default_rng(0).geometric(0.1, 300)
    records = [Record({"text": [1] * length}, "") for length in lengths]
    write_cache(tmp_path, records, lambda chunk: {"text": Ragged.of([each.values["text"] for each in chunk])}, 2, False)
    whole = examples.WholeRecords(cache.TokenCache(tmp_path), {"": examples.Side(("text",), "key", 21, 1)}, skip=skip)
    over = lengths > 20
    assert whole.overflows == [("key", 21, over.sum(), over.argmax(), np.quantile(lengths, 0.99, method="higher") + 1)]
    assert whole.records[np.arange(len(whole))].tolist() == np.flatnonzero(~(over & skip)).tolist()


def test_preview_counts_changed_text_duplicates_and_leaks(job):
    write_lines("train.txt", ["the value", "The Value", "the value", "a class", "a class", "a 頭"])
    write_lines("validation.txt", ["a class", "a name", "a class"])
    shown = cli("preview", **job("bert") | {"data.train": "train.txt", "data.validation": "validation.txt"}).stdout
    assert "2 of the first 6 texts, by the tokenizer, 1 in more than case and spacing: 'a 頭' comes back as" in shown
    assert "duplicates  2 of 6 train records" in shown
    assert "leaked      2 of 3 validation records" in shown


def test_duplicates_are_estimated_where_there_are_too_many_to_remember(job, monkeypatch):
    monkeypatch.setattr(copies, "HASHES_KEPT", 1000)
    monkeypatch.setattr(chunks, "RECORDS", 300)
    write_lines("train.txt", [f"line {number % 6000}" for number in range(10_000)])
    corpus = find_corpus(resolve(["recipe=bert_mlm", "data.train=train.txt", "data.validation_fraction=0"]).settings)
    assert copies.count_copies(corpus) == (pytest.approx(4000, abs=600), True, {})  # three standard deviations

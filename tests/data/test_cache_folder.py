import errno
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import PATIENCE, cli, refusal, write_lines

from accel_train import files
from accel_train.data import cache_folder, records
from accel_train.data.reading import digests
from accel_train.data.sample import sample_folder

HERE = {"data.cache_dir": "cache"}

BUILDER = """
import sys
from pathlib import Path
from accel_train.data import cache_folder, progress, ragged, records
from accel_train.data.tokens import building

def read():
    for number in range(100):
        if number == 50:
            print("halfway", flush=True)
            sys.stdin.readline()
        yield records.Record({"text": [number]}, "")

def encode(chunk):
    return {"text": ragged.Ragged.of([each.values["text"] for each in chunk])}

records.CHUNK_RECORDS = 4
print("started", flush=True)
encoding = building.Encoding(encode, 100)
build = lambda draft: building.write_shard(draft, records.chunks(read()), encoding, progress.Meter(0))
folder = cache_folder.cached_folder(Path("cache"), "shards", "key", "numbers", build)
print(memoryview((folder / "text.ids").read_bytes()).cast("H").tolist())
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


def test_of_two_builders_one_builds_and_clearing_leaves_it_alone(builder):
    first = builder()
    assert first.stdout.readline() == "halfway\n"
    second = builder()
    assert "still being built: 1" in cli("cache", "clear", **HERE).stderr
    assert first.communicate("\n", PATIENCE)[0] == WHOLE
    assert second.communicate("\n", PATIENCE)[0] == WHOLE


def test_what_a_killed_builder_leaves_is_listed_and_never_used(builder):
    first = builder()
    assert first.stdout.readline() == "halfway\n"
    first.kill()
    first.wait()
    assert "numbers, unfinished" in cli("cache", **HERE).stdout
    assert builder().communicate("\n", PATIENCE)[0] == "halfway\n" + WHOLE
    assert "unfinished" not in cli("cache", **HERE).stdout


CONTENT = bytes(range(1, 256)) * 20_000


def entry(builds):
    def build(draft):
        builds.append((draft / "values").write_bytes(CONTENT))

    return cache_folder.cached_folder(Path("cache"), "tokens", "key", "numbers", build)


def zero(path, start, size, *, unseen=False):
    stat = path.stat()
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(size))
    if unseen:
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


DAMAGE = {
    "cut": lambda folder: os.truncate(folder / "values", 1000),
    "purged": lambda folder: (folder / "values").unlink(),
    "a byte written over": lambda folder: zero(folder / "values", 100_000, 1),
    "the end lost in a crash": lambda folder: zero(folder / "values", len(CONTENT) - 4096, 4096, unseen=True),
    "no label": lambda folder: (folder / "entry.json").unlink(),
    "a zeroed label": lambda folder: zero(folder / "entry.json", 0, 20),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_built_again_once(damage):
    builds = []
    DAMAGE[damage](entry(builds))
    cli("cache", **HERE)
    assert (entry(builds) / "values").read_bytes() == (entry(builds) / "values").read_bytes() == CONTENT
    assert len(builds) == 2


def test_an_entry_is_read_in_full_only_once_after_it_was_copied(monkeypatch):
    builds, reads, crc = [], [], cache_folder._crc
    folder = entry(builds)
    monkeypatch.setattr(cache_folder, "_crc", lambda path: reads.append(path) or crc(path))
    entry(builds)
    assert reads == []
    (folder / "values").write_bytes(CONTENT)
    entry(builds)
    entry(builds)
    assert (len(builds), len(reads)) == (1, 1)


def test_every_file_that_a_start_reads_from_the_cache_may_be_damaged(job):
    settings = job("bert") | HERE | {"data.validation_fraction": 0.2}
    expected = cli("preview", **settings).stdout
    for path in Path("cache").glob("*/*/**/*"):
        if path.name != "entry.json" and path.is_file():
            zero(path, 0, path.stat().st_size)
    assert cli("preview", **settings).stdout == expected


def test_the_built_in_sample_is_checked_too(monkeypatch):
    monkeypatch.setattr("accel_train.data.sample._write", lambda folder: write_lines(folder / "prose.txt", ["A."]))
    (sample_folder(Path("cache")) / "prose.txt").write_text("")
    assert (sample_folder(Path("cache")) / "prose.txt").read_text() == "A.\n"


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
    own = kinds()
    cli("prepare", **job("t5") | HERE)
    others = len(kinds()) - len(own)
    for folder in Path("cache").glob("*/*/"):
        os.utime(folder, (0, time.time() - 3 * 86_400))
    cli("prepare", **settings)
    assert kinds("--older-than", 4) == []
    assert f"Removed {others} entries" in cli("cache", "clear", "--older-than", 2, **HERE).stdout
    assert kinds() == own
    assert others >= 3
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
    assert f"Removed {len(kinds())} entries" in cli("cache", "clear", "recipe=mine.yaml").stdout


def test_a_cache_that_cannot_be_written_serves_what_it_has(job, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    settings = job("bert") | HERE
    expected = cli("preview", **settings).stdout
    shutil.rmtree("cache/facts")
    monkeypatch.setattr(files, "FileLock", refuse)
    monkeypatch.setattr(digests, "write_json", refuse)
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


def test_a_build_that_would_not_fit_is_refused_at_its_start(job, monkeypatch):
    settings, usage = job("bert", lines=600) | HERE, shutil.disk_usage(".")
    monkeypatch.setattr(records, "CHUNK_CHARACTERS", 20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=1000))
    assert "has 1.0 kB free. Give another data.cache_dir" in cli("prepare", status=1, **settings).stderr
    assert "tokens" not in kinds()

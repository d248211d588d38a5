"""A file that a command writes is whole, is what its name says, and takes the place of no input."""

import json
import os
import resource
import stat
from pathlib import Path

import pytest
from support import cli, json_lines, refusal, train, write_lines

from accel_train.cli.common import refuse_overwriting
from accel_train.errors import UserError
from accel_train.files import write_output


@pytest.mark.parametrize(
    ("command", "remedy"),
    [
        (["eval", "run", "--predictions", "out.xlsx"], "End the name in .jsonl or .json"),
        (["bench", "--json", "out.jsonl"], "End the name in .json"),
        (["report", "run", "--output", "out.pdf"], "End the name in .html"),
        (["bench", "--json", "s3://bucket/out.json"], "Give a path"),
    ],
)
def test_a_name_that_would_mislead_is_refused(command, remedy):
    assert remedy in refusal(*command)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("name", ["out.ndjson", "lr0.001"])
def test_a_name_that_promises_no_other_format_gets_json_lines(trained, name):
    cli("eval", trained("labels").folder, "--predictions", name)
    assert json_lines(Path(name).read_text())[0].keys() == {"place", "input", "output", "reference", "loss", "scores"}


@pytest.mark.parametrize("name", ["metrics.jsonl", "run.json", "model/config.json", "checkpoints/new.json"])
def test_a_run_s_own_files_are_no_output(trained, name):
    run = trained("t5")
    Path("link.json").symlink_to(run.folder / name)
    for path in (run.folder / name, "link.json"):
        assert "is among the files of the run" in refusal("eval", run.folder, "--predictions", path)


@pytest.mark.parametrize(
    ("key", "value", "output", "is_input"),
    [
        ("data.test", "data/a.jsonl", "./data/../data/a.jsonl", True),
        ("data.test", "[other.jsonl,data/a.jsonl]", "hard.jsonl", True),
        ("data.train", "file://data/a.jsonl", "soft.jsonl", True),
        ("data.train", "data", "data/new.jsonl", True),
        ("data.train", "data", "data/deep/b.jsonl", True),
        ("data.train", "data/*.jsonl", "data/new.jsonl", True),
        ("data.train", "**/b.*", "data/deep/b.jsonl", True),
        ("recipe", "hard.jsonl", "hard.jsonl", True),
        ("model.name", "data", "data/config.json", True),
        ("model.name", "data", "data/new.json", False),
        ("model.name", "data", "data/a.jsonl", False),
        ("data.train", "data/a.jsonl", "data/new.jsonl", False),
        ("data.train", "data/*.txt", "data/a.jsonl", False),
        ("data.cache_dir", ".", "hard.jsonl", False),
    ],
)
def test_an_input_is_known_by_any_of_its_names(key, value, output, is_input):
    Path("data/deep").mkdir(parents=True)
    Path("data/deep/b.jsonl").touch()
    Path("data/config.json").touch()
    Path("hard.jsonl").hardlink_to(write_lines("data/a.jsonl", ["{}"]))
    Path("soft.jsonl").symlink_to("data/a.jsonl")
    if not is_input:
        refuse_overwriting("--out", Path(output), [f"{key}={value}"], {})
        return
    with pytest.raises(UserError, match=f"would change an input, {key}="):
        refuse_overwriting("--out", Path(output), [f"{key}={value}"], {})


def test_a_benchmark_s_figures_do_not_replace_its_data():
    write_lines("texts.json", [{"text": "One."}])
    assert "would change an input" in refusal("bench", "bert_mlm", "data.train=texts.json", "--json", "texts.json")


def test_a_failed_write_leaves_the_earlier_file_and_nothing_else():
    path, limits = Path(write_lines("out.json", ["earlier"])), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            write_output(path, "x" * 200)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (list(Path().iterdir()), path.read_text()) == ([path], "earlier\n")


def test_a_link_a_pipe_and_a_private_file_stay_what_they_are():
    Path("private.json").touch(0o600)
    Path("link.json").symlink_to("private.json")
    write_output(Path("link.json"), "linked")
    assert (Path("private.json").read_text(), stat.S_IMODE(Path("private.json").stat().st_mode)) == ("linked", 0o600)

    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        write_output(Path("pipe"), "piped")
        assert reader.read() == "piped"


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_a_run_and_its_cache_follow_the_umask(job, umask):
    settings, usual = job("llama") | {"model.lora.rank": 2, "data.cache_dir": "made/cache"}, os.umask(umask)
    try:
        train("made/run", settings)
    finally:
        os.umask(usual)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in Path("made").rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_predictions_are_what_their_name_says_and_spare_the_data(trained):
    run, test = trained("t5"), write_lines("test.jsonl", [{"source": "the", "target": "a"}] * 2)
    command = ["eval", run.folder, f"data.test={test}", "generation.max_new_tokens=2", "--predictions"]
    assert "would change an input, data.test=test.jsonl" in refusal(*command, test)
    for name in ("out.json", "out.jsonl"):
        cli(*command, name)
    assert json.loads(Path("out.json").read_text()) == json_lines(Path("out.jsonl").read_text())
    assert [row["reference"] for row in json.loads(Path("out.json").read_text())] == ["a", "a"]

import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from rich.console import Console
from support import Run, cli, json_lines, refusal, train, write_lines

from accel_train import console
from accel_train.files import shipped


@pytest.mark.quick
def test_recipes_lists_each_with_a_description():
    lines = [line.split(maxsplit=1) for line in cli("recipes").stdout.splitlines()]
    assert [name for name, _ in lines] == list(shipped("recipes"))


def test_config_applies_the_demo_only_when_typed():
    assert yaml.safe_load(cli("config", "recipe=bert_mlm", "--seed=7").stdout)["train"]["steps"] == 10**6
    assert yaml.safe_load(cli("config", "recipe=bert_mlm", "demo=true").stdout)["model"]["type"] == "bert"


@pytest.mark.quick
def test_mistakes_end_with_status_2():
    assert "Did you mean bert_mlm?" in refusal("config", "recipe=bert-mml")
    assert "recipe=NAME" in refusal("train")
    assert "nowhere" in refusal("train", "recipe=bert_mlm", "data.train=nowhere/*.txt")
    assert "demo=true" in refusal("train", "recipe=bert_mlm", "demo=false")
    assert "not a run folder" in refusal("generate", "nowhere")


@pytest.mark.parametrize("command", ["--help", "recipes", "config recipe=t5_denoising", "records recipe=gpt2_tweets"])
def test_light_commands_import_no_torch(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "accel_train", *command.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "click" in imported
    assert not imported & {"torch", "transformers", "datasets", "evaluate"}


@pytest.mark.quick
def test_records_counts_what_it_skips():
    write_lines("pairs.tsv", ["a\tb", "no tab", "c\td"])
    result = cli("records", "recipe=seq2seq", "data.train=pairs.tsv", "data.on_bad_record=skip")
    assert json_lines(result.stdout) == [{"source": "a", "target": "b"}, {"source": "c", "target": "d"}]
    assert "pairs.tsv:2" in result.stderr


def test_prepare_fills_the_cache_that_the_run_then_uses(job):
    settings = job("bert") | {"model.pretrained": False, "tokenizer.vocab_size": 200, "data.cache_dir": "cache"}
    places = dict(line.split(": ") for line in cli("prepare", **settings).stdout.splitlines())
    assert Path(places["tokenizer"], "tokenizer.json").exists()

    def written():
        kinds = ("tokens", "shards", "tokenizers")
        return {path: path.stat().st_mtime_ns for kind in kinds for path in Path("cache", kind).glob("*/*")}

    before = written()
    assert Path(places["train tokens"], "index.json") in before
    assert "text.ids" in {path.name for path in before}
    train("run", settings)
    assert written() == before


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "labels"])
def test_preview_shows_examples_and_figures(job, name):
    shown = cli("preview", "--count", 2, **job(name)).stdout
    assert shown.count("Example ") == 2
    assert all(label in shown for label in ("3 steps", "lengths", "unknown", "memory"))
    assert ("too long" in shown) == (name in ("t5", "labels"))  # a stream is cut into blocks, and all of it kept


@pytest.mark.quick
def test_text_cannot_drive_the_terminal():
    message = refusal("config", "recipe=bert_mlm", "seed=\x1b[2J[bold]x")
    assert "seed=\\x1b[2J[bold]x" in message


def test_a_decoding_option_that_the_mode_ignores_is_warned_of():
    assert "generation.top_p has no effect" in cli("config", "recipe=seq2seq", "generation.top_p=0.5").stderr
    assert cli("config", "recipe=gpt_summarization", "generation.do_sample=true").stderr == ""


def test_a_bar_shows_braces_and_markup_as_text(monkeypatch):
    monkeypatch.setattr(console, "terminal", Console(force_terminal=True, record=True, width=100))
    assert list(console.track([1], "notes{old}[bold]")) == [1]
    assert "notes{old}[bold]" in console.terminal.export_text()


def test_an_output_files_folder_is_made_or_refused_before_any_work(job):
    train("run", job("t5") | {"data.validation_fraction": 0.2, "generation.max_new_tokens": 2})
    cli("eval", "run", "--predictions", "new/folder/out.jsonl")
    assert len(json_lines(Path("new/folder/out.jsonl").read_text())) == Run("run").facts["validation_records"]
    Path("file").touch()
    for *command, name in (["bench", "--json", "file/out.json"], ["report", "run", "--output", "file/out.html"]):
        assert f"{command[-1]} {name} cannot be written" in refusal(*command, name)


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("output_dir=s3://bucket/run", "output_dir=s3://bucket/run: it should be a folder on a disk"),
        ("data.cache_dir=s3://bucket/cache", "it should be a folder on a disk"),
        ("schedule.min_lr=0.1", "schedule.min_lr=0.1 is above the peak"),
        ("optimizer.betas=0.9", "optimizer.betas=0.9: it needs more values, as a,b"),
        ("recipe=~nobody-at-all/x.yaml", "is neither a recipe nor a file"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(word, message):
    assert message in refusal("config", "recipe=bert_mlm", word)


def test_every_spelling_of_true_applies_the_demo():
    assert cli("config", "recipe=bert_mlm", "demo=y").stdout == cli("config", "recipe=bert_mlm", "demo=true").stdout


def test_a_header_is_left_out_where_columns_go_by_number():
    write_lines("a.csv", ["Tweet body,Mood", "fine,up"])
    numbered = {"data.header": True, "data.text_field": 1, "data.label_field": 2, "data.validation_fraction": 0}
    shown = cli("records", "recipe=text_classification", "data.train=a.csv", **numbered).stdout
    assert json_lines(shown) == [{"text": "fine", "label": "up"}]


def test_a_launch_config_names_the_extra_that_it_lacks(monkeypatch):
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    result = cli("launch-config", "zero2")
    assert Path(result.stdout.strip()).is_file()
    assert "Install the extra deepspeed: pip install" in result.stderr
    assert cli("launch-config", "ddp").stderr == ""


def test_a_cache_in_a_store_is_refused():
    assert "it should be a folder on a disk" in refusal("cache", "data.cache_dir=s3://bucket/cache")

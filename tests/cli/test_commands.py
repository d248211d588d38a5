import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import yaml
from rich.console import Console
from support import ROOT, Run, cli, json_lines, load, refusal, train, write_lines
from transformers import AutoTokenizer

from accel_train import console
from accel_train.files import shipped


def test_recipes_lists_each_with_a_description():
    lines = [line.split(maxsplit=1) for line in cli("recipes").stdout.splitlines()]
    assert [name for name, _ in lines] == list(shipped("recipes"))


def test_config_applies_the_demo_only_when_typed():
    assert yaml.safe_load(cli("config", "recipe=bert_mlm", "--seed=7").stdout)["train"]["steps"] == 10**6
    assert yaml.safe_load(cli("config", "recipe=bert_mlm", "demo=true").stdout)["model"]["type"] == "bert"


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


def test_records_counts_what_it_skips():
    write_lines("pairs.tsv", ["a\tb", "no tab", "c\td"])
    result = cli("records", "recipe=seq2seq", "data.train=pairs.tsv", "data.on_bad_record=skip")
    assert json_lines(result.stdout) == [{"source": "a", "target": "b"}, {"source": "c", "target": "d"}]
    assert "pairs.tsv:2" in result.stderr


def test_prepare_fills_the_cache_that_the_run_then_uses(job):
    settings = job("bert") | {"model.pretrained": False, "tokenizer.vocab_size": 200, "data.cache_dir": "cache"}
    places = dict(line.split(": ") for line in cli("prepare", **settings).stdout.splitlines())
    assert Path(places["tokenizer"], "tokenizer.json").exists()
    before = {path: path.stat().st_mtime_ns for path in Path("cache").glob("token*/*/*")}
    assert Path(places["train tokens"], "text.ids") in before
    train("run", settings)
    assert {path: path.stat().st_mtime_ns for path in Path("cache").glob("token*/*/*")} == before


@pytest.mark.parametrize("name", ["bert", "gpt2", "t5", "labels"])
def test_preview_shows_examples_and_figures(job, name):
    shown = cli("preview", "--count", 2, **job(name)).stdout
    assert shown.count("Example ") == 2
    assert all(label in shown for label in ("3 steps", "lengths", "unknown", "memory"))
    assert ("too long" in shown) == (name in ("t5", "labels"))  # a stream is cut into blocks, and all of it kept


def test_text_cannot_drive_the_terminal():
    message = refusal("config", "recipe=bert_mlm", "seed=\x1b[2J[bold]x")
    assert "seed=\\x1b[2J[bold]x" in message


def test_a_trained_model_refuses_settings_that_can_no_longer_matter(job):
    run = train("run", job("gpt2"))
    assert "optimizer.lr=1 has no effect" in refusal("generate", run.folder, "optimizer.lr=1")
    assert "has only 3, last" in refusal("generate", run.folder, "--checkpoint", "best")
    assert "no validation records" in refusal("eval", run.folder)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(set(shipped("recipes")) - {"mlm_continue"}))
def test_each_demo_learns_without_a_download(recipe):
    settings = {"recipe": recipe, "demo": True, "train.steps": 30, "log.every": 5, "eval.every": 0}
    messages = cli("train", **settings, **{"eval.generate_examples": 2}).stderr
    (run,) = map(Run, Path("runs").glob(f"{recipe}-demo-*"))
    assert (run.facts["status"], run.facts["fast_path"]) == ("finished", True)
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["model"]["name"] is None
    assert run.values("train/loss")[-1] < run.values("train/loss")[0]
    assert load(run.model).num_parameters() < 2e6
    assert messages.count("  output  ") == 2
    assert f"accelerate launch -m accel_train recipe={recipe} data.train=PATH" in messages


def test_continuing_has_a_demo_and_bert_mlm_points_to_it(tiny):
    settings = {"model.name": tiny("bert"), "train.steps": 1, "data.max_length": 32, "data.max_records": 20}
    assert "see recipe=mlm_continue" in cli("train", "recipe=bert_mlm", **settings).stderr
    assert "[MASK]" in cli("train", "recipe=mlm_continue", **settings).stderr


@pytest.mark.slow
def test_a_wheel_finds_its_recipes_and_launch_configs():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")

    def output(*arguments):
        command, environment = [sys.executable, "-m", "accel_train", *arguments], {**os.environ, "PYTHONPATH": "site"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    assert Path(output("launch-config", "ddp").strip()).is_relative_to(Path("site").resolve())
    assert output("recipes") == cli("recipes").stdout


def test_generate_reads_a_training_file_or_bare_inputs_and_never_feeds_in_the_target(job):
    pairs = write_lines("pairs.csv", ["q,a", '"the, value",class'])
    fields = {"data.train": pairs, "data.source_field": "q", "data.target_field": "a", "data.format": "csv"}
    named, plain = train("named", job("t5") | fields), train("plain", job("t5"))
    bare, tabbed = write_lines("bare.txt", ["the, value"]), write_lines("tabbed.txt", ["the, value\tclass"])
    for run, file in [(named, pairs), (named, bare), (plain, bare), (plain, tabbed)]:
        (row,) = json_lines(
            cli("generate", run.folder, "--input", file, "--json", "generation.max_new_tokens=1").stdout
        )
        assert row["input"] == "the, value"


def test_a_decoding_option_that_the_mode_ignores_is_warned_of():
    assert "generation.top_p has no effect" in cli("config", "recipe=seq2seq", "generation.top_p=0.5").stderr
    assert cli("config", "recipe=gpt_summarization", "generation.do_sample=true").stderr == ""


def test_writing_predictions_leaves_the_metrics_as_they_are(job):
    run = train("run", job("t5") | {"data.validation_fraction": 0.3, "eval.generate_examples": 2})
    assert cli("eval", run.folder, "--predictions", "all.jsonl").stdout == cli("eval", run.folder).stdout
    assert len(json_lines(Path("all.jsonl").read_text())) == run.facts["validation_records"] > 2


def test_a_bar_shows_braces_and_markup_as_text(monkeypatch):
    monkeypatch.setattr(console, "terminal", Console(force_terminal=True, record=True, width=100))
    assert list(console.track([1], "notes{old}[bold]")) == [1]
    assert "notes{old}[bold]" in console.terminal.export_text()


def test_a_validation_file_inside_the_training_folder_is_warned_of(job, sample):
    Path("texts").mkdir()
    write_lines("texts/train.txt", sample("prose.txt", 20))
    inside, outside = (write_lines(name, sample("prose.txt", 25)[20:]) for name in ("texts/dev.txt", "dev.txt"))
    settings = job("bert") | {"data.train": "texts"}
    warning = "dev.txt is in data.validation and in data.train"
    assert warning in cli("prepare", **settings | {"data.validation": Path(inside).absolute()}).stderr
    assert warning not in cli("prepare", **settings | {"data.validation": outside}).stderr


def test_one_step_is_not_plural(job):
    run = train("run", job("gpt2") | {"train.steps": 1})
    assert "in all      1 step, " in run.messages
    assert " for 1 step on " in (run.model / "README.md").read_text()


def test_an_end_token_typed_for_a_trained_model_ends_its_output(job):
    train("run", job("gpt2") | {"generation.do_sample": False, "generation.max_new_tokens": 5})
    tokenizer = AutoTokenizer.from_pretrained("run/model")
    prompt = torch.tensor([[tokenizer.bos_token_id, *tokenizer.encode("The")]])
    first = tokenizer.convert_ids_to_tokens(int(load("run/model")(prompt).logits[0, -1].argmax()))
    assert cli("generate", "run", "--prompt", "The").stdout != "\n"
    assert cli("generate", "run", "--prompt", "The", f"task.eos_token={first}").stdout == "\n"
    assert "task.eos_token names a token that this model never" in refusal("generate", "run", "task.eos_token=<|new|>")


def test_an_output_files_folder_is_made_or_refused_before_any_work(job):
    train("run", job("t5") | {"data.validation_fraction": 0.2, "generation.max_new_tokens": 2})
    cli("eval", "run", "--predictions", "new/folder/out.jsonl")
    assert len(json_lines(Path("new/folder/out.jsonl").read_text())) == Run("run").facts["validation_records"]
    for command in (["eval", "run", "--predictions"], ["bench", "--json"], ["report", "run", "--output"]):
        assert f"{command[-1]} run/run.json/out cannot be written" in refusal(*command, "run/run.json/out")

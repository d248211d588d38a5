"""Scores and samples during a run, and the best checkpoint."""

import json
import math
import signal

import pytest
import torch
from safetensors.torch import load_file
from support import (
    assert_same_run,
    cli,
    json_lines,
    load,
    mean_loss,
    one_epoch,
    refusal,
    train,
    write_lines,
)
from transformers import AutoTokenizer

from accel_train.generation import predictor
from accel_train.generation.decoding import decode
from accel_train.registry import TASKS


def test_validation_and_test_score_the_saved_model_without_dropout(job):
    settings = job("t5", dropout=0.1)
    run = train("run", settings | {"data.validation": settings["data.train"], "data.test": settings["data.train"]})
    expected = pytest.approx(mean_loss(load(run.model), one_epoch(settings)).item(), rel=1e-5)
    assert run.series("eval/loss") == run.series("test/loss") == [(3, expected)]
    before = {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")}
    assert json.loads(cli("eval", run.folder).stdout)["eval/loss"] == expected
    assert json.loads(cli("eval", run.model, f"data.test={settings['data.train']}").stdout)["test/loss"] == expected
    assert {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")} == before


def test_validation_masks_are_fixed_and_validating_does_not_change_the_run(job):
    settings = job("bert", dropout=0.1) | {
        "data.validation_fraction": 0.3,
        "eval.every": 1,
        "eval.generate_examples": 2,
    }
    assert_same_run(train("often", settings), train("once", settings | {"eval.every": 0}))
    still = [train(f"seed{seed}", settings | {"optimizer.lr": 0, "seed": seed}) for seed in (1, 2)]
    assert len({loss for run in still for loss in run.values("eval/loss")}) == 1


def test_the_best_checkpoint_is_kept_and_exported(job):
    settings = job("flan") | {"data.train": write_lines("a.tsv", ["the\tthe value"]), "train.steps": 12}
    settings |= {"data.validation": write_lines("b.tsv", ["the\tthe class of a name"]), "eval.every": 1}
    run = train("run", settings | {"optimizer.name": "adamw", "optimizer.lr": 0.03, "checkpoint.keep": 1})
    best, loss = min(run.series("eval/loss"), key=lambda pair: pair[1])
    assert best < 12
    assert run.checkpoints == [best, 12]
    saved = run.folder / f"checkpoints/step-{best:06d}"
    torch.testing.assert_close(run.weights(), load_file(saved / "model.safetensors"), rtol=0, atol=0)
    torch.testing.assert_close(load(run.model).state_dict(), load(saved).state_dict(), rtol=0, atol=0)
    assert json.loads(cli("eval", run.folder, "--checkpoint", "best").stdout)["eval/loss"] == pytest.approx(loss)
    last = json.loads(cli("eval", run.folder, "--checkpoint", "last").stdout)["eval/loss"]
    assert last == pytest.approx(run.values("eval/loss")[-1])


def test_a_best_metric_must_exist(job):
    settings = job("t5")
    assert "lapses" in train("run", settings).messages
    assert "needs validation" in refusal("train", **settings, **{"checkpoint.best": "eval/loss"})
    settings |= {"data.validation_fraction": 0.2, "checkpoint.best": "eval/los"}
    assert "Did you mean eval/loss?" in refusal("train", **settings)


@pytest.mark.parametrize("name", ["bert", "gpt2", "spans"])
def test_samples_are_cut_by_tokens_so_text_without_spaces_is_no_obstacle(job, name):
    settings = job(name) | {"data.validation": write_lines("long.txt", ["a,b." * 900]), "eval.generate_examples": 1}
    (sample,) = json_lines((train("run", settings).folder / "samples.jsonl").read_text())
    assert sample["input"].startswith("a,b")
    assert len(sample["input"]) < 40


@pytest.mark.slow
def test_a_best_score_in_a_validation_that_was_made_up_is_recorded(job, monkeypatch):
    settings = job("t5") | {"eval.generate_examples": 1, "data.validation_fraction": 0.2, "eval.every": 0}
    with monkeypatch.context() as patch:
        patch.setattr(predictor, "decode", lambda *a, **k: signal.raise_signal(signal.SIGUSR1) or decode(*a, **k))
        assert train("run", settings).facts["best"] is None
    run = train("run", settings)
    assert run.facts["best"] == {"step": 3, "value": run.values("eval/loss")[-1]}


@pytest.mark.parametrize(("name", "fast_path"), [("llama", True), ("llama", False), ("summaries", True)])
def test_bits_per_byte_leave_special_tokens_out(job, name, fast_path):
    settings = job(name, lines=8) | {"train.fast_path": fast_path, "train.micro_batch_size": 3}
    texts = ["the module is new", "it returns a list of all the names in the file", "use a string"] * 3
    rows = [{"text": text} if name == "llama" else {"source": "a list of names", "target": text} for text in texts]
    settings["data.train"] = write_lines("plain.jsonl", rows)
    scored = dict.fromkeys(["data.validation", "data.test"], settings["data.train"])
    run = train("run", settings | scored | {"checkpoint.best": "bits_per_byte", "eval.every": 1})
    assert run.facts["best"]["value"] == min(run.values("eval/bits_per_byte")) < max(run.values("eval/bits_per_byte"))

    tokenizer, examples = AutoTokenizer.from_pretrained(run.model), one_epoch(settings)
    special = {-100, *(number for number, token in tokenizer.added_tokens_decoder.items() if token.special)}
    for example in examples:
        example["labels"] = [-100, *(-100 if each in special else each for each in example["labels"][1:])]
    targets = [[each for each in example["labels"] if each != -100] for example in examples]
    bits = mean_loss(load(run.model), examples).item() * sum(map(len, targets)) / math.log(2)
    size = sum(len(tokenizer.decode(each).encode()) for each in targets)
    assert run.values("test/bits_per_byte") == pytest.approx([bits / size], rel=1e-4)


def test_each_validation_prints_an_output_as_one_line_of_text(job, monkeypatch):
    monkeypatch.setattr(TASKS["causal_lm"], "predict", lambda _, __, inputs: ["a\x1b[2J\n[red]b" * 99] * len(inputs))
    own = {"data.validation": write_lines("held.txt", ["Private words."]), "eval.generate_examples": 1, "eval.every": 2}
    messages = train("run", job("llama") | own).messages
    for step in (2, 3):
        assert f"step {step} sample: a\\x1b[2J [red]ba" in messages
    assert messages.count("…\n") == 2
    assert "Private" not in messages

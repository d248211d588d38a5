"""Scores and samples during a run, and the best checkpoint."""

import json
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

from accel_train.generation import predictor
from accel_train.generation.decoding import decode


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


def test_a_best_score_in_a_validation_that_was_made_up_is_recorded(job, monkeypatch):
    settings = job("t5") | {"eval.generate_examples": 1, "data.validation_fraction": 0.2, "eval.every": 0}
    with monkeypatch.context() as patch:
        patch.setattr(predictor, "decode", lambda *a, **k: signal.raise_signal(signal.SIGUSR1) or decode(*a, **k))
        assert train("run", settings).facts["best"] is None
    run = train("run", settings)
    assert run.facts["best"] == {"step": 3, "value": run.values("eval/loss")[-1]}

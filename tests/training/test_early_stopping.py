"""A run finishes once its validations stop improving."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import Run, assert_same_run, cli, launch, refusal, train, write_lines

from accel_train.runs.folder import RunFolder


@pytest.fixture
def overfitting(job):
    return job("flan") | {
        "data.train": write_lines("a.tsv", ["the\tthe value"]),
        "data.validation": write_lines("b.tsv", ["the\tthe class of a name"]),
        "data.test": "b.tsv",
        "optimizer.name": "adamw",
        "optimizer.lr": 0.03,
        "eval.every": 1,
        "train.steps": 30,
        "train.early_stopping": 3,
    }


def test_it_finishes_with_the_best_weights_wherever_it_was_stopped(overfitting):
    run = train("run", overfitting)
    best, loss = min(run.series("eval/loss"), key=lambda pair: pair[1])
    last = best + 3
    assert (run.facts["status"], run.facts["step"], run.facts["stopped_early"]) == ("finished", last, True)
    assert f"Finishing early, at step {last} of 30" in run.messages
    assert run.series("test/loss") == [(last, pytest.approx(loss))]
    saved = load_file(f"run/checkpoints/step-{best:06d}/model.safetensors")
    torch.testing.assert_close(run.weights(), saved, rtol=0, atol=0)
    assert cli("status", "run").stdout.startswith(f"finished early at step {last} of 30")

    assert train("again", overfitting | {"train.stop_after": last - 1}).facts["stopped_early"] is False
    assert "eval.every" in refusal("train", **overfitting | {"eval.every": 2}, output_dir="again")
    assert_same_run(train("again", overfitting), run)
    RunFolder(Path("again")).record(status="running")  # as if killed while it finished
    assert_same_run(train("again", overfitting), run)

    branch = train("branch", overfitting | {"resume": f"run/checkpoints/step-{last:06d}", "optimizer.lr": 0})
    assert branch.facts["step"] == last + 4


@pytest.mark.launch
def test_two_processes_end_together_and_are_tracked_as_one(overfitting):
    launch({"two": overfitting | {"log.trackers": "wandb,tensorboard"}})
    one, two = train("one", overfitting), Run("two")
    assert (two.facts["status"], two.facts["step"]) == ("finished", one.facts["step"])
    assert len(list(two.folder.glob("wandb/offline-*"))) == len(list(two.folder.glob("tensorboard/*"))) == 1


@pytest.mark.parametrize(
    ("change", "clue"),
    [
        ({"checkpoint.best": None}, "needs a metric to watch"),
        ({"data.validation": None}, "needs validation"),
        ({"eval.every": 0}, "eval.every=0"),
    ],
)
def test_it_is_refused_where_it_could_do_nothing(overfitting, change, clue):
    assert clue in refusal("train", **overfitting | change)


def test_the_last_step_has_its_line_of_metrics(overfitting):
    run = train("run", overfitting | {"log.every": 100})
    assert run.facts["step"] < 30
    assert run.series("train/loss")[-1][0] == run.facts["step"]

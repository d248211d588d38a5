"""A failure after a step loses no training, and lost files are never made up for in silence."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import Run, assert_same_run, cli, contents, launch, refusal, train, write_lines

from accel_train.training import trainer
from accel_train.training.evaluation import Evaluator

FAILING = """
import os

from accel_train.training.evaluation import Evaluator

sums = Evaluator._sums

def failing(*arguments):
    for each in sums(*arguments):
        if os.environ["RANK"] == "1":
            raise ZeroDivisionError("on the second rank")
        yield each

Evaluator._sums = failing
"""


class Killed(BaseException):
    """Stands for a death that the run cannot react to."""


def fail_with(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.fixture
def scored(adam):
    return adam | {"train.steps": 4, "data.validation_fraction": 0.2}


@pytest.fixture
def first_is_best(job):
    settings = job("flan") | {"data.train": write_lines("a.tsv", ["the\tthe value"]), "eval.every": 1}
    return settings | {"data.validation": write_lines("b.tsv", ["a\tclass of a name"]), "optimizer.lr": 2}


@pytest.mark.parametrize(
    ("changes", "error", "step"),
    [
        ({"eval.every": 2}, ZeroDivisionError, 2),
        ({"eval.every": 2, "checkpoint.keep": 0, "checkpoint.best": "loss"}, ZeroDivisionError, 2),
        ({"eval.every": 0, "checkpoint.keep": 0}, ZeroDivisionError, 4),
        ({"eval.every": 0, "checkpoint.best": "loss"}, Killed, 4),
    ],
)
def test_a_failing_validation_keeps_the_training(scored, monkeypatch, changes, error, step):
    settings = scored | changes
    with monkeypatch.context() as patch, pytest.raises(error):  # noqa: PT012
        patch.setattr(Evaluator, "evaluate", fail_with(error))
        train("run", settings)
    assert Run("run").checkpoints == [step]
    run, unbroken = train("run", settings), train("unbroken", settings)
    assert f"step-{step:06d}" in run.messages
    assert_same_run(run, unbroken)
    assert (run.series("eval/loss"), run.facts["best"]) == (unbroken.series("eval/loss"), unbroken.facts["best"])
    assert bool(run.checkpoints) == ("checkpoint.keep" not in changes)


@pytest.mark.parametrize(("owner", "name"), [(Evaluator, "evaluate"), (trainer, "write_final_model")])
def test_a_failure_in_finishing_keeps_the_training_though_no_checkpoint_was_wanted(job, monkeypatch, owner, name):
    settings = job("bert") | {"checkpoint.keep": 0, "data.test": write_lines("test.txt", ["A line of its own."])}
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patch.setattr(owner, name, fail_with(ZeroDivisionError))
        train("run", settings)
    saved = load_file("run/checkpoints/step-000003/model.safetensors")
    run = train("run", settings)
    assert "Resuming" in run.messages
    assert (len(run.values("test/loss")), run.checkpoints) == (1, [])
    torch.testing.assert_close(run.weights(), saved, rtol=0, atol=0)


def test_a_run_that_is_stopped_keeps_its_training_though_no_checkpoint_was_wanted(adam):
    settings = adam | {"checkpoint.keep": 0}
    assert train("run", settings | {"train.stop_after": 3}).checkpoints == [3]
    run = train("run", settings)
    assert ("step-000003" in run.messages, run.checkpoints) == (True, [])


@pytest.mark.launch
def test_a_validation_that_fails_on_one_process_is_saved_by_all(scored):
    Path("failing.py").write_text(FAILING)
    settings = scored | {"eval.every": 2, "checkpoint.keep": 0}
    log = launch({"run": settings | {"plugins": "./failing.py"}}, status=1)
    assert "Process 1 failed. ZeroDivisionError: on the second rank" in log
    assert (Run("run").facts["status"], Run("run").checkpoints) == ("failed", [2])
    assert [step for step, _ in train("run", settings).series("eval/loss")] == [2, 4]


@pytest.mark.parametrize("loss", ["damaged", "moved aside", "deleted"])
def test_a_run_that_has_lost_every_checkpoint_starts_again_only_when_asked(adam, loss):
    run = train("run", adam | {"train.stop_after": 2})
    checkpoint, metrics = run.folder / "checkpoints/step-000002", run.series("train/loss")
    os.truncate(checkpoint / "model.safetensors", 100)
    if loss == "moved aside":
        shutil.copytree(checkpoint, run.folder / "checkpoints/damaged/step-000002-1")
    if loss != "damaged":
        shutil.rmtree(checkpoint)
    for _ in range(2):
        assert "add resume=restart" in refusal("train", **adam, output_dir="run")
    assert (run.facts["status"], run.series("train/loss")) == ("stopped", metrics)
    assert train("run", adam | {"resume": "restart", "train.stop_after": 1}).checkpoints == [1]


@pytest.mark.slow
@pytest.mark.parametrize("keep", [2, 0])
def test_the_last_weights_do_not_stand_in_for_a_lost_best_checkpoint(first_is_best, keep):
    settings = first_is_best | {"checkpoint.keep": keep}
    run = train("run", first_is_best | {"train.stop_after": 2})
    assert run.facts["best"]["step"] == 1
    best = Path("run/checkpoints/step-000001").rename("elsewhere")
    for _ in range(2):
        assert "export run FOLDER --checkpoint last" in refusal("train", **settings, output_dir="run")
    assert (run.model.exists(), run.checkpoints[-1]) == (False, 3)
    cli("export", "run", "last", "--checkpoint", "last")

    shutil.copytree(best, "run/checkpoints/step-000001")
    torch.testing.assert_close(train("run", settings).weights(), load_file(best / "model.safetensors"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["model", "model/model.safetensors", "adapter"])
def test_a_finished_run_writes_a_lost_model_again(first_is_best, lost):
    settings = first_is_best | ({"model.lora.rank": 2} if lost == "adapter" else {})
    run = train("run", settings)
    folder, path = run.folder / Path(lost).parts[0], run.folder / lost
    before, history = contents(folder), (run.folder / "metrics.jsonl").read_bytes()
    shutil.rmtree(path) if path.is_dir() else os.truncate(path, 1000)
    assert "has to be written again" in train("run", settings).messages
    weights = [name for name in before if name.endswith(".safetensors")]
    assert contents(folder).keys() == before.keys()
    assert [contents(folder)[name] for name in weights] == [before[name] for name in weights]
    assert (run.facts["status"], (run.folder / "metrics.jsonl").read_bytes()) == ("finished", history)


def test_a_finished_run_with_neither_model_nor_checkpoint_is_not_trained_again_unasked(job):
    settings = job("bert") | {"checkpoint.keep": 0}
    shutil.rmtree(train("run", settings).model)
    assert "no checkpoint to write its model from" in refusal("train", **settings, output_dir="run")

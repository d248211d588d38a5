"""A run that cools down can be made longer, from its last checkpoint before that."""

import shlex

import pytest
import torch
from support import Run, cli, refusal, train


@pytest.fixture
def cooling(adam):
    return adam | {"schedule.name": "wsd", "schedule.decay": 0.3, "schedule.warmup": 2, "checkpoint.keep": 1}


@pytest.mark.parametrize(
    ("length", "short", "changes", "kept"),
    [
        ("train.tokens", 1500, {"log.every": 3}, [4, 7]),
        ("train.steps", 8, {"stages.a.share": 0.5, "stages.b.train.batch_size": 4}, [3, 4, 5, 8]),
    ],
)
def test_the_printed_command_gives_the_run_that_was_that_long_from_the_start(cooling, length, short, changes, kept):
    settings = cooling | changes | {"train.steps": None}
    first = train("short", settings | {length: short, "name": "mine"})
    assert first.checkpoints == kept
    cli("train", *shlex.split(first.messages.rpartition("-m accel_train")[2]))

    longer, unbroken = Run("runs/mine-longer"), train("unbroken", settings | {length: 2 * short})
    for metric in ("train/loss", "train/lr", "train/tokens"):
        assert longer.series(metric) == [each for each in unbroken.series(metric) if each[0] > kept[0]]
    torch.testing.assert_close(longer.weights(), unbroken.weights(), rtol=0, atol=0)


def test_a_branch_that_cannot_equal_an_unbroken_run_is_told_so(cooling):
    train("short", cooling)
    longer = cooling | {"train.steps": 9, "resume": "short", "train.stop_after": 1}
    assert "cool" not in train("fine", longer).messages
    assert "already cooled, from step 6" in train("late", longer | {"resume": "short/checkpoints/step-000008"}).messages
    assert "cool-down begins at step 4" in train("early", longer | {"schedule.decay": 6}).messages


def test_a_run_that_keeps_no_checkpoint_offers_no_extension(cooling):
    run = train("short", cooling | {"checkpoint.keep": 0})
    assert not run.checkpoints
    assert "longer" not in run.messages
    assert "checkpoint.keep above 0" in refusal("train", **cooling | {"train.steps": 9, "resume": "short"})


def test_a_budget_under_another_batch_is_told_the_batch_to_keep(cooling):
    train("short", cooling)
    longer = cooling | {"train.steps": None, "train.tokens": 9000, "resume": "short", "train.stop_after": 1}
    assert train("same", longer).facts["status"] == "stopped"
    assert "Add train.batch_size=7," in " ".join(refusal("train", **longer | {"train.batch_size": 14}).split())


def test_an_extension_that_cooled_at_once_is_extended_from_its_parents_checkpoint(cooling):
    train("short", cooling)
    assert train("middle", cooling | {"train.steps": 9, "schedule.decay": 4, "resume": "short"}).checkpoints == [9]
    longer = train("long", cooling | {"train.steps": 12, "resume": "middle"})
    assert longer.series("train/loss") == train("unbroken", cooling | {"train.steps": 12}).series("train/loss")[5:]

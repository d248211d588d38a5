"""The loop trains as plain PyTorch does, and reports what it did."""

import time

import pytest
from support import (
    assert_same_run,
    assert_trains_as_plain_pytorch,
    cli,
    load,
    mean_loss,
    preview,
    train,
)

from accel_train.training.loop import Loop


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(name, marks=pytest.mark.quick) for name in ("bert", "gpt2", "t5")),
        "roberta",
        "llama",
        "summaries",
        "flan",
        "spans",
        "labels",
    ],
)
def test_the_fast_path(job, name):
    settings = job(name) | {"train.fast_path": True, "train.micro_batch_size": 3}
    run = train("run", settings)
    assert (run.facts["fast_path"], run.facts["backend"], run.facts["status"]) == (True, "single", "finished")
    assert_trains_as_plain_pytorch(run, settings)


@pytest.mark.parametrize(
    ("name", "fast_path"), [("roberta", False), ("summaries", False), ("deberta", "auto"), ("bart", "auto")]
)
def test_the_padded_path_with_clipping(job, name, fast_path):
    settings = job(name) | {"train.fast_path": fast_path, "optimizer.max_grad_norm": 0.05}
    run = train("run", settings)
    assert run.facts["fast_path"] is False
    assert ("cannot take the fast path" in run.messages) == (fast_path == "auto")
    assert_trains_as_plain_pytorch(run, settings)


def test_waiting_for_data_is_counted(job, monkeypatch):
    prepare = Loop._prepare
    monkeypatch.setattr(Loop, "_prepare", lambda *arguments: (time.sleep(0.2), prepare(*arguments))[1])
    run = train("run", job("bert") | {"train.steps": 1})
    [share], [seconds] = run.values("perf/data_wait_share"), run.values("perf/step_seconds")
    assert 0.2 <= share * seconds < seconds


def test_a_line_averages_over_the_labels_since_the_last(job):
    settings = job("t5", lines=10) | {"optimizer.lr": 0, "log.every": 2}
    run, model, examples = train("run", settings), load(settings["model.name"]), preview(settings)
    steps, losses = zip(*run.series("train/loss"), strict=True)
    assert steps == (2, 3)
    assert losses == pytest.approx([mean_loss(model, part).item() for part in (examples[:10], examples[10:])], rel=1e-5)
    assert run.values("train/tokens")[-1] == sum(len(each["input_ids"]) + len(each["labels"]) for each in examples)
    assert run.values("train/epoch") == [1, 1.7]


@pytest.mark.quick
def test_one_schedule_runs_through_the_stages(job):
    settings = job("bert") | {"train.steps": 5, "schedule.name": "linear", "schedule.warmup": 2, "optimizer.lr": 0.3}
    run = train("run", settings | {"stages.a.share": 0.4, "stages.b.train.batch_size": 1})
    assert run.values("train/lr") == pytest.approx([0.15, 0.3, 0.3, 0.2, 0.1])
    assert run.values("train/stage") == ["a", "a", "b", "b", "b"]
    assert run.values("train/tokens")[-1] - run.values("train/tokens")[1] == 3 * 32
    assert run.checkpoints == [2, 5]


def test_a_run_that_diverges_stops_and_keeps_only_good_checkpoints(job):
    settings = job("gpt2") | {"optimizer.lr": 1e30, "train.steps": 9, "checkpoint.every": 1, "log.every": 100}
    assert "optimizer.lr" in cli("train", **settings, output_dir="run", status=1).stderr
    assert cli("status", "run", status=1).stdout.startswith("failed at step 2 of 9; checkpoints: 1")


def test_saved_settings_repeat_a_run_from_random_weights(job):
    first = train("first", job("bert", dropout=0.1) | {"model.pretrained": False, "tokenizer.vocab_size": 200})
    assert_same_run(train("again", {"recipe": first.folder / "config.yaml"}), first)

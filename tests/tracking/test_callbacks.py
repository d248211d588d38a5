"""Plugins' callbacks, and TensorBoard."""

import shutil
from pathlib import Path

import pytest
from support import assert_same_run, json_lines, refusal, train, write_lines
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from accel_train.plugin import CALLBACKS, Callback


@pytest.fixture
def settings(job):
    validated = {"data.validation": write_lines("held.tsv", ["a <b>source</b>\t*its* target"]), "eval.every": 2}
    return job("t5") | validated | {"train.steps": 4, "eval.generate_examples": 1, "generation.max_new_tokens": 3}


@pytest.fixture
def heard(monkeypatch):
    """Registers `listener`, which stops the run at step 2, and `broken`."""
    heard = []

    class Listener(Callback):
        def on_start(self, run):
            heard.append(("start", run.step, run.resumed))

        def on_metrics(self, step, metrics):
            heard.append({"step": step, **metrics})
            self.should_stop = step == 2

        def on_samples(self, step, samples):
            heard.append(("samples", step, samples[0]["input"]))

        def on_end(self, status, summary):
            heard.append(("end", status, sorted(summary)[0]))

    class Broken(Callback):
        def on_metrics(self, step, metrics):
            metrics.clear()
            raise OSError("[red]no route\x1b[2J")

    CALLBACKS.names()
    monkeypatch.setattr(CALLBACKS, "_entries", dict(CALLBACKS._entries))
    CALLBACKS.add("listener", Listener)
    CALLBACKS.add("broken", Broken)
    return heard


@pytest.mark.slow
def test_a_callback_hears_everything_and_may_stop_the_run_and_a_broken_one_may_not(settings, heard):
    stopped = train("run", settings | {"callbacks": "broken,listener"})
    assert (stopped.facts["status"], stopped.checkpoints) == ("stopped", [2])
    assert "as a callback asked" in stopped.messages
    assert stopped.messages.count(r"OSError: [red]no route\x1b[2J") == 1
    run = train("run", settings | {"callbacks": "listener"})
    assert_same_run(run, train("unbroken", settings))
    assert [each for each in heard if isinstance(each, dict)] == json_lines(Path("run/metrics.jsonl").read_text())
    assert [each for each in heard if isinstance(each, tuple)] == [
        *[("start", 0, False), ("samples", 2, "a <b>source</b>"), ("end", "stopped", "best/loss")],
        *[("start", 2, True), ("samples", 4, "a <b>source</b>"), ("end", "finished", "best/loss")],
    ]
    assert not Path("run/wandb").exists()


def test_unknown_names_are_refused_together():
    message = refusal("train", "recipe=bert_mlm", "log.trackers=[wand]", "callbacks=tensorbord")
    assert "log.trackers=wand: there is no such tracker. Did you mean wandb?" in message
    assert "callbacks=tensorbord: there is no such callback. Did you mean tensorboard?" in message


@pytest.mark.slow
def test_tensorboard_shows_each_metric_once_through_a_rewind(settings):
    settings |= {"log.trackers": "tensorboard", "checkpoint.every": 2}
    first = train("run", settings | {"train.stop_after": 1, "log.trackers": None, "log.samples": True})
    assert "log.samples is for W&B, which is off" in first.messages
    train("run", settings | {"train.stop_after": 3})
    shutil.rmtree("run/checkpoints/step-000003")
    run, events = train("run", settings), EventAccumulator("run/tensorboard").Reload()
    metrics = {name for row in json_lines(Path("run/metrics.jsonl").read_text()) for name in row}
    assert set(events.Tags()["scalars"]) == metrics - {"step", "train/stage"}
    for name in events.Tags()["scalars"]:
        expected = [(step, pytest.approx(value)) for step, value in run.series(name)]
        assert [(each.step, each.value) for each in events.Scalars(name)] == expected
    samples = {each.step: each.tensor_proto.string_val[0].decode() for each in events.Tensors("samples/text_summary")}
    assert list(samples) == [2, 4]
    assert "    input:     a <b>source</b>\n" in samples[4]

"""A run that is stopped goes on as if it had not been, and nothing of it is ever overwritten."""

import json
import shutil
import signal

import psutil
import pytest
import torch
from support import assert_same_run, cli, load, refusal, train

from accel_train.generation import predictor
from accel_train.training import checkpointing


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bert", {"optimizer.name": "adamw", "stages.a.share": 0.5, "stages.b.task.mask_probability": 0.4}),
        ("flan", {"optimizer.name": "adafactor", "data.validation_fraction": 0.2, "eval.every": 2}),
        ("summaries", {"optimizer.name": "openai_adam", "train.micro_batch_size": 2}),
        ("gpt2", {"optimizer.name": "adamw", "train.precision": "fp16", "recipe": "gpt2_tweets"}),
    ],
)
def test_stopping_anywhere_changes_nothing(job, name, changes):
    settings = job(name, dropout=0.1, lines=20) | {"optimizer.lr": 1e-3, "train.steps": 8, "log.every": 3} | changes
    for step in (2, 4, 5):
        run = train("run", settings | {"train.stop_after": step})
        assert (run.facts["status"], run.facts["step"]) == ("stopped", step)
    resumed, unbroken = train("run", settings), train("unbroken", settings)
    assert "step-000005" in resumed.messages
    assert_same_run(resumed, unbroken)
    for metric in ("train/tokens", "eval/loss", "train/skipped_steps"):
        assert resumed.series(metric) == unbroken.series(metric)


def test_resuming_needs_neither_the_first_model_nor_the_cache_nor_the_old_path(adam):
    settings = adam | {"model.name": shutil.copytree(adam["model.name"], "start"), "data.cache_dir": "cache"}
    settings |= {"model.pretrained": False, "tokenizer.vocab_size": 200}
    unbroken, _ = train("unbroken", settings), train("run", settings | {"train.stop_after": 3})
    shutil.rmtree("start")
    shutil.rmtree("cache")
    assert_same_run(train("run", settings | {"data.train": adam["data.train"].rename("moved.txt")}), unbroken)


def test_the_clock_saves_and_stops(adam):
    run = train("run", adam | {"train.max_minutes": 1e-9})
    assert (run.facts["status"], run.checkpoints) == ("stopped", [1])
    assert train("run", adam | {"checkpoint.minutes": 1e-9, "checkpoint.keep": 3}).checkpoints == [6, 7, 8]


@pytest.mark.slow
@pytest.mark.parametrize("step", [2, 4])
def test_a_signal_during_validation_saves_at_once_and_the_validation_is_made_up(job, monkeypatch, step):
    settings = job("t5") | {
        "train.steps": 4,
        "eval.every": 2,
        "eval.generate_examples": 2,
        "data.validation_fraction": 0.2,
    }
    decode, calls = predictor.decode, []

    def interrupted(*arguments, **options):
        calls.append(None)
        if 2 * len(calls) == step:
            signal.raise_signal(signal.SIGUSR1)
        return decode(*arguments, **options)

    monkeypatch.setattr(predictor, "decode", interrupted)
    run = train("run", settings)
    assert (run.facts["status"], run.checkpoints[-1]) == ("stopped", step)
    assert step not in dict(run.series("eval/loss"))
    resumed, unbroken = train("run", settings), train("unbroken", settings)
    assert_same_run(resumed, unbroken)
    assert resumed.series("eval/loss") == unbroken.series("eval/loss")


def test_the_best_score_is_only_compared_with_its_like(job):
    settings = job("t5") | {"data.validation_fraction": 0.2, "output_dir": "run"}
    cli("train", **settings | {"train.stop_after": 1})
    assert "eval.max_examples was the default" in refusal("train", **settings | {"eval.max_examples": 1})


def test_a_branch_extends_a_finished_run_in_a_new_folder(adam):
    short = train("short", adam | {"train.steps": 4})
    branch = adam | {"resume": short.folder / "checkpoints/step-000004"}
    before = {path: path.read_bytes() for path in short.folder.rglob("*") if path.is_file()}
    assert "Give a new output_dir" in refusal("train", **branch, output_dir="short")
    assert "Raise train.steps" in refusal("train", **branch | {"train.steps": 4})
    assert "optimizer.name" in refusal("train", **branch | {"optimizer.name": "sgd"})
    assert "not a whole checkpoint" in refusal("train", **branch | {"resume": "short/model"})
    assert "short/checkpoints/step-000004" in refusal("train", **branch | {"resume": "short"})

    train("long", branch | {"train.stop_after": 6})
    long, unbroken = train("long", adam), train("unbroken", adam)
    assert long.series("train/loss") == unbroken.series("train/loss")[4:]
    torch.testing.assert_close(long.weights(), unbroken.weights(), rtol=0, atol=0)
    assert {path: path.read_bytes() for path in short.folder.rglob("*") if path.is_file()} == before


def test_without_the_memory_for_a_copy_a_save_holds_up_the_steps(adam, monkeypatch):
    settings = adam | {"checkpoint.every": 1, "checkpoint.keep": None}
    roomy, memory = train("roomy", settings), psutil.virtual_memory()
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory._replace(available=0))
    monkeypatch.setattr(checkpointing, "_FILE_BYTES", 40_000)
    tight = train("tight", settings | {"train.stop_after": 3})
    assert len(list(tight.folder.glob("checkpoints/step-000003/model-*.safetensors"))) > 1
    assert_same_run(train("tight", settings), roomy)
    for step in range(1, 9):
        one, other = (load(run.folder / f"checkpoints/step-{step:06d}").state_dict() for run in (roomy, tight))
        torch.testing.assert_close(one, other, rtol=0, atol=0)


def test_an_extended_run_keeps_its_parent_s_warm_up(job):
    settings = job("bert") | {"schedule.name": "linear", "schedule.warmup": 0.5, "train.steps": 4}
    train("short", settings | {"train.stop_after": 1})
    longer = settings | {"train.steps": 6}
    train("longer", longer | {"resume": "short/checkpoints/step-000001", "train.stop_after": 2})
    assert train("longer", longer).values("train/lr") == pytest.approx([0.05, 0.05, 0.0375, 0.025, 0.0125])

    again = settings | {"train.steps": 22, "resume": "longer/checkpoints/step-000006", "train.stop_after": 7}
    assert train("longest", again).values("train/lr") == pytest.approx([0.05 * 16 / 20])
    assert train("asked", again | {"schedule.warmup": 10}).values("train/lr") == pytest.approx([0.05 * 7 / 10])


@pytest.mark.parametrize(
    ("length", "is_copied"), [("train.epochs", False), ("train.epochs", True), ("train.steps", True)]
)
def test_a_checkpoint_that_does_not_say_how_long_its_run_was_is_extended_too(job, length, is_copied):
    """Release 0.1 wrote such checkpoints."""
    settings = job("bert", lines=20) | {"schedule.warmup": 0.5, "train.steps": None}
    run = train("short", settings | {length: 2})
    checkpoint = run.folder / f"checkpoints/step-{run.facts['step']:06d}"
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    del manifest["state"]["warmup_horizon"]
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    parent = shutil.copytree(checkpoint, "copy") if is_copied else checkpoint
    longer = train("longer", settings | {length: 20, "resume": parent, "train.stop_after": run.facts["step"] + 1})
    assert longer.values("train/lr") == [0.05]

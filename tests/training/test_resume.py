"""A run that is stopped goes on as if it had not been, and nothing of it is ever overwritten."""

import json
import resource
import shutil
import signal
from pathlib import Path

import psutil
import pytest
import torch
from support import Run, assert_same_run, cli, load, refusal, train

from accel_train.inference import predictor
from accel_train.storage.checkpoints import Checkpoints
from accel_train.storage.journal import Journal
from accel_train.storage.run_folder import RunFolder
from accel_train.training import checkpointing


@pytest.fixture
def adam(job):
    return job("bert", dropout=0.1) | {"optimizer.name": "adamw", "optimizer.lr": 1e-3, "train.steps": 8}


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


@pytest.mark.parametrize("fault", ["flipped bit", "missing file", "empty manifest"])
def test_a_damaged_checkpoint_is_passed_over_and_kept(adam, fault):
    settings = adam | {"checkpoint.every": 2}
    newest = train("run", settings | {"train.stop_after": 6}).folder / "checkpoints/step-000006"
    if fault == "flipped bit":
        content = (newest / "optimizer.safetensors").read_bytes()
        (newest / "optimizer.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    elif fault == "missing file":
        (newest / "tokenizer.json").unlink()
    else:
        (newest / "manifest.json").write_text("")
    with Path("run/metrics.jsonl").open("a") as cut_short:
        cut_short.write('{"step": 7, "train/lo')
    run = train("run", settings)
    assert "step-000006 is passed over" in run.messages
    assert Path("run/checkpoints/damaged/step-000006-1/model.safetensors").exists()
    assert_same_run(run, train("unbroken", settings))


@pytest.mark.parametrize(("keep", "expected"), [(2, [6, 8]), (None, [2, 4, 6, 8]), (0, [])])
def test_old_checkpoints_are_pruned(adam, keep, expected):
    assert train("run", adam | {"checkpoint.every": 2, "checkpoint.keep": keep}).checkpoints == expected


def test_the_clock_saves_and_stops(adam):
    run = train("run", adam | {"train.max_minutes": 1e-9})
    assert (run.facts["status"], run.checkpoints) == ("stopped", [1])
    assert train("run", adam | {"checkpoint.minutes": 1e-9, "checkpoint.keep": 3}).checkpoints == [6, 7, 8]


def test_steps_sort_as_numbers(tmp_path):
    for name in ("step-1000000", "step-999000", "step-000010.bak"):
        (tmp_path / name).mkdir()
    assert Checkpoints(tmp_path).steps() == [999_000, 1_000_000]


def test_a_failed_save_ends_the_run_and_spares_the_last_checkpoint(adam):
    settings = adam | {"checkpoint.every": 2, "checkpoint.keep": 1}
    run, limits = train("run", settings | {"train.stop_after": 2}), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))  # the weights fit; the optimizer's state does not
    try:
        message = cli("train", **settings, output_dir="run", status=1).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "step-000004 could not be written" in message
    assert (run.facts["status"], [path.name for path in Path("run/checkpoints").iterdir()]) == (
        "failed",
        ["step-000002"],
    )
    assert_same_run(train("run", settings), train("unbroken", settings))


def test_the_same_command_finds_its_run_and_a_changed_one_starts_another(adam):
    cli("train", **adam | {"train.stop_after": 2})
    assert "Resuming" in cli("train", **adam | {"log.every": 4}).stderr
    assert "already finished" in cli("train", **adam).stderr
    (first,) = Path("runs").glob("bert_mlm-????????")
    assert cli("status", first).stdout.startswith("finished at step 8 of 8")
    cli("train", **adam | {"seed": 1})
    assert len(list(Path("runs").iterdir())) == 2


def test_other_settings_or_data_are_refused_and_restart_keeps_the_old_run(adam):
    old = train("run", adam).values("train/loss")
    assert "train.batch_size was 7 and is now 5" in refusal("train", **adam | {"train.batch_size": 5}, output_dir="run")
    with adam["data.train"].open("a") as file:
        file.write("One more line.\n")
    assert "data.train has other content" in refusal("train", **adam, output_dir="run")
    refusal("train", **adam | {"data.max_length": 9999}, output_dir="run", resume="restart")
    assert not Path("run.old-1").exists()
    assert train("run", adam | {"resume": "restart"}).facts["train_records"] == 41
    assert (Run("run.old-1").values("train/loss"), Run("run.old-1").checkpoints) == (old, [8])


def test_a_folder_with_someone_elses_model_is_refused(adam):
    Path("run/model").mkdir(parents=True)
    assert "is not a run folder, yet holds model" in refusal("train", **adam, output_dir="run")


def test_two_runs_cannot_share_a_folder(adam):
    with RunFolder(Path("run")).claimed():
        assert "Another run is using" in refusal("train", **adam, output_dir="run")


def test_a_newer_format_is_refused_rather_than_taken_for_damage(adam):
    manifest = train("run", adam | {"train.stop_after": 2}).folder / "checkpoints/step-000002/manifest.json"
    manifest.write_text(json.dumps({"format": 2}))
    assert "newer accel-train" in refusal("train", **adam, output_dir="run")
    assert manifest.exists()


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
    assert "not a whole checkpoint" in refusal("train", **branch | {"resume": "short"})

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


def test_a_lost_best_checkpoint_gives_way_to_the_last(job):
    settings = job("t5") | {"data.validation_fraction": 0.2, "eval.every": 1, "optimizer.lr": 0}
    run = train("run", settings | {"train.stop_after": 2})
    shutil.rmtree(run.folder / "checkpoints/step-000001")
    assert "has the last weights instead" in train("run", settings).messages
    assert run.facts["status"] == "finished"


def test_a_disk_that_fills_between_checkpoints_ends_the_run_clearly(adam, monkeypatch):
    run = train("run", adam | {"train.stop_after": 2})
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", lambda *_: Path("/dev/full").write_text("line"))
        assert "The disk is full" in cli("train", **adam, output_dir="run", status=1).stderr
    assert (run.facts["status"], run.checkpoints) == ("failed", [2])

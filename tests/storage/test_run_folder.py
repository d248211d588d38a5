"""A command finds its own run, and overwrites no other."""

import os
from pathlib import Path

from support import Run, cli, refusal, train, write_lines

from accel_train.storage.journal import Journal
from accel_train.storage.run_folder import RunFolder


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


def test_a_disk_that_fills_between_checkpoints_ends_the_run_clearly(adam, monkeypatch):
    run = train("run", adam | {"train.stop_after": 2})
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "append", lambda *_: Path("/dev/full").write_text("line"))
        assert "The disk is full" in cli("train", **adam, output_dir="run", status=1).stderr
    assert (run.facts["status"], run.checkpoints) == ("failed", [2])


def test_another_programs_run_json_is_refused(job):
    Path("theirs").mkdir()
    write_lines("theirs/run.json", [{"id": 1}])
    for command in (["status", "theirs"], ["report", "theirs"]):
        assert "run.json was not written by accel-train" in refusal(*command)
    assert "run.json was not written by accel-train" in refusal("train", **job("bert"), output_dir="theirs")


def test_a_restart_keeps_the_old_run_on_its_own_mount(job, monkeypatch):
    train("run", job("bert"))
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "run")
    train("run", job("bert") | {"resume": "restart", "train.steps": 2})
    assert (Run("run/old-1").facts["step"], Run("run").facts["step"]) == (3, 2)

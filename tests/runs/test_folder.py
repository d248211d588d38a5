"""A command finds its own run, and overwrites no other."""

import os
import resource
from pathlib import Path

import pytest
from support import Run, cli, refusal, train, write_lines

from accel_train.runs.folder import JsonLinesLog, RunFolder


def test_the_same_command_finds_its_run_and_a_changed_one_starts_another(adam):
    cli("train", **adam | {"train.stop_after": 2})
    assert "Resuming" in cli("train", **adam | {"log.every": 4}).stderr
    assert "already finished" in cli("train", **adam).stderr
    (first,) = Path("runs").glob("bert_mlm-????????")
    assert cli("status", first).stdout.startswith("finished at step 8 of 8")
    cli("train", **adam | {"seed": 1})
    assert len(list(Path("runs").iterdir())) == 2


@pytest.mark.slow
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
    with RunFolder(Path("run")).locked():
        assert "Another run is using" in refusal("train", **adam, output_dir="run")


def test_a_full_disk_under_the_metrics_and_samples_ends_no_run(job):
    settings = job("bert") | {"data.validation_fraction": 0.2, "eval.generate_examples": 1}
    train("run", settings | {"train.stop_after": 1})
    for name in ("metrics.jsonl", "samples.jsonl"):
        Path("run", name).unlink(missing_ok=True)
        Path("run", name).symlink_to("/dev/full")
    run = train("run", settings)
    assert (run.facts["status"], run.checkpoints[-1]) == ("finished", 3)
    assert run.messages.count("The disk under run/metrics.jsonl is full") == 1
    assert "run/metrics.jsonl lacks its last 3 lines" in run.messages


def test_a_line_that_does_not_fit_is_not_torn_and_is_written_when_there_is_room():
    path, limits = Path("metrics.jsonl"), resource.getrlimit(resource.RLIMIT_FSIZE)
    journal = JsonLinesLog(path)
    journal.append(1, {"text": "x" * 100_000})
    whole = path.read_bytes()
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) + 5, limits[1]))
    try:
        journal.append(2, {"loss": 0.5})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), journal.rows()[-1]) == (whole, {"step": 2, "loss": 0.5})
    journal.append(3, {"loss": 0.25})
    assert [row["step"] for row in JsonLinesLog(path)] == [1, 2, 3]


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

"""Real processes that are signalled and killed."""

import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import (
    ADAM,
    PATIENCE,
    Run,
    assert_same_run,
    cli,
    kill,
    launched,
    train,
    wait_for_step,
)

from accel_train.config.settings import TrainSettings
from accel_train.storage.run_folder import RunFolder
from accel_train.training.stopping import Stopper

ORPHAN = """
import os, time
from accel_train.config.settings import TrainSettings
from accel_train.training.stopping import Stopper

parent, stopper = os.getppid(), Stopper(TrainSettings())
print(stopper.wants_stop(1), flush=True)
while os.getppid() == parent:
    time.sleep(0.01)
print(stopper.wants_stop(1))
"""


def test_a_signal_saves_and_a_kill_loses_nothing(job):
    settings = job("bert", dropout=0.1) | ADAM | {"train.steps": 300}
    with launched({"run": settings}, "single", 1) as process:
        wait_for_step(process, "run", 3)
        process.send_signal(signal.SIGTERM)
        process.wait(PATIENCE)
        deadline = time.monotonic() + PATIENCE
        while RunFolder(Path("run")).is_claimed():  # Accelerate 1.15's launcher ends before the run does
            assert time.monotonic() < deadline
            time.sleep(0.02)
    run = Run("run")
    assert (run.facts["status"], run.checkpoints) == ("stopped", [run.facts["step"]])

    with launched({"run": settings | {"checkpoint.every": 1, "checkpoint.keep": 1}}, "single", 1) as process:
        wait_for_step(process, "run", run.facts["step"] + 5)
        kill(process)
    assert cli("status", "run", status=1).stdout.startswith("interrupted")
    assert_same_run(train("run", settings), train("unbroken", settings))


def test_a_signal_to_one_rank_stops_all_and_a_death_ends_all(job, monkeypatch):
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "0")
    settings = job("bert") | {"train.steps": 10**6}

    def second_rank(process):
        return next(child for child in process.children() if child.environ().get("RANK") == "1")

    with launched({"stopped": settings, "killed": settings}) as process:
        wait_for_step(process, "stopped", 5)
        second_rank(process).send_signal(signal.SIGUSR1)
        wait_for_step(process, "killed", 5)
        second_rank(process).kill()
        assert process.wait(PATIENCE) != 0
    run = Run("stopped")
    assert (run.facts["status"], run.facts["world_size"], run.checkpoints) == ("stopped", 2, [run.facts["step"]])
    assert "the launcher kills the run 0 s after SIGTERM" in process.log.read_text()


@pytest.mark.parametrize(("parent", "stops"), [("accelerate", True), ("shell", False)])
def test_a_run_stops_with_its_launcher_and_outlives_any_other_parent(monkeypatch, parent, stops):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    Path(parent).write_text(f"{shlex.quote(sys.executable)} -c {shlex.quote(ORPHAN)}; :")
    with subprocess.Popen(["sh", parent, "launch"], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "False\n"
        process.kill()
        assert process.stdout.readline() == f"{stops}\n"


@pytest.mark.parametrize("under_launcher", [False, True])
def test_ctrl_c_says_how_long_the_launcher_waits(monkeypatch, capfd, under_launcher):
    monkeypatch.delenv("ACCELERATE_MIXED_PRECISION", raising=False)
    if under_launcher:
        monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    stopper = Stopper(TrainSettings())
    with stopper.listening():
        signal.raise_signal(signal.SIGINT)
    assert stopper.signalled()
    assert ("The launcher waits only 5 s" in capfd.readouterr().err) is under_launcher

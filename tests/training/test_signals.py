"""Real processes that are signalled and killed."""

import signal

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
from accel_train.training.stopping import Stopper


def test_a_signal_saves_and_a_kill_loses_nothing(job):
    settings = job("bert", dropout=0.1) | ADAM | {"train.steps": 300}
    with launched({"run": settings}, "single", 1) as process:
        wait_for_step(process, "run", 3)
        process.send_signal(signal.SIGTERM)
        process.wait(PATIENCE)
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

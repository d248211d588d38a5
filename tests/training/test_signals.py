"""Real processes that are signalled and killed."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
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
from accel_train.distributed import launcher
from accel_train.runs.folder import RunFolder
from accel_train.tracking.callbacks import CallbackList
from accel_train.training.stopping import Stopper

LISTENER = """
from accel_train.config.settings import TrainSettings
from accel_train.console import say
from accel_train.training.stopping import Stopper

stopper = Stopper(TrainSettings())
with stopper.listening():
    print("listening", flush=True)
    input()
    say("step 1")
    print(stopper.wants_stop(1))
"""


SLOW = """
import time
from accel_train.training import checkpointing

write = checkpointing._write_file

def slowly(path, tensors):
    time.sleep(6 * path.name.startswith("model"))
    return write(path, tensors)

checkpointing._write_file = slowly
"""


@pytest.fixture(autouse=True)
def _hangups_are_heard():
    """Even if the tests run under nohup, whose ignoring of SIGHUP every process that they start would inherit."""
    before = signal.signal(signal.SIGHUP, lambda *_: None)  # unlike ignoring, a handler is not inherited
    yield
    signal.signal(signal.SIGHUP, before)


@contextmanager
def listening(prefix=(), stderr=None):
    """A process that stands for a run in the midst of a step, and starts far sooner."""
    command = [*prefix, sys.executable, "-c", LISTENER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        assert process.stdout.readline() == "listening\n"
        yield process


def stops(process):
    """Ends its step. None if it died."""
    print(file=process.stdin, flush=True)
    return {"True\n": True, "False\n": False}.get(process.stdout.readline())


def wait_for_end(folder):
    """Of the run, which may outlast its launcher."""
    deadline = time.monotonic() + PATIENCE
    while RunFolder(Path(folder)).is_locked():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.launch
def test_a_signal_saves_and_a_kill_loses_nothing(job):
    settings = job("bert", dropout=0.1) | ADAM | {"train.steps": 150}
    with launched({"run": settings}, "single", 1) as process:
        wait_for_step(process, "run", 3)
        process.send_signal(signal.SIGTERM)
        wait_for_end("run")
    run = Run("run")
    assert (run.facts["status"], run.checkpoints) == ("stopped", [run.facts["step"]])

    with launched({"run": settings | {"checkpoint.every": 1, "checkpoint.keep": 1}}, "single", 1) as process:
        wait_for_step(process, "run", run.facts["step"] + 5)
        kill(process)
    assert cli("status", "run", status=1).stdout.startswith("interrupted")
    assert_same_run(train("run", settings), train("unbroken", settings))


@pytest.mark.launch
def test_the_launcher_waits_for_a_save_that_outlasts_its_five_seconds(job):
    Path("slow.py").write_text(SLOW)
    settings = job("bert") | {"train.steps": 10**6, "checkpoint.every": 0}
    with launched({"run": settings | {"plugins": "./slow.py"}}, "single", 1) as process:
        wait_for_step(process, "run", 3)
        process.send_signal(signal.SIGTERM)
        process.wait(PATIENCE)
        wait_for_end("run")
    step = Run("run").facts["step"]
    assert (Run("run").facts["status"], Run("run").checkpoints) == ("stopped", [step])
    assert train("run", settings | {"train.stop_after": step + 1}).checkpoints == [step, step + 1]


@pytest.mark.launch
@pytest.mark.parametrize("redirection", [">/dev/full 2>&1", "2>/dev/full"])
def test_a_full_disk_under_the_launcher_s_log_ends_no_run(job, redirection):
    with launched({"run": job("bert")}, "single", 1, prefix=["sh", "-c", f'exec "$@" {redirection}', "sh"]) as process:
        deadline = time.monotonic() + PATIENCE
        while not Path("run/run.json").exists():
            assert time.monotonic() < deadline
            time.sleep(0.02)
        wait_for_end("run")
        assert (process.wait(PATIENCE) == 0) is ("2>&1" in redirection)  # otherwise the launcher dies of relaying
    assert Run("run").facts["status"] == "finished"


@pytest.mark.launch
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
    assert ("the launcher kills the run 0 s" in process.log.read_text()) is (torch.__version__ >= "2.12")


@pytest.mark.launch
def test_a_run_saves_when_its_launcher_is_killed(job):
    """Every step prints a line, into a pipe that the launcher no longer reads."""
    with launched({"run": job("bert") | {"train.steps": 5000}}, "single", 1) as process:
        wait_for_step(process, "run", 3)
        process.kill()
        wait_for_end("run")
    run = Run("run")
    assert (run.facts["status"], run.checkpoints) == ("stopped", [run.facts["step"]])


def test_a_run_outlives_a_parent_that_is_no_launcher(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    with listening(["sh", "-c", '"$@"; :', "sh"]) as process:
        process.kill()
        process.wait()
        assert stops(process) is False


@pytest.mark.parametrize(
    ("channel", "number"), [(os.pipe, signal.SIGINT), (os.openpty, signal.SIGHUP), (os.pipe, None), (os.openpty, None)]
)
def test_messages_that_nobody_is_left_to_read_do_not_end_the_process(channel, number):
    reader, writer = channel()
    with listening(stderr=writer) as process:
        os.close(writer)
        os.close(reader)
        if number:
            process.send_signal(number)
        assert stops(process) is bool(number)
    assert process.returncode == 0


def test_a_full_disk_under_the_messages_does_not_end_the_process():
    with Path("/dev/full").open("w") as full, listening(stderr=full) as process:
        assert stops(process) is False
    assert process.returncode == 0


def test_under_nohup_a_closed_terminal_stops_nothing():
    with listening(["nohup"]) as process:
        process.send_signal(signal.SIGHUP)
        assert stops(process) is False


@pytest.mark.parametrize(("version", "seconds"), [("2.11.0+cu128", 30), ("2.12.0a0", 90)])
def test_ctrl_c_says_how_long_the_launcher_waits(monkeypatch, capfd, version, seconds):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "90")
    monkeypatch.setattr(launcher, "version", lambda _: version)
    stopper = Stopper(TrainSettings())
    with stopper.listening():
        signal.raise_signal(signal.SIGINT)
    assert stopper.signalled()
    assert f"The launcher waits only {seconds} s" in capfd.readouterr().err


@pytest.mark.parametrize(("number", "preempted"), [(signal.SIGTERM, True), (signal.SIGINT, False), (None, False)])
def test_trackers_hear_of_a_preemption_before_the_save(job, monkeypatch, number, preempted):
    heard = []
    monkeypatch.setattr(CallbackList, "metrics", lambda *_: number and signal.raise_signal(number))
    monkeypatch.setattr(CallbackList, "preempted", lambda _: heard.append(Run("run").checkpoints))
    assert train("run", job("bert") | {"train.stop_after": 2}).facts["status"] == "stopped"
    assert heard[:1] == ([[]] if preempted else [])

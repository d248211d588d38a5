"""Real processes, under `accelerate launch`."""

import signal

import psutil
import pytest
from support import (
    PATIENCE,
    Run,
    assert_same_run,
    assert_trains_as_plain_pytorch,
    cli,
    kill,
    launch,
    launched,
    train,
    wait_for_step,
)

pytestmark = pytest.mark.slow


def test_ddp_gives_the_run_of_one_process(job):
    settings = job("flan") | {"train.batch_size": 5, "train.micro_batch_size": 2, "optimizer.max_grad_norm": 0.05}
    settings |= {"data.validation": settings["data.train"], "eval.generate_examples": 3, "eval.max_examples": 5}
    two, one = launch("two", settings), train("one", settings)
    assert (two.facts["backend"], two.facts["world_size"]) == ("ddp", 2)
    assert_trains_as_plain_pytorch(two, settings)
    for metric in ("train/tokens", "eval/loss", "eval/chrf"):
        assert two.values(metric) == pytest.approx(one.values(metric), rel=1e-4)


def test_a_signal_saves_and_a_kill_loses_nothing(job):
    settings = job("bert", dropout=0.1) | {"optimizer.name": "adamw", "optimizer.lr": 1e-3, "train.steps": 300}
    with launched("run", settings, "single", 1) as process:
        wait_for_step(process, "run", 3)
        process.children()[0].send_signal(signal.SIGTERM)
        assert process.wait(PATIENCE) == 0
    run = Run("run")
    assert (run.facts["status"], run.checkpoints) == ("stopped", [run.facts["step"]])
    cores = min(psutil.cpu_count(logical=False), len(psutil.Process().cpu_affinity()))
    assert f"CPU, {cores} thread" in process.log.read_text()  # not the launcher's default of one

    with launched("run", settings | {"checkpoint.every": 1, "checkpoint.keep": 1}, "single", 1) as process:
        wait_for_step(process, "run", run.facts["step"] + 5)
        kill(process)
    assert cli("status", "run", status=1).stdout.startswith("interrupted")
    assert_same_run(train("run", settings), train("unbroken", settings))

"""Precision, and the choice of a matrix library."""

import pytest
from support import (
    cli,
    refusal,
    train,
)

from accel_train.kernels import matmul
from accel_train.runs.checkpoints import saved_state


def test_tf32_is_refused_without_a_gpu(job, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert "needs an NVIDIA GPU" in refusal("train", **job("bert") | {"train.precision": "tf32"})


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_real_and_close(job, precision):
    settings = job("gpt2") | {"optimizer.lr": 0.01}
    full, mixed = train("full", settings), train("mixed", settings | {"train.precision": precision})
    assert mixed.facts["precision"] == precision
    assert mixed.values("train/loss") != full.values("train/loss")
    assert mixed.values("train/loss") == pytest.approx(full.values("train/loss"), rel=0.01)
    assert mixed.values("train/grad_norm") == pytest.approx(full.values("train/grad_norm"), rel=0.05)


@pytest.mark.parametrize(("name", "expected"), [("bert", ["fp16"]), ("t5", ["bf16", "fp32"])])
def test_auto_takes_the_launchers_precision_but_never_gives_t5_fp16(job, monkeypatch, name, expected):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert train("run", job(name) | {"train.precision": "auto"}).facts["precision"] in expected


@pytest.mark.quick
def test_fp16_skips_the_steps_that_overflow_and_says_so(job):
    run = train(
        "run", job("bert") | {"train.precision": "fp16", "train.batch_size": 1, "data.max_length": 3, "train.steps": 10}
    )
    skipped, norms = run.values("train/skipped_steps")[-1], run.values("train/grad_norm")
    assert 0 < skipped == norms.count(None) < 10
    assert run.values("train/loss_scale")[-1] == 2 ** (16 - skipped)
    assert all(each.isfinite().all() for each in run.weights().values())


def test_a_run_whose_steps_are_all_skipped_fails(job):
    settings = job("bert") | {"train.precision": "fp16", "train.batch_size": 1, "data.max_length": 3, "train.steps": 1}
    assert "Every step overflowed" in cli("train", **settings, status=1).stderr


def test_runs_on_one_machine_use_the_same_library_however_noisy_its_timing(job, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(matmul, "onednn_is_faster", lambda: next(verdicts))
    runs = [train(folder, job("bert") | {"data.cache_dir": "cache"}) for folder in ("first", "second")]
    assert [saved_state(run.folder / "checkpoints/step-000003").onednn for run in runs] == [True, True]

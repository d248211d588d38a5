"""Precision, memory, and the choice of a device and of a matrix library."""

import pytest
import torch
import transformers
from support import (
    cli,
    refusal,
    train,
)

from accel_train.config.resolving import resolve
from accel_train.distributed.hardware import Hardware, explaining_oom
from accel_train.distributed.world import device_type
from accel_train.errors import RunError, UserError
from accel_train.kernels import matmul
from accel_train.runs.checkpoints import saved_state

CUDA, GIB = torch.device("cuda"), 2**30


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


@pytest.mark.slow
@pytest.mark.parametrize(("name", "expected"), [("bert", ["fp16"]), ("t5", ["bf16", "fp32"])])
def test_auto_takes_the_launchers_precision_but_never_gives_t5_fp16(job, monkeypatch, name, expected):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    # Or this process would take all the cores for good, and later tests would round otherwise than a launched run.
    monkeypatch.setattr("accel_train.distributed.launcher.chose_one_thread", lambda: False)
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


def test_a_gpu_without_bf16_refuses_it_or_takes_fp16(monkeypatch):
    def chosen(precision):
        settings = resolve(["recipe=bert_mlm", f"train.precision={precision}"]).settings
        return Hardware.choose(CUDA, settings, transformers.BertConfig()).precision

    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: including_emulation)
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    assert chosen("auto") == "fp16"
    with pytest.raises(UserError, match="Give fp16"):
        chosen("bf16")


@pytest.mark.parametrize(("free", "expected"), [(69, 80), (68.5, 80), (30, 40)])
def test_a_gpu_counts_whole_unless_another_program_holds_part_of_it(monkeypatch, free, expected):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (int(free * GIB), 80 * GIB))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 10 * GIB)
    assert Hardware(CUDA, "bf16").memory() == expected * GIB


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "NCCL error: unhandled cuda error. Last error: Failed to CUDA calloc 6291456 bytes",
        "MPS backend out of memory (MPS allocated: 17.9 GB)",
    ],
)
def test_each_librarys_lack_of_memory_gets_the_remedy(message):
    with pytest.raises(RunError, match="micro_batch_size=4"), explaining_oom(8):
        raise RuntimeError(message)


@pytest.mark.parametrize(
    ("variable", "expected"), [("NOTHING", "mps"), ("ACCELERATE_USE_CPU", "cpu"), ("ACCELERATE_USE_FSDP", "cpu")]
)
def test_a_mac_takes_its_gpu(monkeypatch, variable, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setenv(variable, "true")
    assert device_type() == expected

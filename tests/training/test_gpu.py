"""What only a CUDA device can show. They need neither `datasets`, `evaluate`, `wandb` nor `deepspeed`."""

import pytest
import torch
from support import assert_same_update, assert_trains_as_plain_pytorch, load, train

from accel_train.kernels.switches import Kernels, kernels_on
from accel_train.training import compiling, loop

pytestmark = pytest.mark.gpu
JOBS = ["bert", "gpt2", "llama", "summaries", "t5"]


@pytest.mark.parametrize(("name", "needless"), [("t5", "fused_norm"), ("bert", "padded_attention")])
def test_every_kernel_passes_its_check(job, name, needless):
    run = train("run", job(name, dropout=0.1) | {"train.precision": "bf16"})
    assert "turned off" not in run.messages
    assert kernels_on(torch.device("cuda")) == Kernels(*(each != needless for each in Kernels._fields))


@pytest.mark.parametrize("name", JOBS)
def test_fp32_on_a_gpu_is_plain_pytorch_on_a_cpu(job, name):
    settings = job(name)
    assert_trains_as_plain_pytorch(train("run", settings), settings)


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ["bert", "llama", "summaries"])
def test_each_precision_stays_near_fp32(job, name, precision):
    exact, run = train("exact", job(name)), train("run", job(name) | {"train.precision": precision})
    assert run.facts["fast_path"]
    assert run.values("train/loss")[0] == pytest.approx(exact.values("train/loss")[0], rel=0.01)
    if precision != "fp16":  # its first steps may overflow, and be skipped
        assert run.values("train/grad_norm") == pytest.approx(exact.values("train/grad_norm"), rel=0.05)


@pytest.mark.parametrize("optimizer", ["adamw", "adafactor", "openai_adam"])
@pytest.mark.parametrize("name", JOBS)
def test_a_step_never_waits_for_the_device(job, name, optimizer, monkeypatch):
    step = loop.train_step

    def watched(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(loop, "train_step", watched)
    own = {"train.precision": "bf16", "optimizer.name": optimizer, "optimizer.lr": 1e-3, "optimizer.max_grad_norm": 1}
    assert train("run", job(name, dropout=0.1) | own).facts["status"] == "finished"


def test_compiling_changes_no_result(job):
    settings = job("summaries")
    plain, compiled = train("plain", settings), train("compiled", settings | {"train.compile": True})
    start = load(settings["model.name"]).state_dict()
    assert_same_update(load(compiled.model).state_dict(), load(plain.model).state_dict(), start)


@pytest.mark.parametrize(("name", "graphs"), [("llama", False), ("llama", True), ("t5", True), ("gpt2", True)])
def test_compiled_blocks_and_their_graphs_follow_the_plain_ones(job, monkeypatch, name, graphs):
    settings = job(name) | {"train.precision": "bf16", "train.steps": 6, "train.micro_batch_size": 4}
    plain = train("plain", settings | {"train.compile": False})
    monkeypatch.setattr(compiling, "_forecast", lambda *_: (True, graphs, True))
    compiled = train("compiled", settings | {"train.compile": True})
    assert "turned off" not in compiled.messages
    assert compiled.values("train/grad_norm") == pytest.approx(plain.values("train/grad_norm"), rel=0.05)


def test_a_compiled_t5_with_relu_follows_the_plain_one(job):
    settings = job("t5") | {"model.pretrained": False, "model.config.feed_forward_proj": "relu"}
    plain, compiled = (train(f"run-{each}", settings | {"train.compile": each}) for each in (False, True))
    assert compiled.values("train/grad_norm") == pytest.approx(plain.values("train/grad_norm"), rel=0.01)


def test_compiled_and_checkpointed_dropout_resumes_exactly(job):
    settings = job("gpt2", dropout=0.1) | {"train.precision": "bf16", "train.compile": True}
    settings |= {"train.gradient_checkpointing": True}
    whole = train("whole", settings)
    train("resumed", settings | {"train.stop_after": 1})
    assert train("resumed", settings).values("train/loss") == pytest.approx(whole.values("train/loss"), rel=1e-4)

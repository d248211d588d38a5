import copy
from dataclasses import replace

import pytest
import torch
from support import (
    assert_trains_as_plain_pytorch,
    refusal,
    train,
)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "checkpointing"), [("summaries", False), ("t5", True)])
def test_compiled_blocks_give_the_same_gradients(job, monkeypatch, name, checkpointing):
    """T5's encoder and decoder share compiled code, so a block could be recomputed by the other's variant."""
    from torch._dynamo.utils import counters

    counters.clear()
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "AOT_EAGER")  # the whole graph, without a C++ compiler
    settings = job(name) | {"train.gradient_checkpointing": checkpointing}
    assert_trains_as_plain_pytorch(train("run", settings), settings)
    assert checkpointing or counters["aot_autograd"]["ok"] > 0


def test_a_failure_to_compile_is_reported_or_refused(job, monkeypatch):
    def broken(graph, inputs):
        raise OSError("no compiler here")

    torch._dynamo.reset()
    torch._dynamo.register_backend(broken)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "BROKEN")
    run = train("run", job("summaries"))
    assert_trains_as_plain_pytorch(run, job("summaries"))
    assert run.messages.count("no compiler here") == 1
    assert "train.compile=true, but" in refusal("train", **job("summaries") | {"train.compile": True})


def test_auto_compiles_only_a_long_run_on_a_gpu(job, monkeypatch):
    from accel_train.training import compiling

    compiled, repays = [], compiling._repays

    def as_on_a_gpu(plan, backend):
        assert not repays(plan, backend)
        pretending = copy.copy(backend)
        pretending.hardware = replace(backend.hardware, device=torch.device("cuda"))
        compiled.append(repays(plan, pretending))

    monkeypatch.setattr(compiling, "_repays", as_on_a_gpu)
    for steps in (10**6, 10**11):  # of some 3e7 operations each
        train(f"run-{steps}", job("bert") | {"train.steps": steps, "train.stop_after": 1})
    assert compiled == [False, True]

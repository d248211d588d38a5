import re

import pytest
import torch
from support import assert_trains_as_plain_pytorch, cli, train

from accel_train.distributed.hardware import Hardware, host_memory
from accel_train.models.networks.flat import Flat
from accel_train.plan.memory import USABLE, MemoryPlanner


@pytest.fixture
def passes(monkeypatch):
    """For each real forward pass: its tokens, and the bytes that it kept for the backward one."""
    seen, loss = [], Flat.cross_entropy

    def watched(network, inputs):
        if torch._guards.active_fake_mode():
            return loss(network, inputs)
        kept, weights = {}, {each.data_ptr() for each in network.parameters()}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            result = loss(network, inputs)
        tokens = inputs.arguments.get("flat", inputs.arguments)["input_ids"].numel()
        seen.append((tokens, sum(kept[at] for at in kept.keys() - weights)))
        return result

    monkeypatch.setattr(Flat, "cross_entropy", watched)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("bert", {}),
        ("gpt2", {}),
        ("gpt2", {"model.lora.rank": 4, "task.bos_token": "<|start|>"}),
        ("labels", {"model.lora.rank": 4}),
    ],
)
def test_auto_fills_a_small_memory_without_passing_it(job, passes, monkeypatch, name, own):
    size, settings = 4 * 2**20, job(name, dropout=0.1, lines=200) | {"train.batch_size": 64, "train.steps": 1}
    monkeypatch.setattr(Hardware, "memory", lambda _: size)
    run = train("run", settings | own | {"optimizer.name": "adamw"})
    room = USABLE * size - (4 if own else 16) * sum(each.numel() for each in run.weights().values())
    assert "cannot be traced" not in run.messages
    assert room / 4 < max(kept for tokens, kept in passes if tokens > 64) < room


@pytest.mark.slow
def test_a_trace_is_remembered_for_its_own_shapes(job, monkeypatch):
    traces, traced = [], MemoryPlanner.pass_bytes
    monkeypatch.setattr(MemoryPlanner, "pass_bytes", lambda *arguments: traces.append(1) or traced(*arguments))
    monkeypatch.setattr(Hardware, "memory", lambda _: 4 * 2**20)
    settings, counts = job("bert") | {"train.steps": 1, "data.cache_dir": "cache"}, []
    for number, length in enumerate([32, 32, 20]):
        train(f"run-{number}", settings | {"data.max_length": length})
        counts.append(len(traces))
    assert 0 < counts[0] == counts[1] < counts[2]


@pytest.mark.slow
def test_eval_can_be_the_first_to_trace(trained, monkeypatch):
    folder, traces, traced = trained("bert").folder, [], MemoryPlanner.pass_bytes
    monkeypatch.setattr(MemoryPlanner, "pass_bytes", lambda *arguments: traces.append(1) or traced(*arguments))
    monkeypatch.setattr(Hardware, "memory", lambda _: 4 * 2**20)
    assert "cannot be traced" not in cli("eval", folder, "data.cache_dir=cache", "eval.baselines=false").stderr
    assert traces


def test_running_out_of_memory_names_a_size_that_fits(job, monkeypatch):
    settings, forward = job("bert"), Flat.forward

    def greedy(network, inputs):
        torch.empty(2**60 * (inputs.arguments["input_ids"].numel() > 100), dtype=torch.uint8)
        return forward(network, inputs)

    monkeypatch.setattr(Flat, "forward", greedy)
    message = cli("train", **settings, output_dir="run", status=1).stderr
    (size,) = re.findall(r"Out of memory.*train\.micro_batch_size=(\d+)", message)
    assert_trains_as_plain_pytorch(train("run", settings | {"train.micro_batch_size": size}), settings)


def test_host_memory_is_what_the_jobs_control_groups_allow(tmp_path):
    for group, limit in (("job", 1000), ("job/step", "max")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(f"{limit}\n")
        (tmp_path / group / "memory.stat").write_text("anon 300\nfile 500\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    assert host_memory(tmp_path, tmp_path / "cgroup") == (1000, 700)

"""What `accel-train plan` says of devices that are not here."""

import json
import shlex
from pathlib import Path

import fsspec
import pytest
import torch
import transformers
from support import cli, refusal, train, write_lines

from accel_train.data.corpus import find_corpus
from accel_train.distributed.devices import GPU, GPUS
from accel_train.plan import forecast
from accel_train.plan.tracing import Tracer

GIB = 2**30
SHAPE = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}


def plan(settings, *options):
    return json.loads(cli("plan", "--json", *options, **settings).stdout)


@pytest.fixture
def llama(job):
    own = job("llama")
    settings = {"recipe": "causal_lm", "model.type": "llama", "model.pretrained": False}
    settings |= {"data.train": own["data.train"]}
    settings |= {"tokenizer.name": own["model.name"], "data.max_length": 32, "data.validation_fraction": 0}
    settings |= {f"model.config.{key}": value for key, value in SHAPE.items()}
    return settings | {"train.batch_size": 4096, "train.steps": 100}


@pytest.fixture
def small_gpu(monkeypatch):
    """It holds this model's weights, but not their optimizer's state as well."""
    monkeypatch.setitem(GPUS, "h100-80gb", GPU(0.045, 989, 67))


def test_the_figures_follow_from_the_model_and_the_devices(llama):
    found = plan(llama, "--device", "a100-80gb", "--devices", 16, "--utilisation", 0.5)
    vocabulary = len(transformers.AutoTokenizer.from_pretrained(llama["tokenizer.name"]))
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocabulary, **SHAPE))
    size, tokens = model.num_parameters(), 100 * 4096 * 32
    assert (found["parameters"], found["steps"], found["precision"]) == (size, 100, "bf16")
    assert found["tokens"] == pytest.approx(tokens, rel=0.05)
    flops = 6 * model.num_parameters(exclude_embeddings=True) * found["tokens"]
    assert found["hours"] == pytest.approx(flops / (16 * 312e12 * 0.5) / 3600, rel=0.02)
    assert found["backends"]["ddp"]["sent_gib"] == pytest.approx(2 * 15 / 16 * 4 * size / GIB)
    assert found["backends"]["ddp"]["traced"]
    assert found["backends"]["ddp"]["micro_batch_tokens"] == pytest.approx(256 * 32, rel=0.05)


@pytest.mark.slow
def test_a_model_that_one_device_cannot_hold_gets_a_sharded_launch(llama, small_gpu):
    llama["model.config.num_hidden_layers"] = 3
    found = plan(llama | {"optimizer.name": "muon"}, "--devices", 64)
    assert not found["backends"]["ddp"]["fits"]
    assert "optimizer.name=muon" in found["backends"]["zero3"]["refusal"]
    assert found["choice"] == "hsdp"
    assert found["backends"]["hsdp"]["gib"] < 0.8 * 0.045
    assert "launch-config hsdp) --num_processes 64 --num_machines 8" in found["command"]
    assert "optimizer.name=muon" in shlex.split(found["command"])
    assert "Nothing fits" in cli("plan", **llama | {"optimizer.name": "muon"}).stdout


def test_the_disk_is_what_a_run_then_takes(job):
    settings = job("gpt2") | {"optimizer.name": "adamw", "checkpoint.every": 1, "checkpoint.keep": 2}
    disk, run = plan(settings, "--device", "cpu")["disk"], train("run", settings)
    [*_, last] = sorted(run.folder.glob("checkpoints/step-*"))
    assert disk["checkpoints"] == 3
    size = sum(each.stat().st_size for each in last.rglob("*.safetensors"))
    assert disk["checkpoint_gib"] * GIB == pytest.approx(size, rel=0.05)


@pytest.mark.parametrize("length", [{"train.epochs": 2}, {"train.tokens": 100_000}])
def test_a_few_files_stand_for_a_large_corpus(job, monkeypatch, length):
    Path("web").mkdir()
    for file in range(20):
        write_lines(f"web/{file}.txt", [f"Line {line} of the file {file + 10}." for line in range(400)])
    settings = job("llama") | {"data.train": "web", "train.steps": None} | length
    monkeypatch.setattr(forecast, "_TOKENS_SAMPLED", 1000)
    sampled = plan(settings)
    monkeypatch.setattr(forecast, "sampled_corpus", find_corpus)
    whole = plan(settings)
    assert (sampled["share_read"], whole["share_read"]) == (pytest.approx(0.05), 1)
    for key in ("tokens", "steps", "hours"):
        assert sampled[key] == pytest.approx(whole[key], rel=0.02)
    assert sampled["disk"]["cache_gib"] == pytest.approx(whole["disk"]["cache_gib"], rel=0.1)


def test_a_model_that_cannot_be_traced_is_said_to_be_guessed(job, monkeypatch):
    monkeypatch.setattr(Tracer, "peak", lambda *_: torch.empty(1, device="meta").item())
    assert "a cautious guess" in cli("plan", **job("bert")).stdout


def test_devices_that_fill_no_nodes_are_refused(job):
    assert "--per-node" in refusal("plan", "--devices", 12, **job("bert"))


def test_the_cache_counts_the_copy_of_a_remote_file(job):
    settings = job("llama")
    content = Path(settings["data.train"]).read_bytes()
    fsspec.filesystem("memory").pipe("/planned/a.txt", content)
    local, remote = (
        plan(settings | own)["disk"]["cache_gib"] for own in ({}, {"data.train": "memory://planned/a.txt"})
    )
    assert (remote - local) * GIB == pytest.approx(len(content), rel=0.05)

"""QLoRA, against a run on a base that bitsandbytes has quantized and unpacked again."""

import json
import shutil

import pytest
import torch
from support import ADAM, assert_same_run, cli, load, refusal, train
from transformers.pytorch_utils import Conv1D

from accel_train.distributed.hardware import Hardware
from accel_train.models.quantization import quantize_frozen, quantized_layers
from accel_train.models.structure import blocks_of

QLORA = {"model.lora.rank": 4, "model.quantize": "nf4"}


def rounded_copy(folder):
    from bitsandbytes import functional

    model = load(shutil.copytree(folder, "rounded"))
    for layer in (each for block in blocks_of(model) for each in block.modules()):
        if isinstance(layer, torch.nn.Linear | Conv1D):
            matrix = layer.weight.data.T if isinstance(layer, Conv1D) else layer.weight.data
            matrix.copy_(
                functional.dequantize_4bit(
                    *functional.quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4")
                )
            )
    model.save_pretrained("rounded")
    return "rounded"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_it_is_lora_on_the_rounded_base_and_its_model_is_what_was_validated(job, name):
    settings = job(name) | {
        "data.validation_fraction": 0.2,
        "eval.generate_examples": 1,
        "generation.max_new_tokens": 2,
    }
    run = train("run", settings | QLORA)
    plain = train("plain", settings | {"model.lora.rank": 4, "model.name": rounded_copy(settings["model.name"])})
    assert run.facts["fast_path"]
    assert run.values("train/loss") == pytest.approx(plain.values("train/loss"), rel=1e-5)
    torch.testing.assert_close(run.weights(), plain.weights())
    assert json.loads(cli("eval", "run").stdout)["eval/loss"] == pytest.approx(run.values("eval/loss")[-1], rel=1e-5)


@pytest.mark.slow
def test_it_resumes_exactly_in_bf16_with_little_memory(job, monkeypatch):
    monkeypatch.setattr(Hardware, "memory", lambda _: 2 * 2**20)
    settings = job("llama") | ADAM | QLORA | {"train.precision": "bf16", "train.gradient_checkpointing": True}
    whole = train("whole", settings)
    train("resumed", settings | {"train.stop_after": 1})
    assert_same_run(train("resumed", settings), whole)
    assert "cannot be traced" not in whole.messages


def test_the_matrices_take_a_seventh_of_their_memory(tiny):
    model = load(tiny("llama")).requires_grad_(False)
    before = sum(each.nbytes for each in model.model.layers.parameters() if each.ndim == 2)
    quantize_frozen(model)
    assert sum(each.nbytes for layer in quantized_layers(model).values() for each in layer.buffers()) == before * 9 / 64
    assert all(each.ndim == 1 for each in model.model.layers.parameters())


def test_it_needs_lora(job):
    assert "add model.lora.rank=16" in refusal("train", **job("llama") | {"model.quantize": "nf4"})

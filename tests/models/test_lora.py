"""LoRA, against plain PEFT."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import ROOT, assert_same_run, assert_same_update, cli, load, mean_loss, preview, refusal, train, words
from torch.utils.flop_counter import FlopCounterMode

from accel_train.config.resolving import resolve
from accel_train.data.batch import Batch
from accel_train.data.ragged import Ragged
from accel_train.distributed.hardware import Hardware, ShardFractions
from accel_train.inference.loading import load_model
from accel_train.inference.saved_model import find_saved_model
from accel_train.models.fast_path import Mismatch, check_network
from accel_train.models.networks.flat import Flat
from accel_train.models.weights import assign, open_weights
from accel_train.plan.memory import estimated_bytes
from accel_train.plan.model import new_spec

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

LORA = {"model.lora.rank": 4}
TOKENS = {"task.bos_token": "<|start|>", "task.eos_token": "<|end|>"}
ADDED = [600, 601]


def base_of(run, settings):
    """As a user of PEFT would load it, from the run's seed."""
    config, final = (transformers.AutoConfig.from_pretrained(each) for each in (run.model, run.model))
    config.vocab_size = transformers.AutoConfig.from_pretrained(settings["model.name"]).vocab_size
    torch.manual_seed(resolve(words(settings)).settings.seed)
    model = getattr(transformers, final.architectures[0]).from_pretrained(settings["model.name"], config=config)
    if final.vocab_size > config.vocab_size:
        model.resize_token_embeddings(final.vocab_size)
    return model


def assert_trains_as_plain_peft(run, settings, **options):
    base = base_of(run, settings)
    start = {name: each.clone() for name, each in base.state_dict().items()}
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **options})
    model, size = peft.get_peft_model(base, config).eval(), settings["train.batch_size"]
    trained = [each for each in model.parameters() if each.requires_grad]
    examples, losses, norms = preview(settings), [], []
    for step in range(settings["train.steps"]):
        model.zero_grad()
        loss = mean_loss(model, examples[step * size : (step + 1) * size])
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, torch.inf).item())
        losses.append(loss.item())
        torch.optim.SGD(trained, settings["optimizer.lr"]).step()
    torch.testing.assert_close(run.values("train/loss"), losses, rtol=1e-4, atol=0)
    torch.testing.assert_close(run.values("train/grad_norm"), norms, rtol=1e-3, atol=0)
    assert_same_update(load(run.model).state_dict(), model.merge_and_unload().state_dict(), start)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "own", "options"),
    [
        ("bert", None, {}, {}),
        ("gpt2", None, TOKENS | {"train.gradient_checkpointing": True}, {"trainable_token_indices": ADDED}),
        ("llama", None, TOKENS, {"trainable_token_indices": {"embed_tokens": ADDED, "lm_head": ADDED}}),
        ("summaries", None, {}, {}),
        (
            "flan",
            None,
            {"model.lora.target_modules": "q,v", "model.lora.alpha": 3, "model.lora.use_rslora": True},
            {"target_modules": ["q", "v"], "lora_alpha": 3, "use_rslora": True},
        ),
        ("labels", "bert", {}, {"modules_to_save": ["classifier", "pooler.dense"]}),
        ("bart", None, {}, {}),
    ],
)
def test_it_trains_as_plain_peft_and_the_adapter_gives_the_merged_model(job, tiny, name, model, own, options):
    settings = job(name) | LORA | own | ({"model.name": tiny(model)} if model else {})
    run = train("run", settings)
    assert run.facts["fast_path"] == (name != "bart")
    assert "by LoRA of rank 4" in run.messages
    assert_trains_as_plain_peft(run, settings, **options)

    base, examples = base_of(run, settings), preview(settings, 3)
    untrained = mean_loss(base.eval(), examples).item()
    loss = mean_loss(peft.PeftModel.from_pretrained(base, "run/adapter"), examples).item()
    assert loss == pytest.approx(mean_loss(load(run.model), examples).item(), rel=1e-6)
    assert loss != pytest.approx(untrained, rel=1e-4)


def test_in_bf16_the_base_is_held_in_bf16_and_merged_from_fp32(job):
    settings = job("gpt2") | LORA | {"train.precision": "bf16", "model.lora.target_modules": "attn.c_attn"}
    run, base = train("run", settings), load(settings["model.name"]).state_dict()
    backend = load_model(find_saved_model("run", [], "last"))
    held = {(each.requires_grad, each.dtype) for each in backend.network.parameters() if each.ndim > 1}
    assert held == {(True, torch.float32), (False, torch.bfloat16)}

    trained, final = load_file(run.folder / "checkpoints/step-000003/model.lora.safetensors"), load(run.model)
    assert len(trained) == 4
    for name, weight in final.state_dict().items():
        if name.endswith("c_attn.weight"):
            a, b = (trained[name.replace("weight", f"lora_{each}.default.weight")] for each in "AB")
            assert b.any()
            torch.testing.assert_close(weight, base[name] + 2 * (b @ a).T, rtol=0, atol=1e-7)
        else:
            assert weight.equal(base[name]), name

    cli("export", "run", "exported", "--checkpoint", "last")
    assert not Path("adapter").exists()
    torch.testing.assert_close(load("exported").state_dict(), final.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_checkpoints_resume_branch_and_are_used_from_another_folder(job, monkeypatch):
    settings = job("gpt2", dropout=0.1) | LORA | TOKENS | {"model.lora.dropout": 0.2, "optimizer.name": "adamw"}
    settings |= {"data.validation_fraction": 0.2, "eval.every": 1, "checkpoint.best": "loss", "optimizer.lr": 0.3}
    settings |= {"model.name": shutil.copytree(settings["model.name"], "base"), "checkpoint.every": 1}
    settings |= {"checkpoint.keep": None}
    unbroken = train("unbroken", settings)
    train("run", settings | {"train.stop_after": 1})
    assert_same_run(train("run", settings), unbroken)
    branch = train("branch", settings | {"resume": "run/checkpoints/step-000001"})
    assert branch.series("train/loss") == unbroken.series("train/loss")[1:]

    (step, best), last = min(unbroken.series("eval/loss"), key=lambda pair: pair[1]), unbroken.values("eval/loss")[-1]
    assert step < 3
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for weights, loss in (([], best), (["--checkpoint", "last"], last)):
        assert json.loads(cli("eval", "../run", *weights).stdout)["eval/loss"] == pytest.approx(loss, rel=1e-5)
    merged, adapted = (cli("generate", "../run", *each).stdout for each in ([], ["--checkpoint", "best"]))
    assert merged.strip()
    assert merged == adapted


def test_a_base_that_has_changed_or_gone_is_refused(job):
    settings = job("gpt2") | LORA
    settings |= {"model.name": shutil.copytree(settings["model.name"], "base")}
    train("run", settings | {"train.stop_after": 1})
    checkpoint = "run/checkpoints/step-000001"
    assert "holds only adapters" in refusal("train", **job("gpt2") | {"model.name": checkpoint})
    with pytest.raises(OSError, match="no file named"):
        transformers.AutoModelForCausalLM.from_pretrained(checkpoint)

    shutil.move("base", "original")
    assert f"{Path('base').resolve()}, is gone" in refusal("generate", "run")
    shutil.copytree("original", "base")
    weights = load_file("original/model.safetensors")
    weights["transformer.h.1.ln_2.bias"][0] += 1e-3
    save_file(weights, "base/model.safetensors")
    assert "now has other weights" in refusal("train", **settings, output_dir="run")
    Path("base/model.safetensors").unlink()
    assert "can no longer be loaded" in refusal("generate", "run")

    shutil.copy("original/model.safetensors", "base")
    train("run", settings)
    shutil.rmtree("base")
    cli("generate", "run")  # the merged model stands alone


def test_the_start_up_check_sees_a_network_that_misses_the_adapters(job):
    class Careless(Flat):
        def __init__(self, model, **options):
            super().__init__(model, **options)
            for layer in model.modules():
                if hasattr(layer, "base_layer"):
                    layer.forward = layer.base_layer.forward

    spec = new_spec(resolve(words(job("gpt2") | LORA)).settings, None)
    with pytest.raises(Mismatch):
        check_network(Careless, spec.build(), spec.kind)


def test_a_frozen_layer_gets_no_adapter(job):
    settings = job("gpt2") | LORA | {"model.freeze": "h.0"}
    before, after = load(settings["model.name"]).state_dict(), load(train("run", settings).model).state_dict()
    layers = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    assert [name for name in before if not before[name].equal(after[name])] == [
        f"transformer.h.1.{each}.weight" for each in layers
    ]


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"model.lora.rank": None, "model.lora.alpha": 8}, "model.lora.alpha=8.0 has no effect without a rank"),
        ({"model.pretrained": False}, "adapts pretrained weights"),
        ({"model.lora.target_modules": "c_atn"}, "The nearest are transformer.h.0.attn.c_attn"),
        ({"model.lora.target_modules": "lm_head"}, "lm_head matches no linear layer, the head aside"),
        ({"model.freeze": "h"}, "leaves LoRA no layer"),
    ],
)
def test_refusals(job, own, message):
    assert message in refusal("train", **job("gpt2") | LORA | own)


def test_a_head_cannot_be_frozen(job):
    said = refusal("train", **job("labels") | LORA | {"model.freeze": "classifier"})
    assert "freezes classifier, which LoRA has to train" in said


def test_without_peft_the_extra_is_named(job, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert f"pip install -e '{ROOT}[lora]'" in refusal("train", **job("gpt2") | LORA)


@pytest.mark.parametrize("own", [{}, LORA, {"model.freeze": "embed_tokens,layers.0,lm_head"}])
def test_costs_count_what_is_frozen(job, own):
    settings = resolve(words(job("llama") | own)).settings
    spec, weights = open_weights(new_spec(settings, None), settings)
    model = assign(spec.build(), weights, torch.device("cpu"))
    model.set_attn_implementation("eager")
    ids = np.arange(24)
    with FlopCounterMode(display=False) as counter:
        model(torch.tensor(ids[None])).logits.sum().backward()
    assert spec.costs.flops(Batch(Ragged(ids, np.array([24])), ids, ids)) == pytest.approx(
        counter.get_total_flops(), rel=0.03
    )

    for precision, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        held = [*spec.build(dtype).parameters()]
        weights, gradients = sum(each.nbytes for each in held), sum(each.nbytes for each in held if each.requires_grad)
        casts = sum(each.nbytes // 2 for each in held if each.dtype != dtype and each.ndim > 1)
        state, _ = estimated_bytes(
            spec, settings, Hardware(torch.device("cpu"), precision), ShardFractions(), padded=False
        )
        assert state == pytest.approx(weights + gradients + casts, rel=0.01)

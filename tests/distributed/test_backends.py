"""Real processes, under `accelerate launch`: every backend gives the run of one process."""

import json
import sys
from pathlib import Path

import pytest
from support import (
    ADAM,
    ROOT,
    Run,
    assert_same_run,
    assert_same_update,
    assert_trains_as_plain_pytorch,
    cli,
    launch,
    load,
    refusal,
    train,
    write_lines,
)

TWO_RATES = """
import torch
from accel_train import plugin

@plugin.OPTIMIZERS.register("two_rates")
class TwoRates(plugin.OPTIMIZERS["sgd"]):
    def build(self, parameters):
        matrices, vectors = self.groups(parameters)
        return torch.optim.SGD([matrices, {**vectors, "lr": 0.0}], lr=self.lr)
"""


@pytest.fixture(autouse=True)
def _no_compiler(monkeypatch):
    """Or DeepSpeed spends seconds in each process to import it, for an optimizer that we do not use."""
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")


def assert_close_runs(run, other, settings):
    for metric in ("train/loss", "train/grad_norm", "train/tokens", "eval/loss", "eval/chrf"):
        assert run.values(metric) == pytest.approx(other.values(metric), rel=2e-4), metric
    start = load(settings["model.name"])
    got, expected = (load(each.model).state_dict() for each in (run, other))
    if "task.bos_token" in settings:
        start.resize_token_embeddings(start.config.vocab_size + 1)
    assert_same_update(got, expected, start.state_dict())


@pytest.mark.parametrize(
    ("config", "processes"), [("ddp", 2), ("zero1", 2), ("zero2", 2), ("zero3", 3), ("zero3_offload", 2), ("fsdp2", 3)]
)
def test_a_backend(job, config, processes):
    """On three ranks, shards need padding. One launch makes all the runs, since starting costs more than they do."""
    is_variant = config in ("zero1", "zero3_offload")  # these differ from zero2 and zero3 only in the update
    split = {"train.batch_size": 5, "train.micro_batch_size": 1, "optimizer.max_grad_norm": 0.5}
    models = ["gpt2", "flan", "deberta"]
    if not is_variant:  # the test of a user's config takes zero3 through the others
        models += ["spans"] if config == "zero3" else ["bert", "summaries", "spans", "labels"]
    exact = {name: job(name) | split for name in models}
    exact["idle rank"] = job("llama") | {"train.batch_size": 1, "train.gradient_checkpointing": True}
    best = job("flan") | {"data.train": write_lines("a.tsv", ["the\tthe value"]), "train.steps": 12, "eval.every": 2}
    best |= {
        "data.validation": write_lines("b.tsv", ["the\tthe class of a name", "a\tb c"]),
        "eval.generate_examples": 2,
    }
    best |= {**ADAM, "optimizer.lr": 0.03, "generation.max_new_tokens": 4, "model.freeze": "decoder.final_layer_norm"}
    moving = job("flan") | ADAM | {"train.steps": 6, "data.validation_fraction": 0.2, "eval.generate_examples": 3}
    scratch = job("bert") | {"model.pretrained": False, "tokenizer.vocab_size": 200}
    half = {precision: job("gpt2") | {"train.precision": precision} for precision in ("bf16", "fp16")}
    overflowing = job("bert") | {
        "train.precision": "fp16",
        "train.batch_size": 1,
        "data.max_length": 3,
        "train.steps": 10,
    }
    noisy = job("bert", dropout=0.1) | ADAM | {"train.steps": 5}

    lora = job("gpt2") | {"model.lora.rank": 3, "task.bos_token": "<|start|>", "train.gradient_checkpointing": True}
    lora |= {"optimizer.lr": 0.5, "optimizer.max_grad_norm": 0.05, "train.steps": 2}
    lora |= {"data.validation_fraction": 0.1, "eval.generate_examples": 1, "generation.max_new_tokens": 2}
    partly = {
        "lora": lora,
        "frozen": job("flan") | {"model.freeze": "shared,lm_head,encoder.block.0", "train.steps": 2},
    }
    lora_bf16 = job("labels") | ADAM | {"model.lora.rank": 3, "model.lora.dropout": 0.1, "train.precision": "bf16"}
    lora_bf16 |= {"train.steps": 2}

    train("moving", moving | {"train.stop_after": 2})
    runs = exact | half | {"overflowing": overflowing, "unbroken": noisy}
    runs |= {"moving": moving | {"train.stop_after": 4}, "resumed": noisy | {"train.stop_after": 2}, "./resumed": noisy}
    Path("two_rates.py").write_text(TWO_RATES)
    rates = job("bert") | {"plugins": "./two_rates.py", "optimizer.name": "two_rates", "train.steps": 2}
    runs |= {"rates": rates | {"train.stop_after": 1}, "./rates": rates}
    runs |= partly if is_variant else partly | {"best": best, "scratch": scratch}
    if shards_weights := config in ("zero3", "fsdp2"):  # where bf16 and fp32 are gathered together
        runs |= {"lora bf16": lora_bf16, "lora resumed": lora_bf16 | {"train.stop_after": 1}}
        runs |= {"./lora resumed": lora_bf16}
    refused, remedy = {
        "ddp": (job("bart") | {"model.config.encoder_layerdrop": 0.3}, "Add model.config.encoder_layerdrop=0"),
        "fsdp2": (job("t5") | {"optimizer.name": "adafactor"}, "Add optimizer.name=adamw"),
    }.get(config, (None, None))
    log = launch(runs | {"refused": refused} if refused else runs, config, processes, status=int(bool(refused)))

    if refused:  # once, and before the launcher's own traceback
        log, _, ending = log.partition("Error: ")
        assert ending.count(remedy) == 1
        assert remedy in ending.split("\n")[0]
    assert not any(noise in log for noise in ("FutureWarning", "UserWarning", "Traceback"))
    for name in runs:
        assert (Run(name).facts["backend"], Run(name).facts["world_size"]) == (config.split("_")[0], processes)
        assert Run(name).facts["fast_path"] == (name != "deberta")
    for name, settings in exact.items():
        assert_trains_as_plain_pytorch(Run(name), settings)
    assert_same_run(Run("resumed"), Run("unbroken"))
    before, after = load(rates["model.name"]).state_dict(), Run("rates").weights()
    assert all(tensor.equal(before[name]) == (tensor.ndim == 1) for name, tensor in after.items())
    assert_close_runs(train("moving", moving), train("unmoved", moving), moving)
    for name, settings in partly.items():
        assert_close_runs(Run(name), train(f"{name} alone", settings), settings)
    if shards_weights:
        assert_same_run(Run("lora resumed"), Run("lora bf16"))
    for precision, settings in half.items():
        losses, full = Run(precision).values("train/loss"), train("full", settings | {"train.precision": "fp32"})
        assert losses != pytest.approx(full.values("train/loss"), rel=1e-6)
        assert losses == pytest.approx(full.values("train/loss"), rel=0.01)
        assert Run(precision).values("train/grad_norm") == pytest.approx(full.values("train/grad_norm"), rel=0.05)
    assert 0 < Run("overflowing").values("train/skipped_steps")[-1] < 10
    if is_variant:
        return
    assert Run("scratch").values("train/loss") == pytest.approx(train("own", scratch).values("train/loss"), rel=1e-5)
    step, loss = min(Run("best").series("eval/loss"), key=lambda pair: pair[1])
    assert step < 12
    for weights in ([], ["--checkpoint", "best"]):
        assert json.loads(cli("eval", "best", *weights).stdout)["eval/loss"] == pytest.approx(loss, rel=1e-5)


def test_zero_without_deepspeed_names_the_extra(job, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setitem(sys.modules, "deepspeed", None)
    assert f"pip install -e '{ROOT}[deepspeed]'" in refusal("train", **job("bert"))


def test_a_users_deepspeed_config_yields_to_the_recipe_and_says_so(job):
    config = {
        "train_batch_size": 64,
        "gradient_clipping": 1e-3,
        "bf16": {"enabled": True},
        "optimizer": {"type": "Adam"},
    }
    config["zero_optimization"] = {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": "auto"}
    Path("ds.json").write_text(json.dumps(config))
    Path("mine.yaml").write_text("distributed_type: DEEPSPEED\ndeepspeed_config: {deepspeed_config_file: ds.json}\n")
    runs = {name: job(name) for name in ("bert", "gpt2", "summaries", "flan", "labels")}
    adapted = job("llama") | {"model.lora.rank": 3, "task.bos_token": "<|start|>", "train.gradient_checkpointing": True}
    log = launch(runs | {"lora": adapted}, flags=["--config_file", "mine.yaml"])
    assert_close_runs(Run("lora"), train("alone", adapted), adapted)
    assert all(
        f"config's {key} is set aside" in log for key in ("train_batch_size", "gradient_clipping", "bf16", "optimizer")
    )
    for name, settings in runs.items():
        assert (Run(name).facts["backend"], Run(name).facts["world_size"]) == ("zero3", 2)
        assert_trains_as_plain_pytorch(Run(name), settings)

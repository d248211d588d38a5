"""The recipes whose sizes follow from `model.depth`."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as tf
from support import ROOT, cli, load, refusal, train, write_lines

from accel_train.bench.job import Job, Timing
from accel_train.config.resolving import resolve
from accel_train.config.scaling import Scale
from accel_train.config.settings import ModelSettings
from accel_train.errors import UserError
from accel_train.models.configs import starting_config
from accel_train.models.initialisation import init_by_fan_in
from accel_train.models.kinds import ModelKind

TINY = {"model.depth": 2, "model.aspect_ratio": 16, "model.config.hidden_size": 32, "tokenizer.vocab_size": 300}
TINY |= {"data.max_length": 16, "train.batch_size": 4, "train.steps": 3, "eval.generate_examples": 0, "log.every": 1}


@pytest.fixture
def corpus(sample):
    return {"data.train": write_lines("corpus.txt", sample("prose.txt", 60))}


def resolved(*words, recipe="gpt_pretrain"):
    return resolve([f"recipe={recipe}", "data.train=corpus.txt", *words]).settings


def sizes(*words):
    settings = resolved(*words)
    shape = [settings.model.config[key] for key in ("hidden_size", "num_attention_heads", "intermediate_size")]
    return *shape, settings.data.max_length, settings.train.batch_size, settings.optimizer.lr, settings.train.tokens


@pytest.mark.quick
@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["model.depth=2"], (128, 2, 256, 128, 32, 0.011, 12 * (12 * 2 * 128**2 + 4096 * 128))),
        ([], (768, 6, 3072, 1024, 512, 0.0045, 12 * (12 * 12 * 768**2 + 32768 * 768))),
        (["model.depth=13"], (896, 7, 3584, 1024, 512, 0.0042, 12 * (12 * 13 * 896**2 + 32768 * 896))),
        (["train.steps=1", "optimizer.name=adamw"], (768, 6, 3072, 1024, 512, 0.0011, None)),
        (["train.tokens=2e7"], (768, 6, 3072, 1024, 8, 0.0045, 20_000_000)),
        (["train.tokens=1e11", "data.max_length=512"], (768, 6, 3072, 512, 1024, 0.0045, 10**11)),
        (
            ["model.config.hidden_size=512", "train.epochs=2", "train.batch_size=7"],
            (512, 8, 2048, 512, 7, 0.0055, None),
        ),
        (["model.config.num_attention_heads=3", "optimizer.lr=1", "train.steps=9"], (768, 3, 3072, 1024, 512, 1, None)),
    ],
)
def test_what_is_not_typed_follows_from_what_is(words, expected):
    assert sizes(*words) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        *(([f"model.depth={depth}"], "model.depth") for depth in (0, -2, 2.5, "deep")),
        (["model.depth=null"], "add model.depth=12"),
        (["train.tokens=1e6", "train.steps=5"], "train.tokens"),
        (["model.depth=2", "model.config.num_attention_heads=3"], "give model.config.hidden_size=132"),
        (["model.config.hidden_size=101"], "give model.config.hidden_size=102"),
        (["model.config.num_hidden_layers=3"], "model.depth=12 and model.config.num_hidden_layers=3 disagree"),
        (
            ["model.aspect_ratio=null", "model.config.hidden_size=32", "tokenizer.vocab_size=300", "train.steps=1"],
            "each of 6 attention heads 5 features",
        ),
        (["model.type=gpt2"], "Add model.aspect_ratio=null"),
    ],
)
def test_sizes_that_cannot_work_are_refused_by_name(corpus, words, message):
    assert message in refusal("train", "recipe=gpt_pretrain", *words, **corpus)


@pytest.mark.parametrize(
    ("recipe", "rates"), [("gpt_pretrain", "at 0.66 and head at 0.018"), ("encoder_pretrain", "and head at 0.0044")]
)
def test_the_plan_says_what_followed_and_the_saved_recipe_repeats_the_run(corpus, recipe, rates):
    run = train("run", {"recipe": recipe, **TINY, **corpus})
    messages = " ".join(run.messages.split())
    assert "2 layers of width 32, with 1 head and a feed-forward width of" in messages
    assert f"muon at 0.022, embeddings {rates};" in messages
    assert "wsd, cooling for the last 2 steps" in messages
    assert "Even model.depth=1 needs more" in messages
    assert run.facts["fast_path"]
    assert (load(run.model).config.num_hidden_layers, load(run.model).config.hidden_size) == (2, 32)
    assert train("again", {"recipe": run.folder / "config.yaml"}).values("train/loss") == run.values("train/loss")


def test_a_small_corpus_is_told_the_depth_that_suits_it(sample):
    settings = {"recipe": "gpt_pretrain", **TINY, "model.config.hidden_size": 8, "data.validation_fraction": 0}
    settings["data.train"] = write_lines("corpus.txt", sample("prose.txt", 150))
    plan = cli("preview", **settings | {"model.depth": 99}).output
    depth = int(" ".join(plan.split()).partition(" suits it")[0].rpartition("=")[2])
    assert "too small" not in cli("preview", **settings | {"model.depth": depth}).output
    assert "too small" in cli("preview", **settings | {"model.depth": depth + 1}).output
    assert Scale(12, 64).deepest_within(Scale(5, 64).tokens) == 5


def test_a_pretrained_model_keeps_its_own_shape(tiny):
    model = resolved(f"model.name={tiny('llama')}", "train.steps=1").model
    assert (model.depth, model.aspect_ratio, model.init, model.config) == (None, None, "stock", {})


def test_depth_sets_both_halves_of_an_encoder_decoder():
    t5, bart = (
        starting_config(ModelSettings(type=name, pretrained=False, depth=3), ModelKind.SEQ2SEQ)
        for name in ("t5", "bart")
    )
    assert (t5.num_layers, t5.num_decoder_layers, bart.encoder_layers, bart.decoder_layers) == (3, 3, 3, 3)


@pytest.mark.parametrize("name", ["nanochat", "llama", "gpt2", "modernbert"])
def test_under_fan_in_each_block_starts_as_the_identity_and_still_learns(name):
    kind = ModelKind.MASKED if name == "modernbert" else ModelKind.CAUSAL
    ids = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 0)
    shape = {"vocab_size": 200, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = tf.AutoConfig.for_model(name, **shape, **ids, intermediate_size=64)
    torch.manual_seed(0)
    model = getattr(tf, kind.auto_class).from_config(config).eval()
    init_by_fan_in(model, kind)
    tokens = torch.arange(1, 30)[None]
    output = model(tokens, labels=tokens, output_hidden_states=True)
    assert torch.equal(output.hidden_states[0], output.hidden_states[2])
    assert output.loss.item() == pytest.approx(math.log(200), rel=0.06)
    output.loss.backward()
    zeroed = [each for each in model.parameters() if each.ndim == 2 and not each.any()]
    assert len(zeroed) == 6
    assert all(each.grad.any() for each in zeroed)


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "baseline"), [("gpt_pretrain", "llama"), ("encoder_pretrain", "bert")])
def test_the_benchmark_of_quality_gives_a_table_and_a_plot(corpus, recipe, baseline):
    command = [sys.executable, ROOT / "benchmarks/quality.py", recipe, "model.depth=1", "--train", corpus["data.train"]]
    command += ["--vocabulary=300", "--length=16", "--tokens=2e3,3e4", "--plot=plot.svg"]
    output = subprocess.check_output([*command, f"--baseline={baseline},tokens=500,lr=1e-3,batch=4"], text=True)
    _, short, long = [float(line.split("|")[4]) for line in output.strip().split("\n")[-3:]]
    assert long < short
    assert recipe in Path("plot.svg").read_text()


def test_a_decoder_that_has_no_classifier_is_not_told_to_be_a_decoder():
    with pytest.raises(UserError, match="nanochat model, for which Transformers has no classifier"):
        starting_config(ModelSettings(type="nanochat", pretrained=False), ModelKind.CLASSIFIER)


@pytest.mark.parametrize(("typed", "size"), [([], 4096), (["tokenizer.vocab_size=1000"], 1000)])
def test_bench_measures_the_vocabulary_that_follows_from_the_depth(typed, size):
    job = Job.plan("gpt_pretrain", ["model.depth=2", *typed], Timing(1, 1, 1), 1)
    assert job.settings.model.config["vocab_size"] == size

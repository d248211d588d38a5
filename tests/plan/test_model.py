"""The tokenizer, config and task that settings lead to, and the settings that lead to none."""

import math

import pytest
from support import (
    cli,
    load,
    refusal,
    train,
    write_lines,
)
from transformers import AutoTokenizer


def test_a_new_tokenizer_learns_from_training_text_only_and_sizes_the_model(job):
    settings = job("bert") | {"model.pretrained": False, "tokenizer.vocab_size": 200}
    run = train("run", settings | {"data.validation": write_lines("b.txt", ["жж the"] * 50)})
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    assert len(tokenizer) == load(run.model).config.vocab_size == 200
    assert tokenizer.tokenize("ЖЖ The") == ["[UNK]", "the"]
    assert tokenizer("the").input_ids[::2] == [tokenizer.cls_token_id, tokenizer.sep_token_id]


def test_a_t5_with_its_own_head_gets_one_from_scratch(job):
    run = train("run", job("flan") | {"model.pretrained": False})
    assert not run.weights()["lm_head.weight"].equal(run.weights()["shared.weight"])
    assert run.values("train/loss")[0] == pytest.approx(math.log(600), abs=1)


@pytest.mark.parametrize(
    ("name", "change", "clue"),
    [
        ("bert", {"model.name": "gpt2"}, "needs an encoder"),
        ("gpt2", {"model.name": "bert"}, "needs a decoder"),
        ("gpt2", {"model.name": "bart"}, "needs a decoder"),
        ("t5", {"model.name": "gpt2"}, "needs an encoder-decoder"),
        ("roberta", {"data.max_length": 512}, "data.max_length=511"),
        ("summaries", {"data.max_target_length": 64}, "data.max_target_length=63"),
        ("bert", {"data.max_length": 2}, "at least 3"),
        ("bert", {"model.config.hiden_size": 8}, "Did you mean hidden_size?"),
        ("bert", {"model.config.hidden_size": "big"}, "model.config.hidden_size=big"),
        ("bert", {"model.config.hidden_size": 30}, "not a multiple"),
        ("bert", {"model.config.hidden_size": 64}, "model.pretrained=false"),
        ("bert", {"model.config.vocab_size": 100}, "embeddings for 100"),
        ("bert", {"tokenizer.name": "./nowhere/at/all"}, "tokenizer.name=./nowhere/at/all"),
        ("t5", {"model.pretrained": False, "tokenizer.vocab_size": 20}, "tokenizer.vocab_size=20"),
        ("labels", {"model.config.problem_type": "regression"}, "no use for this setting"),
        ("bert", {"data.cache_dir": "/dev/null/cache"}, "data.cache_dir"),
        ("t5", {"eval.metrics": "cer"}, "nothing to score"),
        ("deberta", {"train.fast_path": True}, "cannot take the fast path"),
        ("t5", {"eval.metrics": "./gone.py", "data.validation_fraction": 0.2}, "eval.metrics"),
    ],
)
def test_a_run_that_cannot_work_is_refused_and_leaves_nothing(job, tiny, tmp_path, name, change, clue):
    settings = job(name) | {key: tiny(value) if key == "model.name" else value for key, value in change.items()}
    assert clue in refusal("train", **settings, output_dir="run")
    assert not (tmp_path / "run").exists()


def test_settings_that_a_run_leaves_idle_are_warned_of(job):
    said = cli("prepare", **job("bert") | {"tokenizer.max_records": 5, "schedule.warmup": 10}).stderr
    assert "tokenizer.max_records has no effect" in said
    assert "schedule.warmup=10 outlasts the run's 3 steps" in said

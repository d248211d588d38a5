"""The loop trains as plain PyTorch does, and reports what it did."""

import copy
import json
import math
import time
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from support import (
    assert_same_run,
    assert_trains_as_plain_pytorch,
    cli,
    json_lines,
    load,
    mean_loss,
    one_epoch,
    preview,
    refusal,
    train,
    write_lines,
)
from transformers import AutoTokenizer

from accel_train.kernels import products
from accel_train.storage.checkpoints import saved_state
from accel_train.training.loop import Loop


@pytest.mark.parametrize("name", ["bert", "roberta", "gpt2", "llama", "summaries", "t5", "flan", "spans", "labels"])
def test_the_fast_path(job, name):
    settings = job(name) | {"train.fast_path": True, "train.micro_batch_size": 3}
    run = train("run", settings)
    assert (run.facts["fast_path"], run.facts["backend"], run.facts["status"]) == (True, "single", "finished")
    assert_trains_as_plain_pytorch(run, settings)


@pytest.mark.parametrize(
    ("name", "fast_path"), [("roberta", False), ("summaries", False), ("deberta", "auto"), ("bart", "auto")]
)
def test_the_padded_path_with_clipping(job, name, fast_path):
    settings = job(name) | {"train.fast_path": fast_path, "optimizer.max_grad_norm": 0.05}
    run = train("run", settings)
    assert run.facts["fast_path"] is False
    assert ("cannot take the fast path" in run.messages) == (fast_path == "auto")
    assert_trains_as_plain_pytorch(run, settings)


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


@pytest.mark.slow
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

    def as_on_a_gpu(engine, curriculum):
        assert not repays(engine, curriculum)
        pretending = copy.copy(engine)
        pretending.hardware = replace(engine.hardware, device=torch.device("cuda"))
        compiled.append(repays(pretending, curriculum))

    monkeypatch.setattr(compiling, "_repays", as_on_a_gpu)
    for steps in (10**6, 10**11):  # of some 3e7 operations each
        train(f"run-{steps}", job("bert") | {"train.steps": steps, "train.stop_after": 1})
    assert compiled == [False, True]


def test_tf32_is_refused_without_a_gpu(job, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert "needs an NVIDIA GPU" in refusal("train", **job("bert") | {"train.precision": "tf32"})


def test_waiting_for_data_is_counted(job, monkeypatch):
    prepare = Loop._prepare
    monkeypatch.setattr(Loop, "_prepare", lambda *arguments: (time.sleep(0.2), prepare(*arguments))[1])
    run = train("run", job("bert") | {"train.steps": 1})
    [share], [seconds] = run.values("perf/data_wait_share"), run.values("perf/step_seconds")
    assert 0.2 <= share * seconds < seconds


def test_a_line_averages_over_the_labels_since_the_last(job):
    settings = job("t5", lines=10) | {"optimizer.lr": 0, "log.every": 2}
    run, model, examples = train("run", settings), load(settings["model.name"]), preview(settings)
    steps, losses = zip(*run.series("train/loss"), strict=True)
    assert steps == (2, 3)
    assert losses == pytest.approx([mean_loss(model, part).item() for part in (examples[:10], examples[10:])], rel=1e-5)
    assert run.values("train/tokens")[-1] == sum(len(each["input_ids"]) + len(each["labels"]) for each in examples)
    assert run.values("train/epoch") == [1, 1.7]


def test_one_schedule_runs_through_the_stages(job):
    settings = job("bert") | {"train.steps": 5, "schedule.name": "linear", "schedule.warmup": 2, "optimizer.lr": 0.3}
    run = train("run", settings | {"stages.a.share": 0.4, "stages.b.train.batch_size": 1})
    assert run.values("train/lr") == pytest.approx([0.15, 0.3, 0.3, 0.2, 0.1])
    assert run.values("train/stage") == ["a", "a", "b", "b", "b"]
    assert run.values("train/tokens")[-1] - run.values("train/tokens")[1] == 3 * 32
    assert run.checkpoints == [2, 5]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_real_and_close(job, precision):
    settings = job("gpt2") | {"optimizer.lr": 0.01}
    full, mixed = train("full", settings), train("mixed", settings | {"train.precision": precision})
    assert mixed.facts["precision"] == precision
    assert mixed.values("train/loss") != full.values("train/loss")
    assert mixed.values("train/loss") == pytest.approx(full.values("train/loss"), rel=0.01)
    assert mixed.values("train/grad_norm") == pytest.approx(full.values("train/grad_norm"), rel=0.05)


@pytest.mark.parametrize(("name", "expected"), [("bert", ["fp16"]), ("t5", ["bf16", "fp32"])])
def test_auto_takes_the_launchers_precision_but_never_gives_t5_fp16(job, monkeypatch, name, expected):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    assert train("run", job(name) | {"train.precision": "auto"}).facts["precision"] in expected


def test_a_run_that_diverges_stops_and_keeps_only_good_checkpoints(job):
    settings = job("gpt2") | {"optimizer.lr": 1e30, "train.steps": 9, "checkpoint.every": 1, "log.every": 100}
    assert "optimizer.lr" in cli("train", **settings, output_dir="run", status=1).stderr
    assert cli("status", "run", status=1).stdout.startswith("failed at step 2 of 9; checkpoints: 1")


def test_validation_and_test_score_the_saved_model_without_dropout(job):
    settings = job("t5", dropout=0.1)
    run = train("run", settings | {"data.validation": settings["data.train"], "data.test": settings["data.train"]})
    expected = pytest.approx(mean_loss(load(run.model), one_epoch(settings)).item(), rel=1e-5)
    assert run.series("eval/loss") == run.series("test/loss") == [(3, expected)]
    before = {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")}
    assert json.loads(cli("eval", run.folder).stdout)["eval/loss"] == expected
    assert json.loads(cli("eval", run.model, f"data.test={settings['data.train']}").stdout)["test/loss"] == expected
    assert {path: path.stat().st_mtime_ns for path in run.folder.rglob("*")} == before


def test_validation_masks_are_fixed_and_validating_does_not_change_the_run(job):
    settings = job("bert", dropout=0.1) | {
        "data.validation_fraction": 0.3,
        "eval.every": 1,
        "eval.generate_examples": 2,
    }
    assert_same_run(train("often", settings), train("once", settings | {"eval.every": 0}))
    still = [train(f"seed{seed}", settings | {"optimizer.lr": 0, "seed": seed}) for seed in (1, 2)]
    assert len({loss for run in still for loss in run.values("eval/loss")}) == 1


def test_the_best_checkpoint_is_kept_and_exported(job):
    settings = job("flan") | {"data.train": write_lines("a.tsv", ["the\tthe value"]), "train.steps": 12}
    settings |= {"data.validation": write_lines("b.tsv", ["the\tthe class of a name"]), "eval.every": 1}
    run = train("run", settings | {"optimizer.name": "adamw", "optimizer.lr": 0.03, "checkpoint.keep": 1})
    best, loss = min(run.series("eval/loss"), key=lambda pair: pair[1])
    assert best < 12
    assert run.checkpoints == [best, 12]
    saved = run.folder / f"checkpoints/step-{best:06d}"
    torch.testing.assert_close(run.weights(), load_file(saved / "model.safetensors"), rtol=0, atol=0)
    torch.testing.assert_close(load(run.model).state_dict(), load(saved).state_dict(), rtol=0, atol=0)
    assert json.loads(cli("eval", run.folder, "--checkpoint", "best").stdout)["eval/loss"] == pytest.approx(loss)
    last = json.loads(cli("eval", run.folder, "--checkpoint", "last").stdout)["eval/loss"]
    assert last == pytest.approx(run.values("eval/loss")[-1])


def test_a_best_metric_must_exist(job):
    settings = job("t5")
    assert "lapses" in train("run", settings).messages
    assert "needs validation" in refusal("train", **settings, **{"checkpoint.best": "eval/loss"})
    settings |= {"data.validation_fraction": 0.2, "checkpoint.best": "eval/los"}
    assert "Did you mean eval/loss?" in refusal("train", **settings)


def test_a_new_tokenizer_learns_from_training_text_only_and_sizes_the_model(job):
    settings = job("bert") | {"model.pretrained": False, "tokenizer.vocab_size": 200}
    run = train("run", settings | {"data.validation": write_lines("b.txt", ["жж the"] * 50)})
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    assert len(tokenizer) == load(run.model).config.vocab_size == 200
    assert tokenizer.tokenize("ЖЖ The") == ["[UNK]", "the"]
    assert tokenizer("the").input_ids[::2] == [tokenizer.cls_token_id, tokenizer.sep_token_id]


def test_saved_settings_repeat_a_run_from_random_weights(job):
    first = train("first", job("bert", dropout=0.1) | {"model.pretrained": False, "tokenizer.vocab_size": 200})
    assert_same_run(train("again", {"recipe": first.folder / "config.yaml"}), first)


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


@pytest.mark.parametrize("name", ["bert", "gpt2", "spans"])
def test_samples_are_cut_by_tokens_so_text_without_spaces_is_no_obstacle(job, name):
    settings = job(name) | {"data.validation": write_lines("long.txt", ["a,b." * 900]), "eval.generate_examples": 1}
    (sample,) = json_lines((train("run", settings).folder / "samples.jsonl").read_text())
    assert sample["input"].startswith("a,b")
    assert len(sample["input"]) < 40


def test_a_t5_with_its_own_head_gets_one_from_scratch(job):
    run = train("run", job("flan") | {"model.pretrained": False})
    assert not run.weights()["lm_head.weight"].equal(run.weights()["shared.weight"])
    assert run.values("train/loss")[0] == pytest.approx(math.log(600), abs=1)


def test_eval_uses_the_stage_that_the_weights_are_from(job):
    settings = job("bert") | {"stages.a.share": 0.9, "stages.b.data.max_length": 64, "data.validation_fraction": 0.3}
    run = train("run", settings)
    assert run.values("train/stage") == ["a"] * 3
    assert json.loads(cli("eval", run.folder).stdout)["eval/loss"] == run.values("eval/loss")[-1]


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
    assert "All 1 steps overflowed" in cli("train", **settings, status=1).stderr


def test_runs_on_one_machine_use_the_same_library_however_noisy_its_timing(job, monkeypatch):
    verdicts = iter([True, False])
    monkeypatch.setattr(products, "onednn_is_faster", lambda: next(verdicts))
    runs = [train(folder, job("bert") | {"data.cache_dir": "cache"}) for folder in ("first", "second")]
    assert [saved_state(run.folder / "checkpoints/step-000003")["onednn"] for run in runs] == [True, True]

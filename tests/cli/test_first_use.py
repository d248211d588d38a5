import os
import signal
from pathlib import Path

import pytest
import torch
import transformers as tf
from support import Run, cli, json_lines, refusal, train, write_lines

from accel_train.config.generation import GenerationSettings
from accel_train.inference import predictor
from accel_train.inference.decoding import decode
from accel_train.inference.prompt import Prompt


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("output_dir=s3://bucket/run", "output_dir=s3://bucket/run: it should be a folder on a disk"),
        ("data.cache_dir=s3://bucket/cache", "it should be a folder on a disk"),
        ("schedule.min_lr=0.1", "schedule.min_lr=0.1 is above the peak"),
        ("optimizer.betas=0.9", "optimizer.betas=0.9: it needs more values, as a,b"),
        ("recipe=~nobody-at-all/x.yaml", "is neither a recipe nor a file"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(word, message):
    assert message in refusal("config", "recipe=bert_mlm", word)


def test_every_spelling_of_true_applies_the_demo():
    assert cli("config", "recipe=bert_mlm", "demo=y").stdout == cli("config", "recipe=bert_mlm", "demo=true").stdout


def test_a_header_is_left_out_where_columns_go_by_number():
    write_lines("a.csv", ["Tweet body,Mood", "fine,up"])
    numbered = {"data.header": True, "data.text_field": 1, "data.label_field": 2, "data.validation_fraction": 0}
    shown = cli("records", "recipe=text_classification", "data.train=a.csv", **numbered).stdout
    assert json_lines(shown) == [{"text": "fine", "label": "up"}]


def test_a_rare_label_may_be_held_out(job):
    rows = [{"text": f"text {number}", "label": number} for number in range(30)]
    run = train("run", job("labels") | {"data.train": write_lines("a.jsonl", rows), "data.validation_fraction": 0.3})
    assert run.facts["validation_records"] > 0
    assert tf.AutoConfig.from_pretrained(run.model).num_labels == 30


def test_settings_that_a_run_leaves_idle_are_warned_of(job):
    said = cli("prepare", **job("bert") | {"tokenizer.max_records": 5, "schedule.warmup": 10}).stderr
    assert "tokenizer.max_records has no effect" in said
    assert "schedule.warmup=10 outlasts the run's 3 steps" in said


def test_settings_that_a_command_leaves_idle_are_warned_of_or_refused(job):
    settings = job("t5") | {"generation.max_new_tokens": 2}
    train("run", settings)
    said = cli("eval", "run", f"data.test={settings['data.train']}", "eval.max_examples=1").stderr
    assert "eval.max_examples has no effect on a test set" in said
    assert "data.test has no effect here" in cli("generate", "run", "--prompt", "a", "data.test=a.tsv").stderr
    assert "eval.every=5 has no effect" in refusal("eval", "run", "eval.every=5")
    assert "model.name=other has no effect" in refusal("generate", "gpt2", "recipe=causal_lm", "model.name=other")


def test_predictions_are_written_through_a_link(job):
    train("run", job("t5") | {"data.validation_fraction": 0.2, "generation.max_new_tokens": 2})
    Path("link").symlink_to("target")
    cli("eval", "run", "--predictions", "link")
    assert len(json_lines(Path("target").read_text())) == Run("run").facts["validation_records"]


def test_another_programs_run_json_is_refused(job):
    Path("theirs").mkdir()
    write_lines("theirs/run.json", [{"id": 1}])
    for command in (["status", "theirs"], ["report", "theirs"]):
        assert "run.json was not written by accel-train" in refusal(*command)
    assert "run.json was not written by accel-train" in refusal("train", **job("bert"), output_dir="theirs")


def test_a_restart_keeps_the_old_run_on_its_own_mount(job, monkeypatch):
    train("run", job("bert"))
    monkeypatch.setattr(os.path, "ismount", lambda path: Path(path).name == "run")
    train("run", job("bert") | {"resume": "restart", "train.steps": 2})
    assert (Run("run/old-1").facts["step"], Run("run").facts["step"]) == (3, 2)


def test_a_best_score_in_a_validation_that_was_made_up_is_recorded(job, monkeypatch):
    settings = job("t5") | {"eval.generate_examples": 1, "data.validation_fraction": 0.2, "eval.every": 0}
    with monkeypatch.context() as patch:
        patch.setattr(predictor, "decode", lambda *a, **k: signal.raise_signal(signal.SIGUSR1) or decode(*a, **k))
        assert train("run", settings).facts["best"] is None
    run = train("run", settings)
    assert run.facts["best"] == {"step": 3, "value": run.values("eval/loss")[-1]}


def test_a_decoder_whose_positions_start_late_is_decoded_at_its_own():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = tf.RobertaConfig(vocab_size=23, is_decoder=True, initializer_range=1.0, pad_token_id=1, **shape)
    model, ids = tf.RobertaForCausalLM(config).eval(), [5, 9, 4]
    for _ in range(8):
        ids.append(2 + int(model(torch.tensor([ids])).logits[0, -1, 2:].argmax()))
    settings = GenerationSettings(max_new_tokens=8)
    assert decode(model, [Prompt(ids[:3])], settings, end_ids=[0], seeds=[0], banned_ids=[0, 1]) == [ids[3:]]

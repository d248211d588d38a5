"""Distillation, against its formula in plain PyTorch."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from gpu_stand_ins import as_a_gpu
from support import (
    ADAM,
    assert_same_run,
    assert_trains_as_plain_pytorch,
    cli,
    label_logits,
    load,
    refusal,
    roughened,
    train,
)
from torch.nn import functional as F

from accel_train.distributed.hardware import Hardware
from accel_train.plan.memory import MemoryPlanner

WEIGHT, TEMPERATURE = 0.7, 2.0


def teacher_like(folder, **changes):
    """Saves another model of the same architecture and tokenizer, and returns the settings that distil it."""
    torch.manual_seed(1)
    student = load(folder)
    roughened(type(student)(tf.AutoConfig.from_pretrained(folder, **changes))).save_pretrained("teacher")
    tf.AutoTokenizer.from_pretrained(folder).save_pretrained("teacher")
    return taught_by("teacher")


def taught_by(folder):
    return {"distill.teacher": folder, "distill.weight": WEIGHT, "distill.temperature": TEMPERATURE}


def formula(folder, columns=slice(None)):
    teacher = load(folder).requires_grad_(False)

    def loss(model, examples):
        total = count = 0
        for example in examples:
            (ours, labels), (theirs, _) = label_logits(model, example), label_logits(teacher, example)
            theirs = F.pad(theirs[:, columns], (0, ours.shape[1] - theirs.shape[1]), value=-torch.inf)
            soft = F.kl_div((ours / TEMPERATURE).log_softmax(1), (theirs / TEMPERATURE).softmax(1), reduction="sum")
            total += (1 - WEIGHT) * F.cross_entropy(ours, labels, reduction="sum") + WEIGHT * TEMPERATURE**2 * soft
            count += len(labels)
        return total / count

    return loss


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "teacher"),
    [("llama", "gpt2"), ("t5", "flan"), ("bert", "deberta"), ("deberta", "bert")],  # DeBERTa gives its logits whole
)
def test_a_run_follows_the_formula(job, tiny, name, teacher):
    settings = job(name) | taught_by(tiny(teacher)) | {"train.micro_batch_size": 4, "train.steps": 2}
    assert_trains_as_plain_pytorch(train("run", settings), settings, formula(tiny(teacher)))


@pytest.mark.slow
def test_the_fused_kernel_follows_it_too(job, tiny):
    settings = job("bert") | taught_by(tiny("deberta")) | {"train.steps": 2}
    with as_a_gpu():
        run = train("run", settings)
    assert "turned off" not in run.messages
    assert_trains_as_plain_pytorch(run, settings, formula(tiny("deberta")))


@pytest.mark.parametrize("is_wider", [True, False])
def test_either_model_may_have_spare_rows(job, tiny, is_wider):
    teacher_like(tiny("llama"), vocab_size=700)
    student, teacher = (tiny("llama"), "teacher") if is_wider else ("teacher", tiny("llama"))
    settings = job("llama") | taught_by(teacher) | {"model.name": student, "train.steps": 2}
    assert_trains_as_plain_pytorch(train("run", settings), settings, formula(teacher))


@pytest.mark.parametrize(("names", "columns"), [(["1", "0"], [1, 0]), (["NEGATIVE", "POSITIVE"], [0, 1])])
def test_a_classifiers_classes_are_matched_by_name_or_else_by_number(job, tiny, names, columns):
    settings = job("labels") | teacher_like(tiny("classifier"), id2label=dict(enumerate(names))) | {"train.steps": 2}
    assert_trains_as_plain_pytorch(train("run", settings), settings, formula("teacher", columns))


def test_it_resumes_exactly_validates_on_the_labels_and_outlives_its_teacher(job, tiny):
    settings = job("bert", dropout=0.1) | ADAM | teacher_like(tiny("bert", 0.1)) | {"data.validation_fraction": 0.2}
    whole = train("whole", settings)
    train("resumed", settings | {"train.stop_after": 1})
    assert_same_run(train("resumed", settings), whole)

    teacher_like(tiny("bert"), num_hidden_layers=1)
    assert "distill.teacher now has other weights" in refusal("train", **settings, output_dir="whole")
    shutil.rmtree("teacher")
    assert json.loads(cli("eval", "whole").stdout)["eval/loss"] == pytest.approx(whole.values("eval/loss")[-1])


def test_an_export_withholds_the_teachers_path(job, tiny):
    train("run", job("llama") | taught_by(tiny("gpt2")) | {"train.steps": 1})
    cli("export", "run", "out", "--public")
    for name in ("README.md", "accel_train.yaml"):
        assert str(tiny("gpt2").parent) not in Path("out", name).read_text()


@pytest.mark.slow
def test_the_teacher_counts_against_the_memory(job, tiny, monkeypatch):
    limits, limit = [], MemoryPlanner._own_limit
    monkeypatch.setattr(MemoryPlanner, "_own_limit", lambda *given: limits.append(limit(*given)) or limits[-1])
    monkeypatch.setattr(Hardware, "memory", lambda _: 4 * 2**20)
    settings = job("llama") | {"train.steps": 1}
    train("alone", settings)
    assert "cannot be traced" not in train("taught", settings | teacher_like(tiny("llama"), hidden_size=128)).messages
    assert limits[1].tokens < 0.8 * limits[0].tokens


def test_a_teacher_that_does_not_fit_is_refused_with_a_remedy(job, tiny):
    def message(name, own):
        return " ".join(refusal("prepare", **job(name) | own).split())

    assert "add distill.teacher=MODEL" in message("llama", {"distill.weight": 0.3})
    assert "distill.teacher=./nowhere cannot be loaded" in message("llama", taught_by("./nowhere"))
    assert "has another vocabulary" in message("llama", taught_by(tiny("openai")))
    assert "this task needs an encoder" in message("bert", taught_by(tiny("llama")))
    assert "first tune the teacher" in message("gpt2", taught_by(tiny("llama")) | {"task.bos_token": "<|new|>"})
    assert "Train it for this task first" in message("labels", taught_by(tiny("bert")))
    assert "has 20 positions" in message("bert", teacher_like(tiny("bert"), max_position_embeddings=20))
    assert "picks one of a, b, c" in message(
        "labels", teacher_like(tiny("classifier"), id2label=dict(enumerate("abc")))
    )

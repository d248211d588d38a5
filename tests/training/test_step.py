"""Objectives other than cross-entropy, against the whole step in one pass of plain PyTorch."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as tf
from support import (
    OBJECTIVES,
    assert_same_run,
    assert_same_update,
    cli,
    json_lines,
    load,
    preview,
    refusal,
    train,
    with_objective,
    write_lines,
)
from torch.nn import functional as F

from accel_train.errors import UserError
from accel_train.models.router_loss import find_router_loss
from accel_train.tasks.base import Task

SPLITS = {
    "whole": {},
    "split": {"train.micro_batch_size": 3},
    "checkpointed": {"train.micro_batch_size": 1, "train.gradient_checkpointing": True},
    "padded": {"train.micro_batch_size": 4, "train.fast_path": False},
}
every_split = pytest.mark.parametrize("split", SPLITS.values(), ids=SPLITS)


@pytest.fixture
def objective(job, forget_plugins):
    write_lines("objectives.py", OBJECTIVES)
    return lambda name, **options: with_objective(job, name, **options)


def assert_takes_these_steps(run, model, settings, loss_of):
    """`loss_of(examples, their numbers)` gives a whole step's loss, and what the run should have logged for it."""
    start, examples = {name: each.clone() for name, each in model.state_dict().items()}, preview(settings)
    size = settings["train.batch_size"]
    for step in range(settings["train.steps"]):
        model.zero_grad()
        numbers = range(step * size, (step + 1) * size)
        loss, logged = loss_of([examples[each] for each in numbers], numbers)
        loss.backward()
        torch.optim.SGD(model.parameters(), settings["optimizer.lr"]).step()
        for metric, value in logged.items():
            assert run.values(metric)[step] == pytest.approx(float(value), rel=1e-4), metric
    assert_same_update(load(run.model).state_dict(), model.state_dict(), start)


def sizes_of(settings):
    return torch.tensor([len(line) / 64 for line in Path(settings["data.train"]).read_text("utf-8").split("\n")])


def alone(model, example):
    return model(torch.tensor([example["input_ids"]]))


@every_split
def test_a_router_s_loss_is_that_of_the_whole_step(job, split):
    settings = job("mixtral") | {"data.max_length": 20, "model.config.router_aux_loss_coef": 0.7} | split
    run, model = train("run", settings), load(settings["model.name"])
    assert run.facts["fast_path"] == split.get("train.fast_path", True)

    def loss_of(examples, _):
        ids = torch.tensor([each["input_ids"] for each in examples])
        output = model(ids, output_router_logits=True)
        loss = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        return loss + 0.7 * output.aux_loss, {"train/loss": loss.item(), "train/router_loss": output.aux_loss.item()}

    assert_takes_these_steps(run, model, settings, loss_of)


@pytest.mark.parametrize("task", ["sft", "text_classification"])
def test_a_router_sees_every_token_and_no_padding(job, task):
    rows = [{"prompt": "Count. " * (1 + each), "response": "1 " * (1 + each % 2)} for each in range(7)]
    if task != "sft":
        rows = [{"text": row["prompt"], "label": len(row["response"])} for row in rows]
    settings = job("mixtral") | {"recipe": task, "data.train": write_lines("rows.jsonl", rows), "train.steps": 1}
    settings |= {"data.max_length": 64, "train.micro_batch_size": 3, "checkpoint.best": None}
    ids = [torch.tensor(each["input_ids"]) for each in preview(settings)]
    padded = [torch.nn.utils.rnn.pad_sequence(each, True) for each in (ids, list(map(torch.ones_like, ids)))]
    stock = load(settings["model.name"])(*padded, output_router_logits=True).aux_loss.item()
    for fast_path in (True, False):
        run = train(f"run-{fast_path}", settings | {"train.fast_path": fast_path})
        assert run.values("train/router_loss") == pytest.approx([stock], rel=1e-5)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (tf.MixtralConfig(), (0.001, 2)),
        (tf.Qwen3MoeConfig(), (0.001, 8)),
        (tf.OlmoeConfig(), (0.01, 8)),
        (tf.MixtralConfig(router_aux_loss_coef=0.0), None),
        (tf.LlamaConfig(), None),
    ],
    ids=lambda each: getattr(each, "model_type", ""),
)
def test_a_router_s_loss_is_found_in_the_config(config, expected):
    assert find_router_loss(config) == expected


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        (tf.SwitchTransformersConfig(router_aux_loss_coef=0.0), "router_z_loss_coef"),
        (tf.DeepseekV2Config(aux_loss_alpha=0.001), "aux_loss_alpha"),
        (tf.BambaConfig(z_loss_coefficient=0.1), "z_loss_coefficient"),
        (tf.LlamaConfig(load_balance_coeff=0.1), "load_balance_coeff"),
    ],
    ids=lambda each: getattr(each, "model_type", ""),
)
def test_any_other_auxiliary_loss_is_refused_by_any_name(config, remedy):
    with pytest.raises(UserError, match=f"add model.config.{remedy}=0.0.$"):
        find_router_loss(config)


def test_a_router_loss_by_another_formula_is_refused(monkeypatch):
    from transformers.models.mixtral import modeling_mixtral

    monkeypatch.setattr(modeling_mixtral, "load_balancing_loss_func", lambda *_: torch.tensor(1.0))
    with pytest.raises(UserError, match=r"router_aux_loss_coef=0\.0"):
        find_router_loss(tf.MixtralConfig())


@pytest.mark.slow
def test_a_mixture_of_experts_resumes_with_the_loss_that_it_began_with(job):
    settings = job("mixtral") | {"train.steps": 4, "log.every": 3, "train.micro_batch_size": 4}
    unbroken = train("unbroken", settings)
    for folder in ("run", "old"):
        train(folder, settings | {"train.stop_after": 2})
    assert_same_run(run := train("run", settings), unbroken)
    assert run.series("train/router_loss") == unbroken.series("train/router_loss") != []

    manifest = json.loads((path := Path("old/checkpoints/step-000002/manifest.json")).read_text())
    del manifest["state"]["router_loss"], manifest["state"]["unlogged"]["counts"]  # as release 0.1 wrote it
    path.write_text(json.dumps(manifest))
    assert train("old", settings).values("train/router_loss") == []


@every_split
def test_a_step_s_loss_sees_the_whole_step(objective, split):
    settings = objective("neighbours") | split
    run = train("run", settings)
    model, sizes = tf.AutoModel.from_pretrained(settings["model.name"]), sizes_of(settings).double()
    model.pooler = load(run.model).pooler  # the base has none, and the loss does not use it

    def loss_of(examples, numbers):
        vectors = F.normalize(torch.cat([alone(model, each).last_hidden_state.sum(1) for each in examples]))
        own, itself = (sizes[list(numbers)] + 1e-6 * torch.tensor(numbers) ** 0.5).float(), 1e4 * torch.eye(7)
        loss = F.cross_entropy(20 * vectors @ vectors.T - itself, ((own - own[:, None]).abs() + itself).argmin(1))
        return loss, {"train/loss": loss.item(), "train/rivals": 6}

    assert_takes_these_steps(run, model, settings, loss_of)


@pytest.mark.parametrize(("size", "passes"), [(7, 1), (3, 6)])
def test_a_first_pass_repeats_its_dropout_and_is_spared_a_single_micro_batch(objective, monkeypatch, size, passes):
    settings = objective("neighbours", dropout=0.3) | {"train.steps": 1, "train.micro_batch_size": size}
    cli("config", **settings)  # which imports the plugin
    from accel_train.registry import TASKS

    seen, first_pass = [], TASKS["neighbours"].first_pass
    monkeypatch.setattr(TASKS["neighbours"], "first_pass", lambda *given: seen.append(first_pass(*given)) or seen[-1])
    train("run", settings)
    assert len(seen) == passes
    for first, second in zip(seen[: passes // 2], seen[passes // 2 :], strict=False):
        assert (first["vector"].requires_grad, second["vector"].requires_grad) == (False, True)
        torch.testing.assert_close(first["vector"], second["vector"])


def test_a_step_s_loss_gets_fp32_in_validation_too(objective, monkeypatch):
    settings = objective("neighbours") | {"train.steps": 1}
    cli("config", **settings)  # which imports the plugin
    from accel_train.registry import TASKS

    task, seen = TASKS["neighbours"], set()
    first_pass, step_loss = task.first_pass, task.step_loss

    def noting(self, features):
        seen.add((torch.is_grad_enabled(), features["vector"].dtype))
        return step_loss(self, features)

    monkeypatch.setattr(task, "first_pass", lambda *given: {k: v.bfloat16() for k, v in first_pass(*given).items()})
    monkeypatch.setattr(task, "step_loss", noting)
    train("run", settings | {"data.validation": settings["data.train"]})
    assert seen == {(True, torch.float32), (False, torch.float32)}


@pytest.mark.parametrize("name", ["likelihood", "neighbours"])
def test_a_backend_is_handed_no_view_for_fsdp2_to_warn_of(objective, monkeypatch, name):
    settings = objective(name) | {"train.steps": 1}
    cli("config", **settings)  # which imports the plugin
    from accel_train.distributed.backend import Backend
    from accel_train.registry import TASKS

    seen, forward, first_pass = [], Backend.forward, TASKS["neighbours"].first_pass
    monkeypatch.setattr(Backend, "forward", lambda *given: seen.append(forward(*given)) or seen[-1])
    monkeypatch.setattr(
        TASKS["neighbours"], "first_pass", lambda *given: {k: v[:] for k, v in first_pass(*given).items()}
    )
    train("run", settings)
    [(loss, _, features)] = seen
    assert [each._base for each in (loss, *features.values()) if each.requires_grad] == [None]


def test_a_step_s_loss_is_validated_on_steps_of_the_training_s_size(objective, sample):
    settings = objective("neighbours") | {"data.validation": write_lines("held.txt", sample("prose.txt", 57)[40:])}
    settings |= {"train.steps": 1, "eval.generate_examples": 2, "checkpoint.best": "pearson"}
    run = train("run", settings)
    assert run.values("eval/rivals") == [pytest.approx((2 * 7 * 6 + 3 * 2) / 17)]
    assert not run.values("eval/perplexity")
    scores = json.loads(cli("eval", "run", "plugins=./objectives.py", "train.micro_batch_size=2").stdout)
    for metric in ("eval/loss", "eval/found", "eval/pearson"):
        assert [scores[metric]] == pytest.approx(run.values(metric), rel=1e-4)

    smaller = json.loads(cli("eval", "run", "plugins=./objectives.py", "train.batch_size=2").stdout)
    assert smaller["eval/rivals"] == pytest.approx(16 / 17)

    rows = json_lines(cli("generate", "run", "plugins=./objectives.py", "--input", "held.txt", "--json").stdout)
    norms, lengths = zip(*((np.linalg.norm(row["output"]), len(row["input"])) for row in rows), strict=True)
    assert scores["eval/pearson"] == pytest.approx(np.corrcoef(norms, lengths)[0, 1], rel=1e-4)


@every_split
def test_a_loss_of_log_probabilities_takes_its_extras_and_its_divisor(objective, split):
    settings = objective("likelihood") | split
    run, model, sizes = train("run", settings), load(settings["model.name"]), sizes_of(settings)

    def loss_of(examples, numbers):
        pairs = ((alone(model, each).logits[0, :-1], torch.tensor(each["input_ids"][1:])) for each in examples)
        log_probs = -torch.stack([F.cross_entropy(*each, reduction="sum") for each in pairs])
        loss = (sizes[list(numbers)] * (log_probs / 100) ** 2).mean()
        return loss, {"train/loss": loss.item(), "train/log_prob": log_probs.mean().item()}

    assert_takes_these_steps(run, model, settings, loss_of)


def test_extras_and_divisors_survive_a_mixture(objective, sample):
    lines, settings = sample("prose.txt", 7), objective("likelihood") | {"train.steps": 1}
    files = [write_lines("a.txt", lines[:3]), write_lines("b.txt", lines[3:])]
    mixed = train("mixed", settings | {"data.train": ",".join(files), "data.weights": "3,4"})
    plain = train("plain", settings | {"data.train": write_lines("both.txt", lines)})
    assert mixed.values("train/loss") == pytest.approx(plain.values("train/loss"), rel=1e-5)


def test_fractions_are_targets_and_a_task_s_metrics_are_logged_across_a_resume(objective):
    settings = objective("regression") | {"log.every": 3, "optimizer.lr": 0.01, "train.fast_path": True}
    assert [each["labels"] for each in preview(settings, 3)] == pytest.approx(sizes_of(settings)[:3].tolist())
    assert f"→ ⟦{sizes_of(settings)[0]:.6g}⟧" in cli("preview", **settings).stdout
    train("run", settings | {"train.stop_after": 2})
    run = train("run", settings)
    assert run.values("train/rmse") == pytest.approx(np.sqrt(run.values("train/loss")))
    assert run.series("train/rmse") == train("unbroken", settings).series("train/rmse")


def test_counts_that_a_task_s_metrics_cannot_use_are_logged_as_means(job, monkeypatch):
    loss = Task.loss
    monkeypatch.setattr(Task, "loss", lambda *given: (loss(*given)[0], {"texts": 2 * given[2].sequence_count, "lr": 1}))
    run = train("run", job("labels") | {"train.micro_batch_size": 3})
    assert (run.values("train/texts"), run.values("train/lr")) == ([2, 2, 2], [0.05] * 3)


def test_scores_and_spans_are_printed_as_json(objective):
    train("run", objective("likelihood") | {"train.steps": 1})
    command = ("generate", "run", "plugins=./objectives.py", "--prompt", "Hi")
    assert cli(*command).stdout == "first\n"
    entities = [{"start": 0, "end": 1, "label": "first"}]
    expected = {"input": "Hi", "output": "first", "scores": {"a": 0.25}, "entities": entities}
    assert json.loads(cli(*command, "--json").stdout) == expected


@pytest.mark.parametrize(
    ("name", "right", "wrong", "clue"),
    [
        ("neighbours", "def step_loss", "def other", "Give it both"),
        ("neighbours", "def (step_loss|first_pass)", "def other", "no logits"),
        ("neighbours", r", divisor=len\(indices\)", "", "Give its batches a divisor"),
        ("neighbours", r'return \{"vector": (.*), "size".*', r"return \1", "a dict of tensors"),
        ("neighbours", r'"size": inputs.extras\["size"\]', '"size": inputs.extras["size"].sum()', "at least one axis"),
        ("neighbours", r'"size": inputs.extras\["size"\]', '"size": inputs.extras["size"][None]', "cannot be joined"),
        ("neighbours", "return loss, .*", "return loss", "a dict of counts"),
        ("neighbours", "return loss, ", "return loss.detach(), ", "step_loss has no gradient"),
        ("likelihood", r'\{"size": sizes\}', '{"size": sizes.astype(str)}', "size that are not numbers"),
        ("likelihood", r"log_probs.sum\(\)", "log_probs", "Sum it over the examples"),
        ("likelihood", "for _ in inputs", "for _ in inputs[1:]", "1 outputs for 2 inputs"),
        ("likelihood", "def question", "def other", "needs a `reference` or a `question`"),
        ("regression", r'\{"squares": squares\}', "{}", "metrics reads 'squares'"),
    ],
)
def test_a_slip_in_a_plugin_is_named(objective, name, right, wrong, clue):
    write_lines("objectives.py", [re.sub(right, wrong, line) for line in OBJECTIVES])
    own = {"train.steps": 1, "train.micro_batch_size": 4, "data.validation_fraction": 0.2, "eval.generate_examples": 2}
    assert clue in refusal("train", **objective(name) | own)

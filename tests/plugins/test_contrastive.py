"""The plugin in examples/contrastive, whose loss is taken on the whole step, and those in docs/plugins.md."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import ROOT, Trajectory, assert_follows, cli, json_lines, train, write_lines
from torch.nn import functional as F

EXAMPLE = ROOT / "examples" / "contrastive"
PAIRS = [line.split("\t") for line in (EXAMPLE / "sample.tsv").read_text().splitlines()[1:22]]


@pytest.fixture
def example(tmp_path):
    """A copy, since `forget_plugins` forgets only what is in a temporary folder."""
    return shutil.copytree(EXAMPLE, tmp_path / "example")


@pytest.fixture
def settings(job, example):
    data = write_lines("pairs.jsonl", [{"anchor": anchor, "positive": positive} for anchor, positive in PAIRS])
    own = {"recipe": example / "recipe.yaml", "data.train": data, "data.shuffle": False, "data.max_length": 64}
    return job("bert") | own


def embed(model, texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    states = [model(**tokenizer(text, return_tensors="pt")).last_hidden_state for text in texts]
    return F.normalize(torch.cat([each.mean(1) for each in states]))


def in_plain_pytorch(settings):
    """Returns the trajectory and each step's accuracy, with each whole step in one backward pass."""
    model = transformers.AutoModel.from_pretrained(settings["model.name"], add_pooling_layer=False)
    start = {name: each.clone() for name, each in model.state_dict().items()}
    size, losses, norms, accuracies = settings["train.batch_size"], [], [], []
    for first in range(0, len(PAIRS), size):
        anchors, positives = (embed(model, texts) for texts in zip(*PAIRS[first : first + size], strict=True))
        scores, own = anchors @ positives.T / 0.05, torch.arange(size)
        loss = F.cross_entropy(scores, own)
        model.zero_grad()
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), torch.inf).item())
        accuracies.append((scores.argmax(1) == own).float().mean().item())
        torch.optim.SGD(model.parameters(), settings["optimizer.lr"]).step()
    return Trajectory(losses, norms, start, model.state_dict()), accuracies


def test_it_is_short_and_uses_only_the_public_api():
    lines = (EXAMPLE / "contrastive.py").read_text().splitlines()
    assert len(lines) < 80
    assert [line for line in lines if "accel_train" in line] == ["from accel_train import plugin"]


@pytest.mark.parametrize("micro_batch_size", [3, "auto"])
def test_it_trains_as_plain_pytorch(settings, micro_batch_size):
    run = train("run", settings | {"train.micro_batch_size": micro_batch_size})
    trajectory, accuracies = in_plain_pytorch(settings)
    assert_follows(run, trajectory)
    assert run.values("train/accuracy") == pytest.approx(accuracies)


def test_the_demo_learns_and_generate_gives_each_texts_vector(example):
    run = train("run", {"recipe": example / "recipe.yaml", "train.precision": "fp32", "train.steps": 20})
    assert run.values("eval/accuracy")[-1] > 0.5  # chance is about 0.05
    texts = PAIRS[0]
    prompts = [word for text in texts for word in ("--prompt", text)]
    lines = json_lines(cli("generate", "run", "--json", *prompts, plugins=example / "contrastive.py").stdout)
    expected = embed(transformers.AutoModel.from_pretrained(run.model), texts)
    torch.testing.assert_close(torch.tensor([line["output"] for line in lines]), expected)


@pytest.mark.parametrize(("name", "metric"), [("smooth", "eval/f1_macro"), ("rank", "eval/ordered")])
def test_the_manuals_losses_train_and_validate_as_written(job, name, metric):
    source = re.search(rf"```python\n(# {name}.py\n.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]
    Path("mine.py").write_text(source)
    run = train("run", job("labels") | {"plugins": "./mine.py", "task.name": name, "data.validation_fraction": 0.3})
    assert 0 < run.values(metric)[-1] <= 1


def test_the_manuals_schedule_and_callback_work_as_written(job):
    page = (ROOT / "docs/plugins.md").read_text()
    for source, name in re.findall(r"```python\n(# (inverse_sqrt|good_enough).py\n.*?)```", page, re.DOTALL):
        Path(f"{name}.py").write_text(source)
    own = {"plugins": "./inverse_sqrt.py,./good_enough.py", "schedule.name": "inverse_sqrt", "callbacks": "good_enough"}
    easy = write_lines("easy.jsonl", [{"text": word, "label": word} for word in ["the"] * 39 + ["a"]])
    own |= {"data.train": easy, "data.validation": easy, "train.steps": 40, "eval.every": 4}
    run = train("run", job("labels") | own)
    assert run.values("train/lr")[:4] == pytest.approx([0.05 / step**0.5 for step in (1, 2, 3, 4)])
    assert run.facts["status"] == "stopped"


def test_a_plugin_that_changes_only_the_loss_keeps_the_split_the_weights_and_the_trivial_answer(job):
    source = re.search(r"```python\n(# smooth.py\n.*?)```", (ROOT / "docs/plugins.md").read_text(), re.DOTALL)[1]
    Path("mine.py").write_text(source.replace("label_smoothing=0.1", "label_smoothing=0.0"))
    settings = job("labels") | {"data.validation_fraction": 0.3, "task.class_weights.1": 3}
    runs = train("own", settings), train("plugin", settings | {"plugins": "./mine.py", "task.name": "smooth"})
    own, plugin = (json.loads((each.folder / "scores.json").read_text()) for each in runs)
    assert runs[1].values("train/loss") == pytest.approx(runs[0].values("train/loss"))
    for metric in ("loss", "f1_macro"):
        wanted, got = (each[0]["scores"][metric]["baselines"]["the commonest class"] for each in (own, plugin))
        assert got == pytest.approx(wanted)


def test_a_loss_that_reads_hidden_states_says_that_it_has_no_trivial_answer(job):
    Path("mine.py").write_text(
        "from accel_train import plugin\n"
        "@plugin.TASKS.register('small')\n"
        "class Small(plugin.TASKS['classification']):\n"
        "    def loss(self, network, inputs):\n"
        "        loss, counts = super().loss(network, inputs)\n"
        "        return loss + network.hidden(inputs).square().mean(1).sum(), counts\n"
    )
    run = train("run", job("labels") | {"plugins": "./mine.py", "task.name": "small", "data.validation_fraction": 0.3})
    assert "so the commonest class is left out" in run.messages
    assert list(json.loads((run.folder / "scores.json").read_text())[0]["scores"]["loss"]["baselines"]) == [
        "the base model"
    ]

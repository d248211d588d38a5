"""What a release stored still opens, and what it offered is still there."""

import json
import re
import shutil
from pathlib import Path

import pytest
from released import record_extensions as extended
from released.record import METRICS, RUNS, interface
from support import cli, refusal, train
from transformers import AutoConfig, AutoTokenizer

RELEASES = sorted(path.parent for path in Path(__file__).with_name("released").glob("*/interface.json"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def release(request, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, "release"))
    return json.loads(Path("losses.json").read_text())


@pytest.mark.usefixtures("release")
def test_every_command_flag_recipe_and_setting_is_kept_with_its_default():
    released, now = json.loads(Path("interface.json").read_text()), interface()
    assert {key: now.get(key, "gone") for key in released} == released


@pytest.mark.parametrize("name", RUNS)
def test_a_stopped_run_goes_on_as_it_would_have(release, name):
    run = train(name, {"recipe": f"{name}/config.yaml", "train.stop_after": None})
    assert "Resuming from" in run.messages
    assert run.facts["fast_path"]  # though the model has fewer positions than the start-up check uses
    for metric in METRICS:
        assert run.values(metric) == pytest.approx(release[name][metric], rel=1e-4)


def test_a_model_scores_as_it_did(release):
    scores = json.loads(cli("eval", "model").stdout)
    assert scores["eval/loss"] == pytest.approx(release["whole"]["eval/loss"][-1], rel=1e-4)


@pytest.fixture
def extensions(release, forget_plugins):
    return json.loads(Path("extensions.json").read_text())


@pytest.mark.parametrize("name", extended.RUNS)
def test_a_stopped_run_of_plugins_goes_on_as_it_would_have(extensions, name):
    got, wanted = extended.results(extended.train(name, f"extended/{name}")), extensions[name]
    assert (got["samples"], got["diary"]) == (wanted["samples"], wanted["diary"])
    for row, earlier in zip(got["history"], wanted["history"], strict=True):
        assert row.get("train/stage") == earlier.pop("train/stage", None)
        assert {key: row.get(key) for key in earlier} == pytest.approx(earlier, rel=1e-4)


@pytest.mark.parametrize("name", extended.RUNS)
def test_plugins_begin_a_run_as_they_did(extensions, name):
    assert extended.diary(extended.train(name, "new")) == extensions[name]["first_diary"]
    ours, theirs = (Path(run, "checkpoints/step-000002") for run in ("new", f"extended/{name}"))
    assert AutoConfig.from_pretrained(ours).id2label == AutoConfig.from_pretrained(theirs).id2label
    assert AutoTokenizer.from_pretrained(ours).get_vocab() == AutoTokenizer.from_pretrained(theirs).get_vocab()
    assert extended.train(name, "new").status == "finished"


@pytest.mark.usefixtures("extensions")
def test_plugins_still_give_a_demo_mark_their_options_and_refuse():
    tagger = ("plugins=extensions", "recipe=tagger", "data.max_length=12")
    assert "tagged.jsonl" in cli("train", *tagger, "train.steps=1", "data.validation_fraction=0.2").stderr
    assert "holds for the whole run" in refusal("config", *tagger, "stages.a.task.lower=false")
    assert "seed=13 is unlucky" in refusal("train", *tagger, "callbacks=diary", "seed=13")
    labels = cli("generate", "extended/tagger", "plugins=extensions", "task.separator=+", "--prompt", "a small cat")
    assert re.fullmatch(r"(long|short)(\+(long|short)){2}\n", labels.stdout)

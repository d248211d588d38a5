"""What a release stored still opens, and what it offered is still there."""

import json
import shutil
from pathlib import Path

import pytest
from released.record import METRICS, RUNS, interface
from support import cli, train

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

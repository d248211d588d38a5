"""The recipes as they are shipped."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import yaml
from support import ROOT, Run, cli, load

from accel_train.files import shipped


@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(set(shipped("recipes")) - {"mlm_continue"}))
def test_each_demo_learns_without_a_download(recipe):
    settings = {"recipe": recipe, "demo": True, "train.steps": 30, "log.every": 5, "eval.every": 0}
    messages = cli("train", **settings, **{"eval.generate_examples": 2}).stderr
    (run,) = map(Run, Path("runs").glob(f"{recipe}-demo-*"))
    assert (run.facts["status"], run.facts["fast_path"]) == ("finished", True)
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["model"]["name"] is None
    assert run.values("train/loss")[-1] < run.values("train/loss")[0]
    assert load(run.model).num_parameters() < 2e6
    scores_every_record = recipe in ("embedding", "text_classification")
    assert messages.count("  output  ") == (5 if scores_every_record else 2)
    assert "Warning" not in messages
    assert f"accelerate launch -m accel_train recipe={recipe} data.train=PATH" in messages


def test_continuing_has_a_demo_and_bert_mlm_points_to_it(tiny):
    settings = {"model.name": tiny("bert"), "train.steps": 1, "data.max_length": 32, "data.max_records": 20}
    assert "see recipe=mlm_continue" in cli("train", "recipe=bert_mlm", **settings).stderr
    assert "[MASK]" in cli("train", "recipe=mlm_continue", **settings).stderr


@pytest.mark.wheel
def test_a_wheel_finds_its_recipes_and_launch_configs():
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    zipfile.ZipFile(next(Path().glob("*.whl"))).extractall("site")

    def output(*arguments):
        command, environment = [sys.executable, "-m", "accel_train", *arguments], {**os.environ, "PYTHONPATH": "site"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    assert Path(output("launch-config", "ddp").strip()).is_relative_to(Path("site").resolve())
    assert output("recipes") == cli("recipes").stdout

"""The recipes as they are shipped: in a wheel, and to whoever installs from a git URL."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import installed
import pytest
import yaml
from support import ROOT, Run, cli, load

from accel_train.files import shipped


def pip(command, *arguments):
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([sys.executable, "-m", "pip", command, *options, *arguments], check=True)


def package_files(site):
    """Leaves out the records of where and how it was installed."""
    files = (path for path in site.rglob("*") if path.is_file() and path.name not in ("RECORD", "direct_url.json"))
    return {path.relative_to(site): path.read_bytes() for path in files if "__pycache__" not in path.parts}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The folder that the wheel is installed in."""
    wheels, folder = tmp_path_factory.mktemp("wheels"), tmp_path_factory.mktemp("site")
    pip("wheel", "--wheel-dir", wheels, ROOT)
    pip("install", "--no-compile", "--target", folder, *wheels.glob("*.whl"))
    return folder


@pytest.fixture(scope="module")
def installed_cli(site):
    """As `cli`, but from the installed wheel. One process serves all the tests, so torch is imported only once more."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(site)  # which the new process inherits
            assert Path(process.submit(installed.location).result()).is_relative_to(site)
        yield lambda *words, **settings: process.submit(installed.command, Path.cwd(), *words, **settings).result()


@pytest.mark.wheel
@pytest.mark.slow
@pytest.mark.parametrize("recipe", sorted(set(shipped("recipes")) - {"mlm_continue"}))
def test_each_demo_learns_without_a_download(installed_cli, recipe):
    settings = {"recipe": recipe, "demo": True, "train.steps": 30, "log.every": 5, "eval.every": 0}
    _, messages = installed_cli("train", **settings, **{"eval.generate_examples": 2})
    (run,) = map(Run, Path("runs").glob(f"{recipe}-demo-*"))
    assert (run.facts["status"], run.facts["fast_path"]) == ("finished", True)
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["model"]["name"] is None
    assert run.values("train/loss")[-1] < run.values("train/loss")[0]
    assert load(run.model).num_parameters() < 2e6
    scores_every_record = recipe in ("embedding", "text_classification")
    assert messages.count("  output  ") == (5 if scores_every_record else 2)
    assert "Warning" not in messages
    assert f"accelerate launch -m accel_train recipe={recipe} data.train=PATH" in messages


@pytest.mark.wheel
def test_continuing_has_a_demo_and_bert_mlm_points_to_it(installed_cli, tiny):
    settings = {"model.name": tiny("bert"), "train.steps": 1, "data.max_length": 32, "data.max_records": 20}
    assert "see recipe=mlm_continue" in installed_cli("train", "recipe=bert_mlm", **settings)[1]
    assert "[MASK]" in installed_cli("train", "recipe=mlm_continue", **settings)[1]


@pytest.mark.wheel
def test_a_wheel_has_its_command_recipes_configs_and_templates(site, installed_cli):
    command = [site / "bin/accel-train", "launch-config", "ddp"]
    printed = subprocess.run(command, env={"PYTHONPATH": site}, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert Path(printed.strip()).is_relative_to(site)
    assert installed_cli("recipes")[0] == cli("recipes").stdout
    source = {Path("accel_train", name) for name in package_files(ROOT / "accel_train")}
    assert source - set(package_files(site)) == set()


@pytest.mark.wheel
def test_a_git_url_installs_the_same_files_as_the_wheel(site, tmp_path):
    """The repository is made anew from the working tree, so that uncommitted changes count on both sides."""
    repository = tmp_path / "repository.git"
    subprocess.run(["git", "init", "--quiet", "--bare", repository], check=True)
    git = ["git", "-c", "user.name=test", "-c", "user.email=", f"--git-dir={repository}", f"--work-tree={ROOT}"]
    for command in ["add", "--all"], ["commit", "--quiet", "--no-gpg-sign", "--message", "Test"]:
        subprocess.run([*git, *command], cwd=ROOT, check=True)
    pip("install", "--no-compile", "--target", "from_git", f"git+{repository.as_uri()}")
    assert package_files(Path("from_git")) == package_files(site)

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file
from support import Run, cli, refusal, train

from accel_train.data.reading.stores import File

STOP = {"train.stop_after": 1}


@pytest.fixture
def settings(job):
    settings = job("llama") | {"train.steps": 2}
    return settings | {"model.name": shutil.copytree(settings["model.name"], "base")}


def halve(folder):
    path = Path(folder, "model.safetensors")
    save_file({name: tensor / 2 for name, tensor in load_file(path).items()}, path, {"format": "pt"})


def runs():
    return sorted(path.name for path in Path("runs").iterdir())


def test_other_weights_are_another_run_and_no_branch(settings):
    cli("train", **settings | STOP)
    (first,) = runs()
    halve("base")
    assert "model.name now has other weights" in refusal("train", **settings, name=first)
    assert "cannot be branched" in refusal("train", **settings, resume=f"runs/{first}/checkpoints/step-000001")
    assert "Resuming" not in cli("train", **settings | STOP).stderr
    assert len(runs()) == 2

    shutil.rmtree("base")
    assert " and ".join(runs()) in refusal("train", **settings)
    assert "Resuming" in cli("train", **settings, name=first).stderr


@pytest.mark.parametrize("fate", ["moved", "gone", "emptied", "annotated"])
def test_a_run_is_found_and_resumes_whatever_became_of_its_base(settings, fate):
    cli("train", **settings | STOP)
    if fate == "moved":
        settings["model.name"] = shutil.move("base", "elsewhere")
    elif fate == "gone":
        shutil.rmtree("base")
    elif fate == "emptied":
        Path("base/model.safetensors").unlink()
    else:
        Path("base/scores.json").write_text("{}")
    assert "Resuming" in cli("train", **settings).stderr
    (name,) = runs()
    assert (Run(f"runs/{name}").facts["name"], Run(f"runs/{name}").facts["status"]) == (name, "finished")


def test_a_run_folder_and_a_tokenizer_count_too(settings):
    train("parent", settings)
    child = settings | STOP | {"model.name": "parent", "tokenizer.name": "base"}
    train("run", child)
    Path("base/chat_template.jinja").write_text("{{ messages }}")
    assert "run: tokenizer.name has other content." in refusal("train", **child, output_dir="run")
    train("parent", settings | {"resume": "restart", "optimizer.lr": 0.1})
    assert "model.name now has other weights" in refusal("train", **child, output_dir="run")


def test_unchanged_weights_are_read_once(settings, monkeypatch):
    monkeypatch.setattr("accel_train.data.reading.digests.SETTLING_SECONDS", 0)
    read, original = [], File.open
    monkeypatch.setattr(File, "open", lambda file: read.append(file.name) or original(file))
    for _ in range(2):
        cli("train", **settings | STOP)
    assert read.count(str(Path("base/model.safetensors").absolute())) == 1


def test_a_run_of_the_first_release_is_found_under_its_default_name(request, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.config.rootpath / "tests/released/0.1", "release"))
    name = json.loads(Path("lora/run.json").read_text())["name"]
    recipe = shutil.copy("lora/config.yaml", f"{name.partition('-')[0]}.yaml")
    shutil.copytree("lora", f"runs/{name}")
    assert "Resuming" in cli("train", recipe=recipe, **{"train.stop_after": 3}).stderr
    assert runs() == [name]

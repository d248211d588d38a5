import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from support import cli, refusal

from accel_train.runs.integrity import DIGESTS_FILE, find_model_damage


def flip_last_bit(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def halve(path):
    os.truncate(path, path.stat().st_size // 2)


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


@pytest.fixture
def run(trained):
    return shutil.copytree(trained("gpt2").folder, Path("run"))


@pytest.mark.parametrize("has_digests", [True, False])
@pytest.mark.parametrize("harm", [halve, zero, Path.unlink])
@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_file_that_is_cut_zeroed_or_gone_is_found_with_or_without_digests(run, name, harm, has_digests):
    if not has_digests:
        (run / "model" / DIGESTS_FILE).unlink()
    assert find_model_damage(run / "model") is None
    harm(run / "model" / name)
    assert find_model_damage(run / "model").startswith(name)


def test_one_wrong_bit_stops_every_use_of_a_run_an_export_and_a_checkpoint(run):
    cli("export", run, "out")
    checkpoint = run / "checkpoints/step-000001"
    for folder in (run / "model", Path("out"), checkpoint):
        flip_last_bit(folder / "model.safetensors")
    for place in (run, run / "model", "out", checkpoint):
        for command, *more in (["generate"], ["eval"], ["export", "again"]):
            assert "model.safetensors is not as it was written" in refusal(command, place, *more)
    assert not Path("again").exists()
    assert f"delete out/{DIGESTS_FILE}" in refusal("eval", "out")
    Path("out", DIGESTS_FILE).unlink()
    cli("eval", "out")


def test_an_edited_card_or_config_is_no_damage_and_an_export_s_digests_are_its_own(run):
    (run / "model/README.md").write_text("# Mine\n")
    config = run / "model/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"use_cache": False}))
    cli("export", run, "out", "--public")
    assert Path("out/README.md").read_text() == "# Mine\n"
    checked = subprocess.run(["sha256sum", "-c", DIGESTS_FILE], cwd="out", capture_output=True, text=True, check=True)
    assert "model.safetensors: OK" in checked.stdout


def test_a_checkpoint_is_of_use_without_its_optimizer(run):
    checkpoint = run / "checkpoints/step-000001"
    manifest = json.loads((checkpoint / "manifest.json").read_text())
    manifest["files"]["optimizer.safetensors"] = "0" * 64
    (checkpoint / "manifest.json").write_text(json.dumps(manifest))
    assert find_model_damage(checkpoint) is None


def test_no_checkpoint_stands_in_unasked_for_a_final_model_that_is_gone(run):
    shutil.rmtree(run / "model")
    assert "it is gone. Run the same `train` command" in refusal("export", run, "out")
    cli("export", run, "out", "--checkpoint", "last")


@pytest.mark.parametrize("name", ["accel_train.yaml", "chat_template.jinja"])
def test_a_file_that_may_be_edited_may_not_be_cut(trained, name):
    path = shutil.copytree(trained("chat").model, Path("model")) / name
    text = path.read_text()
    path.write_text(text.replace("e", "E", 1))
    assert find_model_damage(path.parent) is None
    path.write_text(text[: len(text) // 2])
    assert find_model_damage(path.parent) == f"{name} is cut short or garbled"

"""Checkpoints as files: which are kept, and which are trusted."""

import json
import resource
from pathlib import Path

import pytest
from support import assert_same_run, cli, refusal, train

from accel_train.runs.checkpoints import Checkpoints


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["flipped bit", "missing file", "empty manifest"])
def test_a_damaged_checkpoint_is_passed_over_and_kept(adam, fault):
    settings = adam | {"checkpoint.every": 2}
    newest = train("run", settings | {"train.stop_after": 6}).folder / "checkpoints/step-000006"
    if fault == "flipped bit":
        content = (newest / "optimizer.safetensors").read_bytes()
        (newest / "optimizer.safetensors").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    elif fault == "missing file":
        (newest / "tokenizer.json").unlink()
    else:
        (newest / "manifest.json").write_text("")
    with Path("run/metrics.jsonl").open("a") as cut_short:
        cut_short.write('{"step": 7, "train/lo')
    run = train("run", settings)
    assert "step-000006 is passed over" in run.messages
    assert Path("run/checkpoints/damaged/step-000006-1/model.safetensors").exists()
    assert_same_run(run, train("unbroken", settings))


@pytest.mark.parametrize(("keep", "expected"), [(2, [6, 8]), (None, [2, 4, 6, 8]), (0, [])])
def test_old_checkpoints_are_pruned(adam, keep, expected):
    assert train("run", adam | {"checkpoint.every": 2, "checkpoint.keep": keep}).checkpoints == expected


def test_steps_sort_as_numbers(tmp_path):
    for name in ("step-1000000", "step-999000", "step-000010.bak"):
        (tmp_path / name).mkdir()
    assert Checkpoints(tmp_path).steps() == [999_000, 1_000_000]


@pytest.mark.slow
def test_a_failed_save_ends_the_run_and_spares_the_last_checkpoint(adam):
    settings = adam | {"checkpoint.every": 2, "checkpoint.keep": 1}
    run, limits = train("run", settings | {"train.stop_after": 2}), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))  # the weights fit; the optimizer's state does not
    try:
        message = cli("train", **settings, output_dir="run", status=1).stderr
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "step-000004 could not be written" in message
    assert (run.facts["status"], [path.name for path in Path("run/checkpoints").iterdir()]) == (
        "failed",
        ["step-000002"],
    )
    assert_same_run(train("run", settings), train("unbroken", settings))


@pytest.mark.quick
def test_a_newer_format_is_refused_rather_than_taken_for_damage(adam):
    manifest = train("run", adam | {"train.stop_after": 2}).folder / "checkpoints/step-000002/manifest.json"
    manifest.write_text(json.dumps({"format": 2}))
    assert "newer accel-train" in refusal("train", **adam, output_dir="run")
    assert manifest.exists()

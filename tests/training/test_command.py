import json
import shlex
import time
from datetime import datetime
from pathlib import Path

import pytest
from support import Run, cli, launch, train, words

import accel_train
from accel_train.config.recipes import read_mapping
from accel_train.config.resolving import resolve, resolve_layer
from accel_train.registry import CALLBACKS
from accel_train.tracking.callbacks import Callback
from accel_train.training.command import command_of, words_of


def test_a_run_keeps_its_first_command_and_start_and_adds_up_its_time(job):
    settings = job("llama") | {"notes": "it's $HOME; `first`"}
    before = time.time()
    first = train("run", settings | {"train.stop_after": 1}).facts
    assert shlex.split(first["command"]) == [
        *("accel-train", "train", *words(settings), "train.stop_after=1", "output_dir=run")
    ]
    assert first["directory"] == str(Path.cwd())
    assert before - 1 <= datetime.fromisoformat(first["started"]).timestamp() <= time.time()
    assert 0 < first["seconds"] <= time.time() - before

    Path("run/run.json").write_text(json.dumps(first | {"seconds": 500.0}))
    before = time.time()
    last = train("run", job("llama")).facts
    assert [last[key] for key in ("command", "started", "notes")] == [
        first[key] for key in ("command", "started", "notes")
    ]
    assert 500 < last["seconds"] <= 500 + time.time() - before
    assert before - 1 <= datetime.fromisoformat(last["ended"]).timestamp() <= time.time()


def test_notes_change_on_a_finished_run_and_stay_in_its_run_json(job, monkeypatch):
    seen = []

    class Forwarding(Callback):
        def on_start(self, run):
            seen.append(json.dumps(run.facts))

    monkeypatch.setattr(CALLBACKS, "_entries", {})
    CALLBACKS.add("forwarding", Forwarding)
    settings = job("llama") | {"log.trackers": "wandb,tensorboard", "callbacks": "forwarding"}
    run = train("run", settings | {"notes": "see /home/zebra"})
    cli("export", "run", "out")
    cli("report", "run")
    assert [path for path in Path().rglob("*") if path.is_file() and b"zebra" in path.read_bytes()] == [
        Path("run/run.json")
    ]
    assert "accel-train train" not in seen[0]
    assert "zebra" not in seen[0]

    assert train("run", settings | {"notes": "with hf_token=hunter2"}).facts["notes"] == "with hf_token=***"
    cli("runs", "run", "--notes", "third")
    assert train("run", settings).facts["notes"] == "third"
    train("run", settings | {"notes": None})
    assert run.facts["notes"] is None


@pytest.mark.parametrize(
    ("typed", "shown"),
    [
        ("data.train=https://me:hunter@host/a.txt", "data.train=[https://***@host/a.txt]"),
        ("data.train=[a.txt,https://host/b.txt?grant=hunter]", "data.train=[a.txt,https://host/b.txt?***]"),
        ('model.config.remote={"api_key":"hunter"}', 'model.config.remote={"api_key":"***"}'),
        ("--model.config.hf_token=hunter", "--model.config.hf_token=***"),
        ("notes=from a, b; password=hunter", "notes=from a, b; password=***"),
        ("optimizer.lr=1e-4", "optimizer.lr=1e-4"),
    ],
)
def test_a_command_holds_no_secret(typed, shown):
    given = ["recipe=causal_lm", typed]
    assert shlex.split(command_of(given, resolve(given).settings)) == ["accel-train", "train", given[0], shown]


def test_settings_from_python_become_words_that_mean_the_same():
    settings = {
        "data": {"train": [Path("a, b.txt"), "it's.txt", '"c".txt'], "validation": [], "shuffle": False},
        "model.config": {"sizes": [1, 2], "pairs": [[1, 2], [3, 4]], "none": None},
        "optimizer.lr": 1e-5,
        "notes": "a=b",
    }
    typed, problems = read_mapping(settings)
    expected = resolve_layer("causal_lm", typed, problems).settings
    assert resolve(["recipe=causal_lm", *words_of(typed)]).settings == expected


def test_a_run_from_python_has_a_command_that_finds_it_again(job):
    settings = job("llama")
    run = Run(accel_train.train(settings.pop("recipe"), settings).folder)
    assert "has already finished" in cli(*shlex.split(run.facts["command"])[1:]).stderr


@pytest.mark.launch
@pytest.mark.parametrize(("config", "processes"), [("single", 1), ("ddp", 2)])
def test_a_launched_run_records_the_launchers_command(job, config, processes):
    launch({"run": job("llama")}, config, processes)
    command = shlex.split(Run("run").facts["command"])
    assert command[1:4] == ["-m", "accelerate.commands.launch", "--config_file"]
    assert command[command.index("--num_processes") + 1] == str(processes)
    assert command[command.index("accel_train") + 1 :] == [*words(job("llama")), "output_dir=run"]

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from rich.cells import cell_len
from support import ROOT, cli, json_lines, refusal, train, write_lines


def stored(name, settings=None, log=(), **facts):
    folder = Path("runs", name)
    folder.mkdir(parents=True)
    usual = {"format": 1, "name": name, "status": "finished", "step": 4, "total_steps": 4, "identity": {}}
    write_lines(folder / "run.json", [usual | facts])
    write_lines(folder / "metrics.jsonl", log)
    (folder / "config.yaml").write_text(yaml.safe_dump(settings or {"seed": 42}))
    return folder


def listed(*arguments):
    return json_lines(cli("runs", "--json", *arguments).stdout)


def test_a_run_is_listed_with_the_scores_of_its_final_model(job):
    settings = job("llama") | {"data.validation_fraction": 0.2, "eval.every": 1, "checkpoint.best": "loss"}
    run = train("runs/wild", settings | {"optimizer.lr": 30, "data.test": settings["data.train"]})
    train("runs/tame", settings | {"notes": "the usual"})
    losses = run.values("eval/loss")
    assert min(losses) < losses[-1]
    tame, wild = listed("--sort", "loss")
    assert (wild["metrics"]["eval/loss"], wild["metrics"]["test/loss"]) == (min(losses), *run.values("test/loss"))
    assert wild["settings"] == {"optimizer.lr": 30, "data.test": [str(settings["data.train"])]}
    assert (tame["notes"], tame["status"]) == ("the usual", "finished")
    assert [row["folder"] for row in listed("--sort", "eval/loss:max")] == ["runs/wild", "runs/tame"]
    assert "Did you mean eval/loss?" in refusal("runs", "--sort", "los")

    facts = run.facts
    del facts["scores"]  # as release 0.1 finished it
    write_lines("runs/wild/run.json", [facts])
    assert listed("runs/wild")[0]["metrics"] == wild["metrics"]


def test_the_runs_of_release_0_1_are_listed_without_torch():
    shutil.copytree(ROOT / "tests/released/0.1", "old")
    script = "import sys; from accel_train.cli.main import main; main(['runs', 'old', '--json'], standalone_mode=False)"
    done = subprocess.run([sys.executable, "-c", f"{script}; assert 'torch' not in sys.modules"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    rows = {row["folder"]: row for row in json_lines(done.stdout.decode())}
    assert rows.keys() == {str(path.parent) for path in Path("old").rglob("run.json")}
    whole = rows["old/whole"]
    assert (whole["status"], whole["step"], whole["command"]) == ("stopped", 2, None)
    assert whole["metrics"]["train/loss"] == pytest.approx(3.9046, abs=1e-4)


def test_a_setting_that_an_older_run_lacks_differs_only_from_another_value():
    stored("old", {"seed": 1})
    stored("new", {"seed": 1, "train": {"gradient_checkpointing": False, "batch_size": 8}})
    assert {row["name"]: row["settings"] for row in listed()} == {
        "old": {"train.batch_size": 32},
        "new": {"train.batch_size": 8},
    }


def test_a_damaged_or_foreign_folder_hides_no_other():
    log = [{"step": 2, "eval/loss": 1.5}, {"step": 3, "train/loss": 2.0}]
    with (stored("killed", log=log, status="running", step=0) / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "eval/lo')
    (stored("cut") / "run.json").write_text("{")
    write_lines(stored("foreign") / "run.json", [{"tool": "other"}])
    (stored("unset") / "config.yaml").write_text("a: [")
    stored("garbled", log=[{"step": 1}, "nonsense"])
    stored("odd", step="many")
    stored("newer", format=99)
    Path("runs/notes.txt").write_text("")
    result = cli("runs", "--json")
    rows = {row["name"]: row for row in json_lines(result.stdout)}
    assert rows.keys() == {"killed", "unset", "garbled"}
    assert (rows["killed"]["status"], rows["killed"]["step"]) == ("interrupted", 3)
    assert rows["killed"]["metrics"] == {"eval/loss": 1.5, "train/loss": 2.0}
    for fault in ("cut is left", "foreign is left", "odd is left", "newer is left", "config.yaml", "metrics.jsonl:2"):
        assert fault in result.stderr
    assert "nowhere does not exist" in refusal("runs", "nowhere")


def test_the_table_fits_a_terminal_and_keeps_text_as_text(monkeypatch):
    note = "[red]日本語[/red] \x1b[2J\nsecond line \udcff " + "word " * 20
    for number, rate in enumerate([1e-4, 1e-3]):
        facts = {"seconds": 7200, "started": f"2020-03-0{2 - number}T12:00:00+00:00"}
        facts |= {"scores": {"eval/loss": 0.25, "eval/accuracy": 0.95, "test/accuracy": 0.9}}
        facts |= {} if number else {"notes": note, "no_better_than": ["the commonest class"]}
        stored(f"text_classification-0123456{number}", {"optimizer": {"lr": rate}}, **facts)
    monkeypatch.delenv("COLUMNS", raising=False)
    header, older, newer = cli("runs").stdout.splitlines()
    assert header.split() == ["run", "started", "status", "done", "time", "loss", "accuracy", "test/accuracy"]
    assert older.split()[2:] == ["finished", "100%", "2.0h", "0.25", "0.95", "0.9", "optimizer.lr=0.001"]
    assert "no better than the commonest class  optimizer.lr=0.0001  “[red]日本語[/red] \\x1b[2J second" in newer
    assert (listed()[1]["notes"], listed()[1]["no_better_than"]) == (note, ["the commonest class"])

    monkeypatch.setenv("COLUMNS", "80")
    narrow = cli("runs").stdout
    assert max(map(cell_len, narrow.splitlines())) <= 80
    assert set(newer.split()) <= set(narrow.split())

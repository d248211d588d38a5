"""The real W&B client: offline, and online against a stand-in for its server."""

import hashlib
import json
import os
import shutil
import signal
import struct
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
import wandb
import yaml
from support import Run, cli, refusal, train, write_lines
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict

from accel_train.config.settings import LogSettings
from accel_train.tracking.wandb import WandB, is_ready, log_table


@pytest.fixture(autouse=True)
def _fresh_client(monkeypatch, tmp_path):
    """The client reads its environment once."""
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    wandb.teardown()
    yield
    wandb.teardown()


@pytest.fixture
def settings(job):
    validated = {"data.validation": write_lines("held.tsv", ["a private source\tits target"]), "eval.every": 2}
    return job("t5") | validated | {"train.steps": 4, "log.trackers": "wandb", "generation.max_new_tokens": 3}


def records(path):
    """The protocol buffers in a .wandb file, which has LevelDB's log format."""
    header = struct.Struct("<IHB")  # a checksum, a length, and which part of a record follows
    content, at, parts = path.read_bytes(), header.size, b""
    while at + header.size <= len(content):
        _, length, part = header.unpack_from(content, at)
        start, at = at + header.size, at + header.size + length
        parts += content[start:at]
        if part in (1, 4):  # the whole of it, or the last
            yield Record.FromString(parts)
            parts = b""
        if (left := -at % 32768) < header.size:
            at += left


class Recorded:
    """What the client wrote under a folder, in all its sessions."""

    def __init__(self, folder):
        self.folder = Path(folder, "wandb")
        self.files = sorted(self.folder.glob("offline-run-*/*.wandb"), key=os.path.getmtime)
        self.rows = [
            {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
            for row in self.of_kind("history")
        ]

    def of_kind(self, kind):
        return [getattr(each, kind) for path in self.files for each in records(path) if each.HasField(kind)]

    def series(self, metric):
        return [(row["step"], row[metric]) for row in self.rows if metric in row]

    @property
    def ids(self):
        return {run.run_id for run in self.of_kind("run")}

    @property
    def config(self):
        return {item.key: json.loads(item.value_json) for item in self.of_kind("run")[-1].config.update}

    @property
    def summary(self):
        return {item.key: json.loads(item.value_json) for each in self.of_kind("summary") for item in each.update}

    def holds(self, text):
        return any(text.encode() in path.read_bytes() for path in self.folder.rglob("*") if path.is_file())


def test_one_run_holds_each_metric_once_through_a_rewind_and_a_loss(settings):
    settings |= {"train.steps": 6, "checkpoint.every": 2, "data.test": "held.tsv", "eval.generate_examples": 1}
    train("run", settings | {"train.stop_after": 1, "log.trackers": "[]"})  # W&B misses step 1,
    train("run", settings | {"train.stop_after": 3})
    shutil.rmtree("run/checkpoints/step-000003")  # and has step 3, which is then done again
    run, sent = train("run", settings), Recorded("run")
    assert "up to step 3 already" in run.messages
    assert sent.ids == {run.facts["id"]}
    metrics = {name for line in Path("run/metrics.jsonl").read_text().splitlines() for name in json.loads(line)}
    assert metrics > {"train/stage", "perf/data_wait_share", "eval/rougeL", "test/loss"}
    for name in metrics - {"step"}:
        assert [step for step, _ in sent.series(name)] == [step for step, _ in run.series(name)]
        assert name.startswith("perf/") or sent.series(name) == run.series(name)
    assert {each.name for each in sent.of_kind("metric") if each.step_metric == "step"} == metrics - {"step"}
    assert all(first["_step"] < second["_step"] for first, second in pairwise(sent.rows))
    assert (sent.config["optimizer.lr"], sent.config["run.backend"]) == (0.05, "single")
    assert sent.summary["test/loss"] == run.values("test/loss")[0]
    assert not sent.holds("private source")
    assert not sent.of_kind("artifact")


@pytest.mark.parametrize(("is_flushed", "steps"), [(False, [1, 2, 3, 4]), (True, [1, 2, 3, 2, 3, 4])])
def test_a_kill_leaves_no_gap_offline(settings, monkeypatch, is_flushed, steps):
    train("run", settings | {"train.stop_after": 1})
    with monkeypatch.context() as killed:
        killed.setattr(WandB, "on_end", lambda *_: wandb.teardown())
        train("run", settings | {"train.stop_after": 3})
    if not is_flushed:
        Recorded("run").files[-1].write_bytes(b"")
    run, sent = train("run", settings), Recorded("run")
    assert [step for step, _ in sent.series("train/loss")] == steps
    assert sorted(set(sent.series("train/loss"))) == run.series("train/loss")
    assert len({(row["_step"], row["position"]) for row in sent.rows}) == len({row["position"] for row in sent.rows})


@pytest.mark.slow
def test_a_branch_and_a_restart_are_new_runs(settings, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "chosen")
    train("run", settings)
    train("branch", settings | {"resume": "run/checkpoints/step-000004", "train.steps": 5})
    train("run", settings | {"resume": "restart"})
    first, branch, again = map(Recorded, ["run.old-1", "branch", "run"])
    assert first.ids == {"chosen"}
    assert len(first.ids | branch.ids | again.ids) == 3
    assert [step for step, _ in branch.series("train/loss")] == [5]
    assert again.series("train/loss") == first.series("train/loss")


def test_an_id_that_is_left_in_the_shell_merges_nothing(settings, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "stale")
    first, second = (train(name, settings | {"train.stop_after": 1}) for name in ("first", "second"))
    log_table(LogSettings(), "bench", [{"ratio": 1}])
    train("first", settings)
    assert Recorded("first").ids == {first.facts["id"]} == {"stale"}
    assert Recorded("second").ids == {second.facts["id"]} != {"stale"}
    assert ["WANDB_RUN_ID=stale" in run.messages for run in (first, second)] == [False, True]
    assert Recorded(".").ids - {"stale"}


@pytest.mark.parametrize(("number", "preempted"), [(signal.SIGTERM, 1), (signal.SIGUSR1, 1), (signal.SIGINT, 0)])
def test_a_preempted_run_says_so_and_does_not_end_as_a_success(settings, monkeypatch, number, preempted):
    log = WandB.on_metrics
    monkeypatch.setattr(WandB, "on_metrics", lambda *given: (log(*given), signal.raise_signal(number)))
    run, sent = train("run", settings), Recorded("run")
    assert (run.facts["status"], len(run.checkpoints)) == ("stopped", 1)
    assert (len(sent.of_kind("preempting")), sent.of_kind("exit")[0].exit_code) == (preempted, preempted)


def test_samples_and_the_model_are_sent_when_asked_and_credentials_never(settings, monkeypatch):
    url = "https://me:hunter2@example.com/notes?signature=hunter3"
    monkeypatch.setattr("sys.argv", ["accel-train", f"model.revision={url}"])
    settings |= {"model.revision": url, "eval.generate_examples": 1, "log.samples": True, "log.model": True}
    run, sent = train("run", settings | {"name": "my model", "log.project": "mine"}), Recorded("run")
    tables = [json.loads(path.read_text()) for path in sent.folder.glob("offline-*/files/media/table/*")]
    assert sorted(row[:2] for table in tables for row in table["data"]) == [[n, "a private source"] for n in (2, 4)]
    (model,) = [each for each in sent.of_kind("artifact") if each.type == "model"]
    files = {entry.path: Path(entry.local_path).read_bytes() for entry in model.manifest.contents}
    assert (model.name, sent.of_kind("run")[0].project) == ("my-model", "mine")
    assert files["model.safetensors"] == (run.model / "model.safetensors").read_bytes()
    assert hashlib.sha256(files["accel_train.yaml"]).hexdigest().encode() in files["accel_train.sha256"]
    assert b"https://***@example.com" in files["accel_train.yaml"]
    assert yaml.safe_load(files["accel_train.yaml"])["data"]["train"] == [f"…/{settings['data.train'].name}"]
    assert not any(str(Path.cwd()).encode() in content for content in files.values())
    assert not any(b"hunter2" in content or b"hunter3" in content for content in files.values())
    assert not any(b"hunter" in path.read_bytes() for path in sent.folder.glob("offline-*/files/*.*"))
    assert b"hunter" not in sent.files[0].read_bytes()


def test_the_example_sweep_gives_each_trial_its_run_its_folder_and_its_best(job, monkeypatch, request):
    sweep = yaml.safe_load((request.config.rootpath / "examples/sweep.yaml").read_text())
    drawn = {key: {"value": each.get("max") or each["values"][0]} for key, each in sweep["parameters"].items()}
    *launcher, program = sweep["command"][1:5]
    assert (launcher, program, sweep["program"]) == (["accelerate", "launch", "-m"], "${program}", "accel_train")
    words = [*sweep["command"][5:-1], *create_sweep_command_args({"args": drawn})["args"]]
    text = "the value of a name"
    small = {
        "model.name": job("labels")["model.name"],
        "data.train": write_lines("a.jsonl", [{"text": text, "label": 1}] * 3 + [{"text": "a", "label": 0}]),
        "data.validation": write_lines("b.jsonl", [{"text": text, "label": 0}]),
        "train.epochs": 9,
    }
    save_config_file_from_dict("wandb/trial.yaml", drawn)
    for trial in ("first", "second"):
        wandb.teardown()
        agent = {"SWEEP_ID": "sweep", "RUN_ID": trial, "PROJECT": "tuning", "SWEEP_PARAM_PATH": "wandb/trial.yaml"}
        for name, value in agent.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        cli("train", *words, **small, output_dir="trials")
        run, sent = Run(f"trials/{trial}"), Recorded(f"trials/{trial}")
        losses = run.values(sweep["metric"]["name"])
        assert sent.ids == {trial}
        assert (sent.of_kind("run")[0].sweep_id, sent.of_kind("run")[0].project) == ("sweep", "tuning")
        assert sent.summary["eval/loss"] == sent.summary["best/loss"] == min(losses) < losses[-1]
        assert sent.config["optimizer.lr"] == run.facts["identity"]["optimizer.lr"] == 3e-3


def test_a_client_that_dies_does_not_end_the_run(settings, monkeypatch):
    before, log = set(psutil.Process().children()), WandB.on_metrics

    def log_then_die(self, step, metrics):
        log(self, step, metrics)
        if step == 1:
            (service,) = set(psutil.Process().children()) - before
            service.kill()
            service.wait()

    monkeypatch.setattr(WandB, "on_metrics", log_then_die)
    monkeypatch.setattr(wandb, "run", None)  # so that the dead one is forgotten afterwards
    run = train("run", settings)
    with suppress(ConnectionError):
        wandb.teardown()
    assert run.messages.count("wandb failed, and the run goes on") == 1
    assert (run.facts["status"], len(run.values("train/loss"))) == ("finished", 4)


@pytest.mark.parametrize(
    ("variables", "trackers", "expected"),
    [
        ({}, ["auto"], []),
        ({"WANDB_API_KEY": "k"}, ["auto"], []),
        ({"WANDB_PROJECT": "p"}, ["auto"], ["wandb"]),
        ({"WANDB_MODE": "offline"}, ["auto", "tensorboard"], ["tensorboard", "wandb"]),
        ({"WANDB_MODE": "disabled", "WANDB_PROJECT": "p"}, ["auto"], []),
        ({"WANDB_PROJECT": "p"}, [], []),
    ],
)
def test_it_is_on_by_default_only_where_the_environment_asks(monkeypatch, variables, trackers, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert LogSettings(trackers=trackers).active_trackers == expected


def test_a_table_by_itself(tmp_path):
    log = LogSettings(trackers=["wandb"])
    assert (is_ready(LogSettings()), is_ready(log)) == (False, True)
    log_table(log, "bench", [{"recipe": "a", "ratio": 2.5}, {"recipe": "b", "note": "skipped"}])
    (table,) = Path("wandb").glob("offline-*/files/media/table/bench*")
    assert json.loads(table.read_text())["data"] == [["a", 2.5, None], ["b", None, "skipped"]]


class Server(BaseHTTPRequestHandler):
    """As much of W&B as a run and a workspace need."""

    def do_POST(self):
        body, held = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server.held
        for name, chunk in body.get("files", {}).items():
            held.setdefault(name, []).extend(chunk["content"])
        query, variables = body.get("query", ""), body.get("variables") or {}
        held["views"] += [variables] if "upsertView" in query else []
        rows, project = held.get("wandb-history.jsonl", []), {"name": "accel-train", "entity": {"name": "me"}}
        bucket = {"id": "1", "name": variables.get("name"), "project": project, "historyLineCount": len(rows)}
        earlier = bucket | {
            "summaryMetrics": held.get("wandb-summary.json", ["{}"])[-1],
            "historyTail": json.dumps(rows[-1:]),
            **{"eventsTail": "[]", "config": "{}", "wandbConfig": '{"t": 1}', "logLineCount": 0, "eventsLineCount": 0},
        }
        data = {
            "viewer": {"id": "1", "entity": "me", "username": "me", "flags": "{}", "teams": {"edges": []}},
            "model": {"id": "1", **project, "bucket": earlier if rows else None},
            "serverInfo": {"features": []},
            "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
            "upsertBucket": {"bucket": bucket},
            "upsertView": {"view": {"id": "1", "name": variables.get("name"), "updatedAt": "2026-01-01T00:00:00"}},
        }
        data |= {"project": {"artifact": None}} if "ArtifactType(" in query else {}
        reply = json.dumps({"data": {key: value for key, value in data.items() if key in query}}).encode()
        self.send_response(403 if "createArtifact(" in query else 200)
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


@pytest.fixture
def online(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.held = {"views": []}
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_API_KEY", "k" * 40)
        yield server.held
        wandb.teardown()
        server.shutdown()


def test_online_the_server_says_what_it_has(settings, online):
    settings |= {"checkpoint.every": 2, "log.trackers": "auto"}
    train("run", settings | {"train.stop_after": 3})
    shutil.rmtree("run/checkpoints/step-000003")
    shutil.rmtree("run/wandb")
    run, rows = train("run", settings), [json.loads(line) for line in online["wandb-history.jsonl"]]
    for name in ("train/loss", "eval/loss"):
        assert [(row["step"], row[name]) for row in rows if name in row] == run.series(name)
    assert json.loads(online["wandb-summary.json"][-1])["status"] == "finished"


def test_an_id_that_the_server_knows_from_elsewhere_is_not_taken(settings, online, monkeypatch):
    monkeypatch.setenv("WANDB_RUN_ID", "known")
    train("first", settings | {"train.stop_after": 1})
    second = train("second", settings | {"train.stop_after": 1, "data.cache_dir": "another machine's"})
    assert second.facts["id"] != "known"
    assert f"/runs/{second.facts['id']}" in second.messages


def test_a_failed_upload_fails_the_command_and_is_tried_again(settings, online, monkeypatch):
    settings |= {"log.model": True}
    failure = cli("train", **settings, output_dir="run", status=1).stderr  # the stand-in takes no artifacts
    assert "403" in failure.partition("the model was not uploaded")[2]
    assert (Run("run").facts["status"], len(Run("run").weights()) > 0) == ("finished", True)

    wandb.teardown()
    monkeypatch.setenv("WANDB_MODE", "offline")
    for _ in range(2):
        run = train("run", settings)
    (model,) = Recorded("run").of_kind("artifact")
    assert json.loads(model.metadata)["eval/loss"] == min(run.values("eval/loss"))  # the recipe keeps the best


def test_no_login_is_one_message_before_any_work(settings, online, monkeypatch):
    monkeypatch.delenv("WANDB_API_KEY")
    message = refusal("train", **settings | {"model.name": "./nowhere"}, output_dir="run")
    assert message.count("Error") == 1
    assert all(remedy in message for remedy in ("wandb login", "WANDB_MODE=offline", "log.trackers=[]"))
    assert not Path("run").exists()
    assert "wandb login" in refusal("dashboard")


def test_the_dashboard_saves_what_it_prints(online):
    def layout(spec):
        sections = spec["section"]["panelBankConfig"]["sections"]
        return {each["name"]: [panel["config"] for panel in each["panels"]] for each in sections}

    printed = layout(json.loads(cli("dashboard", "--print").stdout))
    assert list(printed) == ["Loss, validation and samples", "Speed and memory", "Optimizer health"]
    assert {panel["xAxis"] for panel in printed["Optimizer health"]} == {"step"}
    assert not online["views"]
    assert "/me/mine?nw=" in cli("dashboard", "--project", "mine").stdout
    (view,) = online["views"]
    assert (view["entityName"], view["projectName"], layout(json.loads(view["spec"]))) == ("me", "mine", printed)

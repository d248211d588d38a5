"""A secret does its work, and is in nothing that is saved or printed."""

import base64
import json
import shlex
import subprocess
import sys
import threading
import traceback
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import wandb
import yaml
from support import Run, cli, refusal, train, words

from accel_train.errors import UserError, explained
from accel_train.registry import unload
from accel_train.urls import redacted

PLUGIN = """
from accel_train import plugin

@plugin.TASKS.register("taught")
class Taught(plugin.TASKS["causal_lm"]):
    class Options(plugin.TASKS["causal_lm"].Options):
        api_key: str = ""
        teacher: str = ""
        note: str = ""
"""


class Guarded(SimpleHTTPRequestHandler):
    def send_head(self):
        if b"me:hunter" in base64.b64decode(self.headers.get("Authorization", "Basic ")[6:]):
            return super().send_head()
        return self.send_error(401)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Guarded) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def taught(job):
    Path("taught.py").write_text(PLUGIN)
    before = set(sys.modules)
    yield job("gpt2") | {"plugins": "taught.py", "task.name": "taught", "train.steps": 2}
    unload({name for name in sys.modules.keys() - before if name == "taught" or name.startswith("plugin_")})


def files_with_secrets():
    return [path for path in Path().rglob("*") if path.is_file() and b"hunter" in path.read_bytes()]


def test_a_run_keeps_no_secret_and_takes_it_from_its_command(taught, host, monkeypatch):
    def with_secrets(secret):
        url = f"http://me:{secret}@{host}/{taught['data.train'].name}?signature={secret}"
        settings = taught | {"data.train": url, "task.api_key": secret, "data.validation_fraction": 0.2}
        return settings | {"data.cache_dir": "cache", "log.trackers": "wandb,tensorboard"}

    first, second = with_secrets("hunter2"), with_secrets("hunter3")
    monkeypatch.setattr("sys.argv", ["accel-train", "train", *words(first)])
    said = cli("train", **first, **{"train.stop_after": 1}).stderr
    (run,) = map(Run, Path("runs").iterdir())
    again = {"recipe": run.folder / "config.yaml", "output_dir": run.folder, "data.train": second["data.train"]}
    assert "Add 'task.api_key=***', with the secret" in refusal("train", **again)
    said += cli("train", **second).stderr
    wandb.teardown()
    assert (run.facts["status"], "Resuming from" in said) == ("finished", True)

    asked = refusal("eval", run.folder, "plugins=taught.py")
    assert "add task.api_key=…" in asked
    (word,) = shlex.split(asked.partition("Add ")[2].partition(", with")[0])
    scored = cli("eval", run.folder, "plugins=taught.py", word.replace("//***", "//me:hunter2").replace("***", "a"))
    assert json.loads(scored.stdout)["eval/loss"] == pytest.approx(run.values("eval/loss")[-1], rel=1e-5)
    said += asked + scored.stderr + cli("config", **first).stdout + cli("preview", **first).output
    cli("report", run.folder)
    assert ("hunter" in said, files_with_secrets()) == (False, [])


def test_a_url_that_is_signed_again_is_the_same_and_one_that_asks_for_more_is_not(taught):
    url = "https://host/v1?model={}&X-Amz-Date={}&X-Amz-Signature=hunter{}"
    train("run", taught | {"task.teacher": url.format("a", 1, 1)})
    assert "already finished" in train("run", taught | {"task.teacher": url.format("a", 2, 2)}).messages
    other = taught | {"task.teacher": url.format("b", 1, 1)}
    assert "task.teacher has other content" in refusal("train", **other, output_dir="run")


def test_a_run_that_saved_its_secret_resumes_and_writes_it_no_more(taught):
    settings = taught | {"task.api_key": "hunter2", "checkpoint.keep": 1}
    train("run", settings | {"train.stop_after": 1})
    for path in map(Path, ["run/run.json", "run/checkpoints/step-000001/manifest.json"]):
        path.write_text(path.read_text().replace('"***"', '"hunter2"'))
    assert len(files_with_secrets()) == 2
    assert "Resuming from" in train("run", settings).messages
    assert files_with_secrets() == []


def test_links_in_the_users_text_stay_whole(taught):
    note = "See https://example.com/search?q=cats&page=2, and mail me@example.com."
    Path("links.txt").write_text(f"{note}\n" * 9)
    settings = taught | {"task.note": note, "data.train": "links.txt", "data.max_length": 128}
    assert yaml.safe_load(cli("config", **settings).stdout)["task"]["note"] == note
    assert note in cli("records", **settings).stdout


@pytest.mark.quick
@pytest.mark.parametrize(
    "typed",
    [
        ["config", "recipe=bert_mlm", "data.trian=https://me:hunter2@host/a.txt"],
        ["config", "recipe=bert_mlm", "https://me:hunter2@host/a.txt"],
        ["config", "recipe=bert_mlm", "hf_token=two hunter words"],
        ["config", "recipe=https://host/a.yaml?hunter2"],
        ["config", "recipe=bert_mlm", "output_dir=s3://key:hunter2@bucket/run"],
        ["data.train=https://host/a.txt?sig=hunter2"],
        ["status", "run", "task.api_key=hunter2"],
        ["status", "https://me:hunter2@host/run?hunter3"],
        ["config", "recipe=bert_mlm", "data.trian=https://me@example.com:hunter2@host/a.txt"],
    ],
)
def test_a_mistake_is_told_without_its_secret(typed):
    message = refusal(*typed)
    assert ("***" in message, "hunter" in message) == (True, False)


def test_tracebacks_and_the_logs_of_libraries_hide_it():
    program = """
import logging, sys, threading, warnings
from accel_train.cli.main import main

def fail():
    raise ValueError(sys.argv[1])

@main.command()
def crash():
    logging.getLogger("library").warning("Retrying %s", sys.argv[1], exc_info=ValueError(sys.argv[1]))
    warnings.warn(sys.argv[1])
    (thread := threading.Thread(target=fail)).start()
    thread.join()
    fail()

main(["crash"])
"""
    done = subprocess.run([sys.executable, "-c", program, "https://me:hunter2@host"], capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("https://***@host"), done.stderr.count("Traceback")) == (1, 5, 2)
    assert "hunter" not in done.stderr


@pytest.mark.quick
def test_a_caller_in_python_is_not_shown_it_in_the_cause():
    url = "https://host/a.txt?sig=hunter2"
    with pytest.raises(UserError) as caught, explained(f"{url} cannot be read", "Check it."):
        raise FileNotFoundError(url)
    assert "hunter" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("message", "shown"),
    [
        ("(403, url='https://host/a?x=1&y=2'). Check it.", "(403, url='https://host/a?***'). Check it."),
        (
            "Max retries with url: /a.txt?Signature=abc&n=1 (why)",
            "Max retries with url: /a.txt?Signature=***&n=1 (why)",
        ),
        ("ftp://me:two words@host/a is gone", "ftp://***@host/a is gone"),
        ("http://host:8000 is down, and so is http://host: mail me@home", None),
        ("task.API_KEY=abc has no effect", "task.API_KEY=*** has no effect"),
        ("Add task.eos_token=</s> or data.max_tokens=3. Did you mean s3://bucket/a?", None),
        ("https://host/a.txt?download=true cannot be read", None),
        ("abfss://container@account.dfs.core.windows.net/a.txt cannot be read", None),
        ("s3://bucket/year=202?/month=1/*.parquet matches no file", None),
    ],
)
def test_the_rest_of_a_message_is_kept(message, shown):
    assert redacted(message) == (shown or message)

import base64
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import fsspec
import pytest
import torch
import transformers
import yaml
from huggingface_hub import metadata_load
from safetensors.torch import load_file
from support import cli, load, refusal, train, use_mock_credentials
from werkzeug import Request, Response
from werkzeug.serving import make_server

from accel_train.config.privacy import published
from accel_train.using.trained import find_trained, name_of


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


@contextmanager
def on_loopback(app):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


def test_an_exported_folder_is_enough(trained):
    run = shutil.copytree(trained("t5").folder, "run")
    generate = ("--prompt", "the sky", "generation.max_new_tokens=5")
    expected = cli("generate", run, *generate).stdout, cli("eval", run).stdout
    assert cli("export", run, "out/model").stdout == "out/model\n"
    shutil.rmtree(run)
    assert (cli("generate", "out/model", *generate).stdout, cli("eval", "out/model").stdout) == expected
    assert os.listdir("out") == ["model"]  # noqa: PTH208


def test_a_checkpoint_goes_out_as_a_model_with_its_own_step_and_scores(trained):
    run = trained("gpt2")
    cli("export", run.folder, "first", "--checkpoint", 1)
    assert contents("first").keys() == contents(run.model).keys()
    expected = load_file(run.folder / "checkpoints/step-000001/model.safetensors")
    torch.testing.assert_close(load_file("first/model.safetensors"), expected, rtol=0, atol=0)
    card, losses = Path("first/README.md").read_text(), dict(run.series("eval/loss"))
    assert "for 1 steps" in card
    assert f"| eval/loss | {losses[1]:.4g} |" in card
    assert f"{losses[1]:.4g}" != f"{losses[2]:.4g}"
    for place in (run.folder, run.model, run.folder / "checkpoints/step-000001", "first"):
        assert name_of(find_trained(str(place), [], None)) == "my-gpt2"


@pytest.mark.parametrize(
    ("name", "tag", "text"),
    [
        ("bert", "fill-mask", "the [MASK] is"),
        ("gpt2", "text-generation", "the"),
        ("labels", "text-classification", "a"),
    ],
)
def test_the_code_in_the_card_makes_a_pipeline_that_agrees_with_generate(trained, name, tag, text):
    cli("export", trained(name).folder, "out")
    assert metadata_load("out/README.md")["pipeline_tag"] == tag
    names = {"folder": "out"}
    exec(re.search(r"```python\n(.*?)```", Path("out/README.md").read_text(), re.DOTALL)[1], names)
    pipe, tokenizer = transformers.pipeline(tag, "out"), names["tokenizer"]
    assert type(pipe) is type(names["pipe"])
    greedy = ["generation.do_sample=false", "generation.max_new_tokens=4"] if name == "gpt2" else []
    ours = cli("generate", "out", "--json", "--prompt", text, *greedy).stdout
    if name == "gpt2":
        options = {"do_sample": False, "max_new_tokens": 4, "return_full_text": False}
        theirs = pipe(tokenizer.bos_token + text, **options)[0]["generated_text"]
    elif name == "bert":
        theirs = text.replace("[MASK]", pipe(text)[0]["token_str"].removeprefix("##"))
    else:
        theirs = pipe(text)[0]["label"]
    assert json.loads(ours)["output"] == theirs


def test_a_lora_checkpoint_goes_out_merged_and_needs_no_base(job, tiny):
    base = shutil.copytree(tiny("gpt2"), Path("base").resolve())
    run = train("run", job("gpt2") | {"model.name": base, "model.lora.rank": 2, "train.steps": 1})
    cli("export", run.folder, "out", "--checkpoint", "last", "--public")
    shutil.rmtree(base)
    assert contents("out").keys() == contents(run.model).keys()
    torch.testing.assert_close(load_file("out/model.safetensors"), run.weights(), rtol=0, atol=0)
    assert not [name for name, data in contents("out").items() if str(Path.cwd()).encode() in data]
    assert "model.lora.rank: 2" in Path("out/README.md").read_text()
    assert cli("generate", "out").stdout == cli("generate", run.folder).stdout


def test_nothing_is_overwritten(trained):
    run = trained("t5").folder
    Path("empty").mkdir()
    cli("export", run, "empty")
    before = contents("empty")
    assert "already exists" in refusal("export", trained("gpt2").folder, "empty")
    assert "already exists" in refusal("export", run, "empty/config.json")
    assert "cannot be written" in refusal("export", run, "empty/config.json/model")
    assert contents("empty") == before
    assert "seed has no effect" in refusal("export", run, "other", "seed=1")
    assert "hf://user/name" in refusal("export", run, "hf://name")
    assert "--public cannot" in refusal("export", run, "memory://model", "--public")


def test_the_folder_appears_only_when_it_is_whole(trained, monkeypatch):
    run, copy, seen = trained("t5").folder, shutil.copyfile, []

    def interrupted(source, destination):
        copy(source, destination)
        seen.append(Path("out/model").exists())
        if len(seen) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(shutil, "copyfile", interrupted)
    cli("export", run, "out/model", status=1)
    assert (seen, contents("out")) == ([False] * 3, {})


@pytest.mark.parametrize(
    ("value", "shown", "kept_in_a_folder"),
    [
        ("/home/ann/ward 7/notes.csv", "…/notes.csv", True),
        ("data/notes", "…/notes", True),
        ("s3://clinic/notes/*.csv", "…/*.csv", True),
        ("https://ann:secret@host/a/notes.csv", "…/notes.csv", False),
        ("https://host/notes.csv?signature=a/secret", "…/notes.csv", False),
        ("https://host:8080/my notes.csv?to=a@b&signature=secret", "…/my notes.csv", False),
        ("https://host/notes.csv?secret", "…/notes.csv", False),
        ("s3://clinic/part-?.csv", "…/part-?.csv", True),
        ("s3://key:a/secret@bucket", "…/", False),
        ("zip://a.txt::sftp://ann:secret@host/notes.zip", "…/notes.zip", False),
        ("hf://datasets/owner/name@main:en", "hf://datasets/owner/name@main:en", True),
        ("…/notes.csv", "…/notes.csv", True),
    ],
)
def test_what_is_shown_of_a_location(value, shown, kept_in_a_folder):
    assert published("data.train", [value]) == [shown]
    assert published("data.train", [value], keep_paths=True) == [value if kept_in_a_folder else shown]


def test_a_hub_id_is_shown_and_a_folder_that_looks_like_one_is_not_wherever_the_export_runs(job, tiny, monkeypatch):
    assert published("model.name", "google/t5") == "google/t5"
    settings = job("gpt2") | {"model.name": shutil.copytree(tiny("gpt2"), "clients/acme"), "train.steps": 1}
    train("run", settings)
    assert "already finished" in cli("train", "recipe=run/model/accel_train.yaml", "output_dir=run").stderr
    monkeypatch.chdir("run")
    for out, options in [("final", []), ("last", ["--checkpoint", "last"])]:
        cli("export", ".", out, "--public", *options)
        assert not [name for name, data in contents(out).items() if b"clients" in data]
        assert yaml.safe_load(contents(out)["accel_train.yaml"])["model"]["name"] == "…/acme"


def test_what_is_published_names_no_place_and_no_text_is_markup(job, tmp_path_factory):
    name, settings = "<b>*x*: [a](b)", job("t5") | {"data.cache_dir": Path("cache").resolve()}
    settings |= {"data.validation": settings["data.train"], "task.prefix": "q: ", "eval.generate_examples": 1}
    run = train("run", settings | {"name": name, "train.steps": 1, "generation.max_new_tokens": 2})
    cli("export", run.folder, "out", "--public")
    private = [str(tmp_path_factory.getbasetemp()), *settings["data.train"].read_text().splitlines()]
    assert not [(file, each) for file, data in contents("out").items() for each in private if each.encode() in data]

    card = Path("out/README.md").read_text()
    assert metadata_load("out/README.md")["model_name"] == name
    assert "\n# \\<b\\>\\*x\\*: \\[a\\](b)\n" in card
    assert "| train | …/t5-40-pairs.tsv |" in card
    listed = yaml.safe_load(re.search(r"```yaml\n(.*?)```", card, re.DOTALL)[1])
    assert (listed["optimizer.lr"], listed["task.prefix"]) == (0.05, "q: ")

    assert "data.test=FILE" in refusal("eval", "out")
    scores = json.loads(cli("eval", "out", f"data.test={settings['data.train']}").stdout)
    assert scores["test/loss"] == pytest.approx(run.values("eval/loss")[-1])


class TestS3:
    @pytest.fixture
    def s3(self, monkeypatch):
        """A moto server with one bucket. It notes each key that is put, and denies the config under `denied/`."""
        import s3fs
        from moto.s3.models import s3_backends
        from moto.server import DomainDispatcherApplication, create_backend_app

        moto, self.keys = DomainDispatcherApplication(create_backend_app), []

        def app(environ, start_response):
            if environ["REQUEST_METHOD"] == "PUT":
                self.keys.append(environ["PATH_INFO"])
                if environ["PATH_INFO"].endswith("denied/config.json"):
                    denial = Response("<Error><Code>AccessDenied</Code><Message>Denied</Message></Error>", 403)
                    return denial(environ, start_response)
            return moto(environ, start_response)

        use_mock_credentials(monkeypatch)
        with on_loopback(app) as endpoint:
            monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
            monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": endpoint})
            s3fs.S3FileSystem.clear_instance_cache()
            store = fsspec.filesystem("s3")
            store.mkdir("bucket")
            yield store
        s3_backends.reset()
        s3fs.S3FileSystem.clear_instance_cache()

    def test_a_model_arrives_whole_and_once(self, trained, s3):
        run = trained("t5").folder
        s3.pipe_file("bucket/models/t5-old/notes.txt", b"a neighbour")
        cli("export", run, "s3://bucket/models/t5")
        assert self.keys[-1] == "/bucket/models/t5/config.json"
        s3.get("bucket/models/t5", "back", recursive=True)
        cli("export", run, "local", "--public")
        assert contents("back") == contents("local")
        assert "already holds files" in refusal("export", run, "s3://bucket/models/t5/")

    def test_a_failed_upload_leaves_nothing(self, trained, s3):
        assert "credentials" in refusal("export", trained("t5").folder, "s3://bucket/denied")
        assert "its bucket exists" in refusal("export", trained("t5").folder, "s3://mistyped/t5")
        s3.invalidate_cache()
        assert "/bucket/denied/model.safetensors" in self.keys
        assert (s3.find("bucket"), s3.ls("")) == ([], ["bucket"])


class Hub:
    """As much of the Hub's API as an upload uses. Weights go through LFS, as they do there."""

    def __init__(self):
        self.repositories, self.blobs = {}, {}

    def __call__(self, environ, start_response):
        status, body = self.answer(Request(environ))
        return Response(json.dumps(body), status, mimetype="application/json")(environ, start_response)

    def answer(self, request):
        path, host = request.path, request.host_url
        if path.startswith("/blobs/"):
            self.blobs[path.removeprefix("/blobs/")] = request.data
            return 200, {}
        if request.headers.get("Authorization") != "Bearer hf_testing":
            return 401, {"error": "Invalid username or password."}
        if path == "/api/repos/create":
            name = f"{request.json['organization']}/{request.json['name']}"
            if name in self.repositories:
                return 409, {"error": "You already created this model repo"}
            private = request.json.get("private", request.json.get("visibility") == "private")
            self.repositories[name] = {"private": private, "files": {".gitattributes": b""}}
            return 200, {"url": host + name}
        if path == "/api/validate-yaml":
            return 200, {}
        if path.endswith("/info/lfs/objects/batch"):
            objects = json.loads(request.data)["objects"]
            uploads = [each | {"actions": {"upload": {"href": f"{host}blobs/{each['oid']}"}}} for each in objects]
            return 200, {"transfer": "basic", "objects": uploads}
        if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(preupload|commit)/main)?", path):
            return 200, self.in_repository(request, *match.groups())
        return 404, {"error": "Not found"}

    def in_repository(self, request, name, action):
        repository = self.repositories[name]
        if action == "preupload":
            paths = [each["path"] for each in request.json["files"]]
            modes = {path: "lfs" if path.endswith(".safetensors") else "regular" for path in paths}
            return {
                "files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            }
        if action == "commit":
            for line in map(json.loads, request.data.splitlines()[1:]):
                file = line["value"]
                data = self.blobs[file["oid"]] if line["key"] == "lfsFile" else base64.b64decode(file["content"])
                repository["files"][file["path"]] = data
            return {"commitUrl": f"{request.host_url}{name}/commit/{'b' * 40}", "commitOid": "b" * 40}
        siblings = [{"rfilename": file} for file in repository["files"]]
        return {"id": name, "private": repository["private"], "sha": "a" * 40, "siblings": siblings}


@pytest.mark.slow
def test_the_hub_gets_a_private_repository_unless_told_otherwise(trained, tmp_path):
    run, hub = trained("t5").folder, Hub()
    hub.repositories["ann/empty"] = {"private": False, "files": {".gitattributes": b""}}

    def export(*arguments, status=0, token="hf_testing"):
        """In a process of its own, since the client reads its endpoint when it is imported."""
        environment = {key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_ENDPOINT": endpoint, "HF_TOKEN": token, "HF_HOME": str(tmp_path), "no_proxy": "127.0.0.1"}
        environment |= {"HF_HUB_DISABLE_XET": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, "-m", "accel_train", "export", run, *arguments]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
        assert done.returncode == status, done.stderr
        return done.stderr if status else done.stdout

    with on_loopback(hub) as endpoint:
        assert export("hf://ann/t5") == f"{endpoint}/ann/t5\n"
        assert "already holds files" in export("hf://ann/t5", status=2)
        assert "is public. Add --public" in export("hf://ann/empty", status=2)
        assert "HF_TOKEN" in export("hf://ann/other", status=2, token="hf_expired")
        export("hf://ann/empty", "--public")
        export("hf://ann/open", "--public")
    cli("export", run, "local", "--public")
    files = contents("local") | {".gitattributes": b""}
    assert hub.repositories == {
        f"ann/{name}": {"private": name == "t5", "files": files} for name in ("t5", "empty", "open")
    }
    assert load("local").config.model_type == "t5"


@pytest.mark.parametrize(("fraction", "held_out"), [(0.3, True), (1e-9, False)])
def test_the_card_speaks_of_held_out_records_only_if_there_were_any(job, fraction, held_out):
    run = train("run", job("bert") | {"data.validation_fraction": fraction, "train.steps": 1})
    assert ("held out" in (run.model / "README.md").read_text()) is held_out

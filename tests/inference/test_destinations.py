"""Exports to S3 and to the Hub, each a stand-in on loopback."""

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
import yaml
from fsspec.implementations.memory import MemoryFileSystem
from huggingface_hub import constants, metadata_load, metadata_save
from support import cli, contents, load, refusal, use_mock_credentials
from werkzeug import Request, Response
from werkzeug.serving import make_server

from accel_train.data.reading import stores


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(stores, "RETRY_SECONDS", (0, 0))


@contextmanager
def on_loopback(app):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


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
        self.repositories, self.blobs, self.may_create = {}, {}, True
        self.failures = {}  # by the end of a path, the statuses that its next requests get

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
        if failures := next((each for end, each in self.failures.items() if path.endswith(end)), None):
            return failures.pop(0), {"error": "It failed"}
        if path == "/api/repos/create" and not self.may_create:
            return 403, {"error": "You don't have the rights to create a model under this namespace"}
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
        match = re.fullmatch(r"/api/\w+/([^/]+/[^/]+)(?:/(preupload|commit)/main)?", path)
        if match and match[1] in self.repositories:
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


@pytest.fixture
def hub(monkeypatch):
    """The stand-in, as this process's Hub."""
    with on_loopback(made := Hub()) as endpoint:
        for name, value in {"ENDPOINT": endpoint, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", "hf_testing")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield made


def test_a_token_that_may_write_but_not_create_fills_a_repository_that_is_there(trained, hub):
    run, hub.may_create = trained("t5").folder, False
    hub.repositories["ann/ready"] = {"private": True, "files": {}}
    cli("export", run, "hf://ann/ready")
    assert hub.repositories["ann/ready"]["files"]["model.safetensors"] == contents(run / "model")["model.safetensors"]
    assert "already holds files" in refusal("export", run, "hf://ann/ready")
    assert "rights to create" in refusal("export", run, "hf://ann/absent")


def test_an_outage_of_the_hub_is_waited_out_or_named_and_a_denial_is_final(trained, hub):
    run = trained("t5").folder
    hub.failures = {"/create": [503, 429], "/commit/main": [502]}
    cli("export", run, "hf://ann/t5")
    assert "config.json" in hub.repositories["ann/t5"]["files"]
    hub.failures = {"/ann/t5": [503] * 3}
    assert "503" in refusal("export", run, "hf://ann/t5")
    hub.failures = {"/commit/main": [403, 403]}
    assert "403" in refusal("export", run, "hf://ann/other")
    assert hub.failures == {"/commit/main": [403]}


def test_a_public_export_names_only_what_the_hub_calls_public(trained, hub):
    private, public = ["acme/base", "acme/_words", "acme/tickets", "acme/score"], ["acme/base-open", "ann/news"]
    hub.repositories = {name: {"private": name in private, "files": {}} for name in private + public}
    hub.failures = {"/ann/news": [503], "/acme/unsure": [503] * 3}
    model = shutil.copytree(trained("t5").model, Path("model"))
    saved = yaml.safe_load((model / "accel_train.yaml").read_text())
    saved["model"]["name"], saved["tokenizer"]["name"] = "acme/base", "acme/_words"
    saved["data"]["train"] = [f"hf://datasets/{name}" for name in ("acme/tickets@v2:emea", "ann/news", "acme/unsure")]
    saved["data"]["test"] = ["hf://datasets/acme/trial/*.csv", "test.csv"]
    saved["eval"]["metrics"] = ["acme/score"]
    (model / "accel_train.yaml").write_text(yaml.safe_dump(saved))
    (model / "README.md").write_text("From acme/base and acme/\\_words, not acme/base-open.\neval/unsure/loss: 2\n")
    metadata_save(model / "README.md", {"base_model": "acme/base", "datasets": ["acme/tickets", "ann/news"]})
    (model / "notes.txt").write_text("See https://huggingface.co/acme/base.\ntest/trial/loss: 2")

    assert "withheld: acme/_words, acme/base, acme/score" in cli("export", model, "out", "--public").stderr
    texts = [data.decode() for name, data in contents("out").items() if name.endswith((".md", ".yaml", ".txt"))]
    assert set(re.findall(r"(?:acme|ann)/[\w\\-]+|tickets|emea|unsure|trial", "".join(texts))) == set(public)
    assert metadata_load("out/README.md") == {"datasets": ["ann/news"]}
    assert cli("generate", "out", "--prompt", "a").stdout == cli("generate", model, "--prompt", "a").stdout
    cli("export", model, "kept")
    assert metadata_load("kept/README.md")["base_model"] == "acme/base"


def test_a_store_that_cannot_be_listed_is_not_taken_for_empty_and_a_lost_connection_is_tried_again(
    trained, monkeypatch
):
    run, ls, failures = trained("t5").folder, MemoryFileSystem.ls, [PermissionError("403"), ConnectionResetError()]

    def failing(self, path, **options):
        if failures:
            raise failures.pop(0)
        return ls(self, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "ls", failing)
    monkeypatch.setattr(MemoryFileSystem, "find", fsspec.AbstractFileSystem.find)  # as SFTP and most others have it
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    assert "403" in refusal("export", run, "memory://t5")
    assert not MemoryFileSystem.store
    cli("export", run, "memory://t5")
    assert "/t5/config.json" in MemoryFileSystem.store

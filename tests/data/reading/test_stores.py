"""HTTP servers and a Hub, both on loopback, that fail as real ones do."""

import hashlib
import json
import logging
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from werkzeug import Request, Response
from werkzeug.serving import make_server

from accel_train.config.settings import DataSettings
from accel_train.data.corpus import Corpus
from accel_train.data.reading import stores
from accel_train.data.records import Column
from accel_train.errors import UserError

COMMIT = "c" * 40
CARD = """---
configs:
- config_name: en
  default: true
  data_files: [{split: train, path: en/train-*}, {split: validation, path: en/dev.csv}]
- config_name: fr
  data_files: [{split: train, path: fr/*}]
---
"""
REPOSITORY = {
    "README.md": CARD,
    "en/train-0.csv": "text\nNA\n",
    "en/train-1.csv": "text\n007\n",
    "en/dev.csv": "text\nheld out\n",
    "fr/all.csv": "text\noui\n",
}
NAME = "hf://datasets/owner/name"


def texts(entry, split="train"):
    corpus = Corpus(DataSettings(**{split: [entry]}, validation_fraction=0, cache_dir="cache"), (Column("text"),), 0)
    return [record.values["text"] for record in corpus.records(split)]


def refusal(entry):
    with pytest.raises(UserError) as error:
        texts(entry)
    return str(error.value)


def served(request, text, **headers):
    response = Response(text, headers=headers)
    response.set_etag(hashlib.sha1(text.encode()).hexdigest())
    return response.make_conditional(request, accept_ranges=True, complete_length=len(text))


@pytest.fixture
def server(monkeypatch):
    """It gives what `answer` does for a request, unless `fault` gives a status for it."""
    state = SimpleNamespace(requests=[], fault=lambda request: None, answer=lambda request: served(request, "a\nb\n"))

    @Request.application
    def app(request):
        state.requests.append(request)
        return Response(status=status) if (status := state.fault(request)) else state.answer(request)

    monkeypatch.setattr(stores, "RETRY_SECONDS", (0, 0))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    running = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
    state.host = f"127.0.0.1:{running.port}"
    yield state
    running.shutdown()


@pytest.mark.parametrize(
    ("status", "clue"), [(401, "HTTP 401"), (403, "Access is denied"), (503, "HTTP 503"), (404, "matches no file")]
)
def test_a_status_is_named_and_the_credentials_are_not(server, status, clue):
    server.fault = lambda request: status
    message = refusal(f"http://me:s3cr3t@{server.host}/a.txt?signature=s3cr3t%2F")
    assert clue in message
    assert "s3cr3t" not in message
    assert len(server.requests) == (6 if status == 503 else 2)  # a HEAD and a GET for each attempt


@pytest.mark.parametrize("status", [429, 500, 503])
def test_passing_errors_are_retried_from_where_they_struck(server, monkeypatch, status):
    monkeypatch.setattr(stores, "BLOCK_BYTES", 1000)
    lines = [f"line {number}" for number in range(40_000)]
    server.answer = lambda request: served(request, "\n".join(lines))
    server.fault = lambda request: (len(server.requests) <= 2 or len(server.requests) % 5 == 0) and status
    assert texts(f"http://{server.host}/a.txt") == lines


def test_a_glob_follows_a_servers_index_and_a_file_needs_no_length(server):
    def answer(request):
        if request.path == "/d/":
            return Response(
                "".join(f'<a href="{name}">' for name in ("b.txt", "a.txt", "test.txt")), mimetype="text/html"
            )
        return Response(iter([request.path]), status=404 if "*" in request.path else 200)

    server.answer = answer
    assert texts(f"http://{server.host}/d/*.txt") == ["/d/a.txt", "/d/b.txt"]


def test_a_page_is_known_by_its_type_too(server):
    server.answer = lambda request: Response("<h1>Please sign in</h1>", mimetype="text/html")
    assert "is a web page" in refusal(f"http://{server.host}/corpus.txt")


def test_the_cache_holds_no_credential_and_a_renewed_one_fetches_nothing_again(server):
    def prepared(secret):
        entry = f"http://me:{secret}@{server.host}/a.txt?expires={len(secret)}&signature={secret}"
        corpus = Corpus(DataSettings(train=[entry], validation_fraction=0.99, cache_dir="cache"), (Column("text"),), 0)
        return corpus.key("train"), list(corpus.records("validation"))

    first = prepared("s3cr3t")
    server.requests.clear()
    assert prepared("renewed") == first
    assert {request.method for request in server.requests} == {"HEAD"}
    assert not [path for path in Path("cache").rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()]


def test_a_query_that_chooses_the_file_is_no_signature(server):
    server.answer = lambda request: Response(request.args["id"], headers={"Last-Modified": "Mon, 01 Jan 2024 00:00:00"})
    settings = DataSettings(train=[f"http://{server.host}/get?id={each}" for each in "ab"], cache_dir="cache")
    assert len(set(Corpus(settings, (Column("text"),), 0).digests["train"])) == 2


def remote(server):
    return Corpus(DataSettings(train=[f"http://{server.host}/a.txt"], cache_dir="cache"), (Column("text"),), 0)


def test_a_remote_file_that_changes_while_it_is_fetched_is_refused(server):
    corpus = remote(server)
    server.answer = lambda request: served(request, "c\nd\n")
    with pytest.raises(UserError, match="changed while it was read"):
        corpus.count("train")
    assert texts(f"http://{server.host}/a.txt") == ["c", "d"]


def test_a_remote_file_is_fetched_once_and_again_if_its_copy_was_cleared(server):
    def fetches():
        return sum(request.method == "GET" for request in server.requests)

    assert texts(f"http://{server.host}/a.txt") == texts(f"http://{server.host}/a.txt") == ["a", "b"]
    assert fetches() == 1
    shutil.rmtree("cache/downloads")
    assert texts(f"http://{server.host}/a.txt") == ["a", "b"]
    assert fetches() == 2


def test_a_remote_file_without_a_version_is_never_taken_from_a_stale_copy(server):
    for text in ("a", "b", "a"):
        server.answer = lambda request, text=text: Response(text)
        assert texts(f"http://{server.host}/a.txt") == [text]


@pytest.mark.parametrize("entry", ["http://***@{}/a.txt", "http://{}/a.txt?***"])
def test_a_hidden_secret_has_to_be_typed_again(server, entry):
    assert "Type it again" in refusal(entry.format(server.host))
    assert not server.requests


def hub_answer(request):
    if "/resolve/" in request.path:
        name = request.path.partition("/resolve/")[2].partition("/")[2]
        if name in REPOSITORY:
            return served(request, REPOSITORY[name], **{"X-Repo-Commit": COMMIT})
        return Response(status=404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
    entries = [{"type": "directory", "path": name, "oid": name} for name in ("en", "fr")]
    entries += [{"type": "file", "path": name, "oid": name, "size": len(text)} for name, text in REPOSITORY.items()]
    if "/tree/" in request.path:
        folder = request.path.partition(COMMIT)[2].strip("/")
        entries = [each for each in entries if each["path"].startswith(f"{folder}/".lstrip("/"))]
        if request.args.get("recursive", "").lower() != "true":
            entries = [each for each in entries if each["path"].rpartition("/")[0] == folder]
        return Response(json.dumps(entries))
    if "/paths-info/" in request.path:
        return Response(json.dumps([each for each in entries if each["path"] in request.form.getlist("paths")]))
    return Response(json.dumps({"id": "owner/name", "sha": COMMIT}))


class TestHub:
    @pytest.fixture(autouse=True)
    def _hub(self, server, tmp_path, monkeypatch):
        import datasets
        from huggingface_hub import HfFileSystem, close_session, constants, get_session

        server.answer = hub_answer
        own = {"HF_ENDPOINT": f"http://{server.host}", "HF_HUB_OFFLINE": False, "HF_DATASETS_CACHE": tmp_path / "hf"}
        for name, value in (own | {"HF_UPDATE_DOWNLOAD_COUNTS": False}).items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr(constants, "ENDPOINT", own["HF_ENDPOINT"])
        template = own["HF_ENDPOINT"] + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)

        def only_here(request):
            if request.url.netloc.decode() != server.host:
                pytest.fail(f"{request.url} is not the mock")

        client = get_session()
        client.event_hooks["request"].append(only_here)
        yield
        close_session()
        HfFileSystem.clear_instance_cache()

    def test_configs_and_splits_are_read_as_typed(self):
        assert texts(NAME) == ["NA", "007"]
        assert texts(f"{NAME}:fr") == ["oui"]
        assert (
            texts(NAME, "validation") == texts(f"{NAME}:en:validation") == texts(f"{NAME}::validation") == ["held out"]
        )

    @pytest.mark.parametrize(("ending", "clue"), [(":de", "'en', 'fr'"), (":en:dev", "one of validation")])
    def test_a_wrong_config_or_split_lists_the_right_ones(self, ending, clue):
        assert clue in refusal(NAME + ending)

    def test_a_local_folder_of_the_same_name_is_not_read(self):
        Path("owner/name").mkdir(parents=True)
        Path("owner/name/train.csv").write_text("text\nlocal\n")
        assert texts(NAME) == ["NA", "007"]

    @pytest.mark.parametrize("status", [429, 500, 503])
    def test_what_was_read_once_serves_through_an_outage(self, server, status):
        texts(NAME)
        server.fault = lambda request: status
        assert texts(NAME) == ["NA", "007"]
        assert f"HTTP {status}" in refusal(f"{NAME}:fr")

    def test_what_was_read_once_serves_while_a_page_stands_in_for_the_hub(self, server):
        texts(NAME)
        server.answer = lambda request: Response("<html>Back soon.</html>", mimetype="text/html")
        assert texts(NAME) == ["NA", "007"]

    def test_what_was_read_once_is_there_offline(self, monkeypatch):
        texts(NAME)
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        assert texts(NAME) == ["NA", "007"]
        assert "out of reach" in refusal(f"{NAME}:fr")

    def test_a_passing_error_is_retried_and_a_denial_is_named(self, server):
        server.fault = lambda request: len(server.requests) == 1 and 503
        assert texts(NAME) == ["NA", "007"]
        server.fault = lambda request: 403
        assert "HTTP 403" in refusal(NAME)

    def test_a_denied_download_is_no_missing_file(self, server):
        server.fault = lambda request: "/resolve/" in request.path and 403
        assert "HTTP 403" in refusal(NAME)

    def test_a_download_that_was_cut_is_fetched_again(self):
        texts(NAME)
        next(Path("hub").rglob("train-1.csv")).write_text("text\n0")
        assert texts(NAME) == ["NA", "007"]

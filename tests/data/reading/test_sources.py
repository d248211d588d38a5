import logging
import os
import shutil
import threading
from pathlib import Path

import pytest
from support import use_mock_credentials

from accel_train.config.settings import ReadingSettings
from accel_train.data.reading import digests, stores
from accel_train.data.reading.digests import digest
from accel_train.data.reading.reader import read_records
from accel_train.data.reading.sources import find_source
from accel_train.data.records import Column
from accel_train.errors import UserError


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(stores, "RETRY_SECONDS", (0, 0))


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def texts(entry, key="data.train"):
    records = read_records(find_source(entry, key), (Column("text"),), ReadingSettings(), pytest.fail)
    return [record.values["text"] for record in records]


def digest_of(entry):
    return digest(find_source(entry, "data.train"), Path("cache"))


TREE = {"c/z.txt": "z", "c/b/2.txt": "2", "c/a/1.txt": "1", "c/a/.DS_Store": "hidden", "c/.git/x.txt": "hidden"}
ENTRIES = {
    "c": "12z",
    "c/": "12z",
    "c/*": "12z",
    "c/**": "12z",
    "c/**/*.txt": "12z",
    "c/*/": "12",
    "c/*.txt": "z",
    "c/[ab]/*": "12",
    "c/b/2.txt": "2",
}


@pytest.mark.quick
@pytest.mark.parametrize("entry", ENTRIES)
def test_files_folders_and_globs_in_order_without_hidden_files(entry):
    write(TREE)
    assert "".join(texts(entry)) == ENTRIES[entry]


def test_a_path_that_exists_is_no_pattern(monkeypatch):
    write({"set [1]/a.txt": "literal", "set 1/a.txt": "matched"})
    assert texts("set [1]") == ["literal"]
    monkeypatch.chdir("set [1]")
    assert texts("*.txt") == ["literal"]


def test_home_and_a_hidden_folder_typed_out(tmp_path, monkeypatch):
    write({".data/a.txt": "a"})
    monkeypatch.setenv("HOME", str(tmp_path))
    assert texts("~/.data") == texts("~/.data/*.txt") == ["a"]


def test_links_are_followed_and_a_broken_one_is_refused():
    write({"real/a.txt": "a", "c/z.txt": "z"})
    Path("c/folder").symlink_to("../real")
    Path("c/link.txt").symlink_to("../real/a.txt")
    assert texts("c") == ["a", "a", "z"]
    Path("c/lost.txt").symlink_to("nowhere")
    with pytest.raises(UserError, match=r"lost\.txt"):
        texts("c")


@pytest.mark.parametrize("entry", ["nowhere", "nowhere/*.txt", "empty", "", "nosuchstore://a/b"])
def test_nothing_found_names_the_key_and_the_entry(entry):
    Path("empty").mkdir()
    with pytest.raises(UserError) as error:
        find_source(entry, "data.validation")
    assert f"data.validation={entry}" in str(error.value)


def test_a_pipe_is_refused():
    os.mkfifo("pipe")
    with pytest.raises(UserError, match="read twice"):
        texts("pipe")


@pytest.mark.quick
def test_the_digest_follows_content_order_and_format_but_not_place():
    write({"a/1.txt": "x", "a/2.txt": "y", "swapped/1.txt": "y", "swapped/2.txt": "x", "joined/1.txt": "xy"})
    write({"table/1.csv": "x", "table/2.csv": "y", "copy/one.txt": "x", "copy/two.txt": "y"})
    assert digest_of("a") == digest_of("copy")
    assert len({digest_of(entry) for entry in ("a", "swapped", "joined", "table")}) == 4


def test_the_digest_notices_new_bytes_under_the_old_size_and_mtime():
    write({"a.txt": "before"})
    before, stat = digest_of("a.txt"), Path("a.txt").stat()
    write({"a.txt": "after!"})
    os.utime("a.txt", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert digest_of("a.txt") != before


@pytest.fixture
def opened(monkeypatch):
    names, original = [], stores.File.open
    monkeypatch.setattr(stores.File, "open", lambda file: names.append(file.name) or original(file))
    return names


def test_a_warm_digest_reads_only_what_changed(monkeypatch, opened):
    monkeypatch.setattr(digests, "SETTLING_SECONDS", -1)
    write({"c/a.txt": "a", "c/b.txt": "b"})
    first = digest_of("c")
    assert digest_of("c") == first
    write({"c/b.txt": "longer"})
    assert digest_of("c") != first
    assert opened == ["c/a.txt", "c/b.txt", "c/b.txt"]


class TestDatasets:
    @pytest.fixture(autouse=True)
    def datasets(self, tmp_path, monkeypatch):
        import datasets

        monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hf")
        return datasets

    def test_saved_folders(self, datasets):
        train, test = (datasets.Dataset.from_dict({"text": list(letters)}) for letters in ("abcd", "e"))
        datasets.DatasetDict(train=train, test=test).save_to_disk("saved", num_shards={"train": 2, "test": 1})
        shutil.copy(next(Path("saved/test").glob("*.arrow")), "saved/train/cache-left-by-map.arrow")
        assert texts("saved") == texts("saved/train") == list("abcd")
        assert texts("saved", "data.test") == ["e"]
        with pytest.raises(UserError, match=r"no split named validation.*saved/test"):
            texts("saved", "data.validation")


@pytest.fixture(scope="module")
def s3_endpoint():
    """A moto server on loopback, which hangs up halfway through `broken.txt` and denies access to `secret`."""
    from moto.server import DomainDispatcherApplication, create_backend_app
    from werkzeug.serving import make_server

    moto = DomainDispatcherApplication(create_backend_app)

    def app(environ, start_response):
        if "secret" in environ["PATH_INFO"] + environ["QUERY_STRING"]:
            start_response("403 Forbidden", [])
            return [b"<Error><Code>AccessDenied</Code></Error>" * (environ["REQUEST_METHOD"] != "HEAD")]
        body = b"".join(moto(environ, start_response))
        return [body[: len(body) // 2] if environ["PATH_INFO"].endswith("broken.txt") else body]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.port}"
    server.shutdown()


def test_a_signature_is_no_part_of_a_files_name():
    from werkzeug import Request, Response
    from werkzeug.serving import make_server

    @Request.application
    def app(request):
        content = b"the id,text\n1,first\n"  # only the name says that this is a table
        return Response(content).make_conditional(request, accept_ranges=True, complete_length=len(content))

    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
    plain = f"http://127.0.0.1:{server.port}/notes.csv"
    try:
        assert texts(f"{plain}?expires=1&signature=a.b") == ["first"]
        assert len({digest_of(plain + query) for query in ("", "?signature=a", "?signature=b.c", "?token")}) == 1
    finally:
        server.shutdown()


class TestS3:
    @pytest.fixture(autouse=True)
    def put(self, s3_endpoint, monkeypatch):
        import fsspec
        import s3fs
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        use_mock_credentials(monkeypatch)
        monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint)
        monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3_endpoint})
        monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
        s3fs.S3FileSystem.clear_instance_cache()
        store = s3_backends[DEFAULT_ACCOUNT_ID]["aws"]
        store.create_bucket("bucket", "us-east-1")
        yield lambda files: [store.put_object("bucket", key, text.encode()) for key, text in files.items()]
        s3_backends.reset()
        s3fs.S3FileSystem.clear_instance_cache()

    def test_keys_are_found_as_files_are(self, put):
        put({**TREE, "c/": "", "c/a/": "", "cousin/x.txt": "x"})
        assert {entry: "".join(texts(f"s3://bucket/{entry}")) for entry in ENTRIES} == ENTRIES

    def test_more_keys_than_one_listing_holds(self, put):
        put({f"many/{number:04}.txt": "x" for number in range(1005)})
        files = find_source("s3://bucket/many/", "data.train").files
        assert [file.name for file in files] == [f"s3://bucket/many/{number:04}.txt" for number in range(1005)]

    def test_parquet_is_read_in_place(self, put):
        import fsspec
        import pyarrow.parquet

        with fsspec.open("s3://bucket/a.parquet", "wb") as stream:
            pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b"]}), stream)
        assert texts("s3://bucket/a.parquet") == ["a", "b"]

    def test_the_digest_is_a_local_copys_and_follows_the_version(self, put, opened):
        put({"c/a.txt": "before"})
        write({"c/a.txt": "before"})
        assert digest_of("s3://bucket/c") == digest_of("s3://bucket/c") == digest_of("c")
        assert opened.count("s3://bucket/c/a.txt") == 1
        put({"c/a.txt": "after!"})
        assert digest_of("s3://bucket/c") != digest_of("c")

    @pytest.mark.parametrize("entry", ["s3://no-bucket/c/", "s3://no-bucket/*.txt", "s3://bucket/nothing"])
    def test_a_missing_bucket_or_key(self, entry):
        with pytest.raises(UserError, match=r"data\.train=s3://"):
            texts(entry)

    @pytest.mark.parametrize("entry", ["c/secret/a.txt", "c/secret/*.txt", "c/*/*.txt", "c"])
    def test_what_is_forbidden_is_neither_missing_nor_passed_over(self, put, entry):
        put({"c/open/a.txt": "a", "c/secret/a.txt": "b"})
        with pytest.raises(UserError, match=r"HTTP 403.*Access is denied"):
            texts(f"s3://bucket/{entry}")

    def test_leftovers_are_left_out_as_on_a_disk(self, put):
        put({"c/a.txt": "a", "c/_temporary/0/a.txt": "again", "c/_SUCCESS": "", "c/test.txt": "held"})
        assert texts("s3://bucket/c") == texts("s3://bucket/c/**/*.txt") == ["a"]

    def test_no_credentials(self, put, monkeypatch):
        put({"a.txt": "a"})
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        with pytest.raises(UserError, match="Unable to locate credentials"):
            texts("s3://bucket/a.txt")

    def test_a_broken_connection_is_no_short_file(self, put):
        put({"broken.txt": "a line\n" * 100})
        with pytest.raises(UserError, match=r"s3://bucket/broken\.txt cannot be read"):
            texts("s3://bucket/broken.txt")

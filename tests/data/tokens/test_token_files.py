"""Other programs' token files are trained on where they lie."""

import json
import os
import struct
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import fsspec
import numpy as np
import pytest
from support import assert_same_run, cli, one_epoch, preview, refusal, train, words
from transformers import AutoTokenizer

from accel_train.config.resolving import resolve
from accel_train.data.corpus import find_corpus
from accel_train.data.tokens import token_files
from accel_train.plan.plan import make_plan

LENGTHS = np.array([5, 40, 1, 17, 33, 96, 8, 56])
LAYOUTS = ["megatron", "megatron-32", "llm.c", "llm.c-llama", "nanogpt", "datatrove", "datatrove-32", "numpy"]


@pytest.fixture
def ids(tiny):
    """Documents of `LENGTHS`, each with the end token last."""
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    values = np.random.default_rng(0).integers(1, len(tokenizer), LENGTHS.sum())
    values[LENGTHS.cumsum() - 1] = tokenizer.eos_token_id
    return values


def write(layout, ids, stem="tokens"):
    """Returns the settings that read it."""
    stored, ends = ids.astype("<u4" if "-" in layout else "<u2"), LENGTHS.cumsum()
    name = stem + {"datatrove": ".ds", "numpy": ".npy"}.get(layout.partition("-")[0], ".bin")
    magic = {"llm.c": (20240520, 1), "llm.c-llama": (20240801, 7)}.get(layout)
    Path(name).write_bytes((struct.pack("<256i", *magic, len(ids), *[0] * 253) if magic else b"") + stored.tobytes())
    if layout == "numpy":
        np.save(name, ids.reshape(4, -1))
    if layout.startswith("megatron"):  # its second document has two sequences
        lengths = np.array([5, 30, 10, *LENGTHS[2:]], "<i4")
        tables = lengths, (lengths.cumsum() - lengths).astype("<i8") * stored.itemsize, np.delete(np.arange(10), 2)
        head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8 if stored.itemsize == 2 else 4, 9, 9)
        Path(f"{stem}.idx").write_bytes(head + b"".join(each.tobytes() for each in tables))
    if layout.startswith("datatrove"):
        Path(f"{name}.index").write_bytes(ends.astype("<u8").tobytes())
        Path(f"{name}.metadata").write_text(f"gpt2|{stored.itemsize}\n{len(ids)}\n256 T")
    return {"data.train": name} | ({"data.format": "uint16"} if layout == "nanogpt" else {})


def stream_of(settings):
    return [token for example in one_epoch(settings) for token in example["input_ids"]]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_gives_the_examples_that_its_documents_would(job, ids, layout):
    documents = [{"text": each[:-1].tolist()} for each in np.split(ids, LENGTHS.cumsum()[:-1])]
    Path("ids.jsonl").write_text("".join(json.dumps(each) + "\n" for each in documents))
    settings = job("llama") | {"task.isolate_documents": True}
    examples = one_epoch(settings | write(layout, ids) | {"data.cache_dir": "cache"})
    assert examples == one_epoch(settings | {"data.train": "ids.jsonl"})
    assert not Path("cache/shards").exists()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_that_is_cut_short_or_has_a_foreign_id_is_refused_by_name(job, ids, layout):
    ids[100] = 60_000
    settings = job("llama") | write(layout, ids)
    name = settings["data.train"]
    assert f"{name}, token 101: the id 60000 is outside the vocabulary" in refusal("prepare", **settings)
    os.truncate(name, Path(name).stat().st_size - (1 if layout == "nanogpt" else 8))
    assert f"{name} is cut short" in refusal("prepare", **settings)


@pytest.mark.parametrize(("layout", "index"), [("megatron", "tokens.idx"), ("datatrove", "tokens.ds.index")])
def test_so_is_an_index_that_is_cut_short(job, ids, layout, index):
    settings = job("llama") | write(layout, ids)
    os.truncate(index, Path(index).stat().st_size - 8)
    assert f"{index} is cut short" in refusal("prepare", **settings)


def test_an_id_that_the_sample_misses_is_refused_when_it_is_read(job, ids, monkeypatch):
    for name, value in {"CHECKED_TOKENS": 0, "_SAMPLES": 2, "RECORD_TOKENS": 8}.items():
        monkeypatch.setattr(token_files, name, value)
    ids[100] = 60_000
    settings = job("llama") | write("llm.c", ids) | {"data.shuffle": False}
    assert len(preview(settings, 3)) == 3
    assert "tokens.bin, token 101: the id 60000" in refusal("preview", "--count", 4, **settings)


def test_a_folder_is_one_stream_whose_end_is_held_out(job, ids):
    Path("parts").mkdir()
    write("megatron", ids, "parts/a")
    write("datatrove-32", ids[::-1], "parts/b")
    settings = job("llama") | {"data.train": "parts", "data.validation_fraction": 0.125, "eval.generate_examples": 1}
    assert stream_of(settings) == [*ids, *ids[::-1][:-64]]
    run = train("run", settings)
    assert "448 train, 64 validation" in run.messages
    np.save("end.npy", ids[::-1][-64:])
    scores = json.loads(cli("eval", "run", "data.validation=end.npy").stdout)
    assert scores["eval/loss"] == pytest.approx(run.values("eval/loss")[-1])


def test_they_mix_with_text_and_may_be_remote(job, ids):
    settings, store = job("llama"), fsspec.filesystem("memory")
    write("megatron", ids)
    for name in ("tokens.bin", "tokens.idx"):
        store.put_file(name, f"/mixed/{name}")
    settings["data.train"] = f"memory://mixed/,{settings['data.train']}"
    assert "cannot be concatenated" in refusal("prepare", **settings)
    examples = preview(settings | {"data.weights": "1,1", "data.shuffle": False}, 4)
    assert [each["input_ids"] for each in examples[::2]] == ids[:64].reshape(2, 32).tolist()


def test_what_cannot_apply_is_refused(job, ids):
    ids[0] = 1
    assert "data.format=uint16" in refusal("prepare", **job("llama") | write("nanogpt", ids) | {"data.format": "auto"})
    own = write("llm.c", ids)
    assert "needs records" in refusal("prepare", **job("t5") | own)
    assert "works on records" in refusal("prepare", **job("llama") | own | {"data.deduplicate": True})
    assert "with a glob" in refusal("prepare", **job("llama") | {"data.train": "./*.[bt]*"})


def test_a_trillion_tokens_are_trained_on_and_resumed(job):
    with Path("huge.bin").open("wb") as file:
        file.truncate(2 * 10**12)
    settings = job("llama") | {"data.train": "huge.bin", "data.format": "uint16", "task.isolate_documents": True}
    assert "31,250,000,000 examples" in train("run", settings | {"train.stop_after": 1}).messages
    assert_same_run(train("run", settings), train("unbroken", settings))


def test_text_is_never_taken_for_bare_ids_nor_wide_ids_for_narrow(job, ids):
    Path("wiki.valid.raw").write_text("Some words to score.\n" * 20)
    settings = job("llama") | write("nanogpt", ids) | {"data.validation": "wiki.valid.raw"}
    assert "20 validation" in cli("prepare", **settings).stderr
    ids.astype("<u4").tofile("tokens.bin")
    assert "Add data.format=uint32" in refusal("prepare", **settings)


def test_clearing_the_cache_leaves_a_run_its_remote_ids(job, ids):
    fsspec.filesystem("memory").pipe("/cleared/tokens.bin", ids.astype("<u2").tobytes())
    own = {"data.train": "memory://cleared/tokens.bin", "data.format": "uint16", "data.cache_dir": "cache"}
    settings = resolve(words(job("llama") | own)).settings
    dataset = make_plan(settings, find_corpus(settings)).stages[0].train
    cli("cache", "clear", "data.cache_dir=cache")
    assert dataset.collate(np.zeros(1, np.int64), 0).tokens.values[:8].tolist() == ids[:8].tolist()


def test_a_link_that_is_signed_for_the_ids_alone_needs_no_index(job, ids):
    class Signed(SimpleHTTPRequestHandler):
        def send_head(self):
            return super().send_head() if ".bin?" in self.path else self.send_error(403)

    settings = job("llama") | write("nanogpt", ids)
    with ThreadingHTTPServer(("127.0.0.1", 0), Signed) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            link = f"http://127.0.0.1:{server.server_port}/tokens.bin?X-Amz-Signature=abc"
            assert preview(settings | {"data.train": link}, 2) == preview(settings, 2)
        finally:
            server.shutdown()

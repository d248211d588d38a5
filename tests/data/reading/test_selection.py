from pathlib import Path

import pytest

from accel_train.data.reading.sources import find_source
from accel_train.errors import UserError


def found(entry, names, split="train"):
    for name in names:
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Path("d", name).write_text(name)
    return sorted(file.name.removeprefix("d/") for file in find_source(entry, f"data.{split}").files)


NOT_DATA = [
    *("_SUCCESS", "_temporary/0/a.txt", "_committed_17", "a.txt.crc", "__MACOSX/a.txt", "Thumbs.db", "~$a.txt"),
    *("b.txt.part", "b.txt.crdownload", "b.txt.incomplete", "b.txt.tmp", "a.txt.lock", "c.txt", "c.txt.aria2"),
    *("a.txt~", "a.txt.bak", "a.txt.orig", "a.bak.txt", "a copy.txt", "a - Copy.txt", "#a.txt#", "a.txt.gz"),
    *("README.md", "readme.txt", "LICENSE", "LICENSE-MIT.txt", "CITATION.cff", "dataset_infos.json"),
    *("prepare.py", "get.sh", "index.html", "test.txt", "dev/b.txt", "valid-00000-of-00002.txt", "a_test.txt"),
    *("TestData.txt", "dev set.txt", "test_dataset.txt"),
    *("runs/x/run.json", "runs/x/metrics.jsonl", "runs/x/notes.txt", "out/config.json", "out/model.safetensors"),
    *("out/merges.txt", f"cache/tokens/{'0' * 32}/cache.json", "cache/sample/v4-python3.12.1/prose.txt"),
]
DATA = [
    *("a.txt", "_intro.txt", "blood_test.txt", "test of time.txt", "latest.txt", "dev-notes.txt", "notice.txt"),
    *("licenses.csv", "chapter.md", "runs/marathon.txt", "d.txt.gz", "part-00000", "train_wreck.txt", "b.pl"),
]


@pytest.mark.quick
@pytest.mark.parametrize("entry", ["d", "d/*", "d/**", "d/**/*"])
def test_only_data_is_found(entry):
    assert found(entry, NOT_DATA + DATA) == sorted(DATA)


def test_a_glob_does_not_reach_into_what_is_left_out():
    assert found("d/**/*.txt", NOT_DATA + DATA) == sorted(name for name in DATA if name.endswith(".txt"))


def test_what_is_left_out_is_said(capsys):
    found("d", ["a.txt", "a.txt~", "test.txt"])
    assert capsys.readouterr().err.endswith("\n  a backup: d/a.txt~\n  of another split: d/test.txt\n")


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("d/README.md", ["README.md"]),
        ("d/*.orig", ["a.txt.orig"]),
        ("d/*.py", ["prepare.py"]),
        ("d/*.gz", ["a.txt.gz"]),
        ("d/valid-*", ["valid-00000-of-00002.txt"]),
        ("d/dev", ["dev/b.txt"]),
        ("d/dev//*.txt", ["dev/b.txt"]),
        ("d/_temporary/*/*", ["_temporary/0/a.txt"]),
    ],
)
def test_what_is_asked_for_is_read(entry, expected):
    assert found(entry, NOT_DATA) == expected


def test_a_glob_of_which_nothing_remains_is_refused():
    with pytest.raises(UserError, match=r"has no file to read.*\n.*d/_temporary"):
        found("d/*/0/a.txt", NOT_DATA)


@pytest.mark.parametrize(
    "names",
    [
        ("train.csv", "dev.csv", "test.csv"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        (
            "data/train_sft-00000-of-00001.parquet",
            "data/val_sft-00000-of-00001.parquet",
            "data/test_sft-0-of-1.parquet",
        ),
        ("train/0.txt", "validation/0.txt", "test/0.txt"),
        ("train.tsv", "dev_matched.tsv", "test_matched.tsv"),
        ("train.de-en.en", "valid.de-en.en", "test.de-en.en"),
        ("news.train", "news.valid", "news.test"),
    ],
)
def test_each_split_takes_its_own_files(names):
    assert [found("d", names, split) for split in ("train", "validation", "test")] == [[name] for name in names]


def test_a_scored_folder_never_gives_its_training_files():
    assert found("d", ["test.txt", "more.txt"], "validation") == ["more.txt", "test.txt"]
    with pytest.raises(UserError, match="has no file to read"):
        found("d", ["train.txt"], "validation")


def test_code_is_data_on_its_own_and_needs_a_glob_where_that_is_unclear():
    code = sorted(f"{number}.py" for number in range(12))
    assert found("d", [*code, "README.md"]) == code
    with pytest.raises(UserError, match=r"'\*\*/\*\.py'"):
        found("d", ["notes.txt"])


def test_a_delta_table_with_a_history_is_refused():
    assert found("d", ["a.parquet", f"_delta_log/{0:020}.json"]) == ["a.parquet"]
    with pytest.raises(UserError, match="Delta table"):
        found("d", [f"_delta_log/{1:020}.json"])


def test_a_second_download_is_told_from_a_numbered_part_by_its_size():
    Path("d").mkdir()
    for name in ("a.txt", "a (1).txt", "a.txt.1"):
        Path("d", name).write_text("The same.")
    assert found("d", ["a.txt.2"]) == ["a.txt", "a.txt.2"]

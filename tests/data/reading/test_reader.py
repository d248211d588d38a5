import bz2
import csv
import gzip
import html
import io
import json
import lzma
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from xopen import xopen

from accel_train.config.settings import ReadingSettings
from accel_train.data.reading.formats import stream
from accel_train.data.reading.reader import read_records
from accel_train.data.reading.sources import find_source
from accel_train.data.records import Column
from accel_train.errors import UserError

TEXT = (Column("text", ("content", "tweet", "full_text")),)
PAIR = (Column("source", ("input", "text")), Column("target", ("output", "summary")))
LABELLED = (Column("text", ("sentence",)), Column("text_pair", required=False), Column("label", kind="label"))


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def records(name, content, schema=PAIR, on_skip=pytest.fail, **options):
    if content is not None:
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(read_records(find_source(name, "data.train"), schema, ReadingSettings(**options), on_skip))


def read(*args, **options):
    return [tuple(record.values.values()) for record in records(*args, **options)]


def refusal(*args, **options):
    with pytest.raises(UserError) as error:
        records(*args, **options)
    return str(error.value)


def as_objects(pairs):
    return [{"source": source, "target": target} for source, target in pairs]


def as_jsonl(objects, **options):
    return "".join(json.dumps(each, **options) + "\n" for each in objects)


def as_csv(rows, **options):
    csv.writer(output := io.StringIO(), **options).writerows(rows)
    return output.getvalue()


PAIRS = [
    ('"open', "NA"),
    ('say "hi", twice', "null"),
    ("007", "1e3"),
    (" 頭痛 ", "a\u2028b\x85c"),
    ("2020-01-02", "x;y"),
]
TSV = "".join(f"{source}\t{target}\n" for source, target in PAIRS)
JSONL = as_jsonl(as_objects(PAIRS), ensure_ascii=False)
TABLE = [("Source", " TARGET"), *PAIRS]
SAVED_AS = {
    "plain.tsv": TSV,
    "plain.txt": TSV,
    "no-last-newline": TSV.rstrip("\n"),
    "windows.tsv": TSV.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.tsv": TSV.replace("\n", "\r"),
    "unicode-text.txt": TSV.replace("\n", "\r\n").encode("utf-16"),
    "blank-rows.tsv": "\n" + TSV.replace("\n", "\n\n") + "\t\n",
    "trailing-tabs.tsv": TSV.replace("\n", "\t\n"),
    "header.tsv": "input\toutput\n" + TSV,
    "spreadsheet.tsv": as_csv(TABLE, delimiter="\t"),
    "spreadsheet-no-header.tsv": as_csv(PAIRS, delimiter="\t"),
    "excel.CSV": as_csv(TABLE).encode("utf-8-sig"),
    "old-mac.csv": as_csv(TABLE, lineterminator="\r"),
    "csv.txt": as_csv(TABLE),
    "european.csv": "sep=;\n" + as_csv(TABLE, delimiter=";", quoting=csv.QUOTE_ALL),
    "titled.csv": "Pairs for March,\r\n,\r\n" + as_csv(TABLE),
    "export-details.csv": "Made by,me\nOn,Monday\n\n" + as_csv(TABLE),
    "indexed.csv": as_csv((index or "", target, source, "") for index, (source, target) in enumerate(TABLE)),
    "spaced.csv": "source, target\n" + "".join(f"{as_csv([[a]], quoting=1)[:-2]}, {b}\n" for a, b in PAIRS),
    "lines.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.csv": JSONL,
    "array.json": json.dumps(as_objects(PAIRS), indent=2),
    "array.jsonl": json.dumps(as_objects(PAIRS)),
    "from-jq.txt": as_jsonl(as_objects(PAIRS), indent=2),
    "packed.jsonl": gzip.compress(JSONL.encode()),
    "packed.csv.bz2": bz2.compress(as_csv(TABLE).encode()),
    "packed.tsv.xz": lzma.compress(TSV.encode()),
    "already-unpacked.tsv.gz": TSV,
}


@pytest.mark.quick
@pytest.mark.parametrize("name", SAVED_AS)
def test_pairs_however_saved(name):
    assert read(name, SAVED_AS[name]) == PAIRS


def test_zstd():
    with xopen("a.tsv.zst", "wb", threads=0) as file:
        file.write(TSV.encode())
    assert read("a.tsv.zst", None) == PAIRS


def write_table(name, objects, kind):
    import pyarrow.ipc
    import pyarrow.parquet

    table = pyarrow.Table.from_pylist(objects)
    writer = pyarrow.parquet.ParquetWriter if kind == "parquet" else getattr(pyarrow.ipc, kind)
    with writer(name, table.schema) as output:
        output.write_table(table)


@pytest.mark.parametrize("kind", ["parquet", "new_file", "new_stream"])
def test_parquet_and_arrow(kind):
    write_table("shard", [{"image": {"bytes": b"\xff"}, **row} for row in as_objects(PAIRS * 100)], kind)
    assert read("shard", None) == PAIRS * 100
    assert "shard:1: there is no column text among 'image', 'source', 'target'" in refusal("shard", None, TEXT)
    assert "shard cannot be read" in refusal("shard", Path("shard").read_bytes()[:-100])


@pytest.mark.parametrize(
    "first",
    ["{Curly} prose", "[1] A note", "[]", '{"a": 1}', '["a", "b"] is a list', "text", "A, text, b", "PAR1 gene"],
)
def test_prose_is_a_record_a_line_however_it_starts(first):
    lines = [first, ' a\tb, "c"; d\u2028e ', "last\rline"]
    assert read("a.txt", "\n\n".join(lines) + "\n \n", TEXT) == [(line,) for line in lines]


def test_paragraphs_and_whole_files():
    text = "\r\none\r\n two\r\n \r\n\r\nthree\r\n"
    found = records("a.txt", text, TEXT, format="paragraph")
    assert [(record.values["text"], record.place) for record in found] == [
        ("one\n two", "a.txt:2"),
        ("three", "a.txt:6"),
    ]
    assert read("a.txt", text, TEXT, format="file") == [("\none\n two\n \n\nthree",)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("twint.txt", '{"id": 1, "tweet": "a, b", "geo": null}\n{"tweet": "c", "geo": {"x": 1}}\n'),
        ("twint-csv.txt", 'id,tweet\n1,"a, b"\n2,c\n'),
        ("one-column.csv", 'Content\n"a, b"\nc\n'),
        ("strings.json", '["a, b", "c"]'),
        ("blank-rows.jsonl", '{"text": "a, b"}\n{"text": " "}\n{}\n{"text": "c"}\n'),
    ],
)
def test_text_from_a_table(name, content):
    assert read(name, content, TEXT) == [("a, b",), ("c",)]


def test_x_archive_is_unescaped_once():
    entries = [{"tweet": {"id": "1", "full_text": text}} for text in ("a &amp; b &lt; c\n&gt;", "&amp;lt; &copy")]
    archive = "window.YTD.tweets.part0 = " + json.dumps(entries, indent=2)
    assert read("tweets.js", archive, TEXT) == [("a & b < c\n>",), ("&lt; &copy",)]


def test_token_ids():
    assert read("a.jsonl", '{"text": [5, 0], "summary": [7]}') == [([5, 0], [7])]


def test_an_empty_cell_is_empty_text():
    assert read("a.csv", "source,target\na,\n") == [("a", "")]


def test_a_title_with_no_header_under_it_is_not_taken_for_a_record():
    assert "a.tsv:1: this may be a title" in refusal("a.tsv", "Report\t\na\tb\n")
    assert read("a.tsv", "Report\t\na\tb\n", header=False) == [("Report", ""), ("a", "b")]


@pytest.mark.parametrize("separator", ",;")
def test_a_tsv_saved_with_another_separator_and_no_header_names_the_settings(separator):
    content = as_csv(PAIRS, delimiter=separator)
    assert "set data.format=csv and data.header=false" in refusal("a.tsv", content)
    assert read("a.tsv", content, format="csv", header=False) == PAIRS


def test_a_space_is_part_of_the_separator_only_if_it_always_is():
    assert read("a.csv", 'source, target\na, b\nc,"d, e"\nf, "g, h"\n') == [("a", "b"), ("c", "d, e"), ("f", "g, h")]
    assert read("a.csv", "source, target\na, b\nc,d\n") == [("a", " b"), ("c", "d")]


def test_labels_are_the_same_in_every_format():
    expected = [("a", 1), ("b", "good"), ("c", "007"), ("d", "true"), ("e", -1)]
    rows = zip("abcde", [1.0, "good", "007", True, -1], strict=True)
    assert read("a.jsonl", as_jsonl({"sentence": a, "label": b} for a, b in rows), LABELLED) == expected
    assert read("a.tsv", "a\t1\nb\t good\nc\t007\nd\ttrue\ne\t-1\n", LABELLED) == expected
    assert "a.csv:2: label is ''" in refusal("a.csv", "text,label\na,\n", LABELLED)
    assert "a.jsonl:1: label is nan" in refusal("a.jsonl", '{"text": "a", "label": NaN}', LABELLED)
    assert read("a.jsonl", '{"text": "a", "label": 0.5}', LABELLED) == read("a.csv", "text,label\na,0.5", LABELLED)


def test_an_optional_column_may_come_and_go():
    rows = [{"text": "a", "label": 0}, {"text": "b", "text_pair": "c", "label": 1}]
    assert [record.values for record in records("a.jsonl", as_jsonl(rows), LABELLED)] == rows
    assert read("a.tsv", "a\t\t0\nb\tc\t1\n", LABELLED) == [("a", 0), ("b", "c", 1)]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "Noisy Text,clean,source\na,b,c\n", {"source_field": "noisy_text", "target_field": "clean"}),
        ("a.jsonl", '{"pair": {"en": "a", "fr": "b"}}', {"source_field": "pair.en", "target_field": "pair.fr"}),
        ("a.jsonl", '{"text": "b", "input": "a"}', {"target_field": "text"}),
        ("a.tsv", "b\t17\ta\n", {"source_field": "3", "target_field": "1"}),
        ("a.csv", "a;b\n", {"header": False}),
        ("a.tsv", "c\td\nsource\ttarget\na\tb\n", {"header": True}),
    ],
)
def test_settings_choose_the_columns(name, content, options):
    assert read(name, content, **options) == [("a", "b")]


def test_groups():
    found = records("a.csv", "patient,text\n7,a\nx,b\n", TEXT, group_field="patient")
    assert [(record.values, record.group) for record in found] == [({"text": "a"}, "7"), ({"text": "b"}, "x")]
    assert "data.group_field" in refusal("a.txt", "prose\n", TEXT, group_field="patient")


def test_quotes_that_could_be_either_are_settled_by_the_format():
    content = 'x, y\tz\n"Yes, sir"\tb, c\n'
    assert "a.tsv:2" in refusal("a.tsv", content)
    assert read("a.tsv", content, format="tsv")[1] == ('"Yes, sir"', "b, c")
    assert read("a.tsv", content, format="csv")[1] == ("Yes, sir", "b, c")


def test_a_spreadsheets_quoting_is_found_however_late():
    rows = [("a", "b")] * 500 + [("two\nlines", "c")] * 500
    assert read("a.tsv", as_csv(rows, delimiter="\t")) == rows


@pytest.mark.parametrize(("encoding", "word"), [("shift_jis", "頭痛"), ("windows-1252", "café"), ("utf-16le", "a")])
def test_other_encodings_are_named_and_never_guessed(encoding, word):
    content = f"a\tb\n{word}\tc\n".encode(encoding)
    assert "data.encoding" in refusal("a.tsv", content)
    assert read("a.tsv", content, encoding=encoding) == [("a", "b"), (word, "c")]


def test_an_unknown_encoding_is_refused_with_the_settings():
    with pytest.raises(ValidationError, match="windows-1252"):
        ReadingSettings(encoding="ansi")


GOOD = '{"source": "a", "target": "b"}\n'


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "content", "clue"),
    [
        ("a.tsv", "a\tb\nno tab\na\tb\n", "found 1"),
        ("a.tsv", "a\tb\nc\td\te\na\tb\n", "found 3"),
        ("a.csv", "source,target\nc,d,e\na,b\na,b\n", "found 3"),
        ("a.csv", 'source,target\n"c"d,e\na,b\na,b\n', "quoting"),
        ("a.jsonl", GOOD + '{"source": "a", "tar\n' + GOOD, "not valid JSON"),
        ("a.jsonl", GOOD + '{"source": "a", "target": null}\n' + GOOD, "target is missing or null"),
        ("a.jsonl", GOOD + '{"source": "a", "output": "b"}\n' + GOOD, "target is missing or null"),
        ("a.jsonl", GOOD + '{"source": 7, "target": "b"}\n' + GOOD, "source is 7"),
        ("a.jsonl", GOOD + '{"source": [-1], "target": "b"}\n' + GOOD, "token ids"),
        ("a.jsonl", GOOD + '{"source": "half \\ud83d", "target": "b"}\n' + GOOD, "not valid JSON"),
        ("a.jsonl", GOOD + '["a", "b"]\n' + GOOD, "not an object"),
        pytest.param("a.jsonl", GOOD + "[" * 100_000 + "\n" + GOOD, "recursion limit", id="deep"),
        ("a.json", f"[{GOOD}, null,\n{GOOD}]", "not an object"),
    ],
)
def test_a_bad_record_stops_at_its_line_or_is_skipped(name, content, clue):
    skipped = []
    assert read(name, content, on_skip=skipped.append, on_bad_record="skip") == [("a", "b")] * 2
    [problem] = skipped
    assert problem.startswith(f"{name}:2: ")
    assert clue in problem
    assert refusal(name, content).startswith(problem)


@pytest.mark.parametrize(
    ("name", "content", "clues"),
    [
        ("a.tsv", "", ["a.tsv holds no records"]),
        ("a.csv", "source,target\n", ["a.csv holds no records"]),
        ("a.json", "[]", ["a.json holds no records"]),
        ("a.jsonl", '{"left": "a", "right": "b"}\n', ["a.jsonl:1", "'left', 'right'", "data.source_field"]),
        ("a.csv", "left,right\na,b\n", ["a.csv:1", "'left', 'right'", "data.source_field", "data.header"]),
        ("a.tsv", "source\tclean\na\tb\n", ["a.tsv:1", "data.target_field", "data.header"]),
        ("a.tsv", "1\ta\tb\n", ["a.tsv:1", "by number"]),
        ("a.tsv", "a\tb\ninput\toutput\nc\td\n", ["a.tsv:2", "data.header"]),
        ("a.csv", "source,target,target\na,b,c\n", ["a.csv:1", "two columns"]),
        ("a.csv", 'source,target\n"a,b\nc,d\ne,f\n', ["a.csv:2", "by line 4"]),
        ("a.json", f"[\n{GOOD},\n{{source: 1}},\n{GOOD}]", ["a.json:4", "not valid JSON"]),
        ("a.json", f"[\n{GOOD}", ["a.json:3", "ends too soon"]),
        pytest.param("a.json", "[" * 100_000, ["a.json:1", "nested"], id="deep"),
        pytest.param("a.tsv", b"a\tb\n" * 100_000 + b"\xe9\tc\n", ["a.tsv:100001", "0xe9"], id="late-byte"),
        pytest.param("a.gz", gzip.compress(TSV.encode())[:-10], ["a.gz cannot be read"], id="cut-gzip"),
        ("a.parquet", "version https://git-lfs.github.com/spec/v1\n", ["git lfs pull"]),
    ],
)
def test_what_skipping_cannot_mend(name, content, clues):
    message = refusal(name, content, on_skip=lambda problem: None, on_bad_record="skip")
    assert all(clue in message for clue in clues), message


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.csv", "text,label\na,1\ntext,label\nb,0\n", {}),
        ("a.csv", '\ufeff"text","label"\na,1\n\ufeff"text","label"\nb,0\n', {}),
        ("a.csv", "text,label\na,1\n TEXT,Label,\nb,0\n", {}),
        ("a.csv", "text,label\na,1\nlabel,text\n0,b\n", {"on_bad_record": "skip"}),
        ("a.csv", "id,text,label\n7,a,1\nlabel,sentence\n0,b\n", {}),
        ("a.csv", "Note,Mark\na,1\nmark,note\n0,b\n", {"text_field": "1", "label_field": "2", "header": True}),
        ("a.tsv", "label\tnote\n1\ta\n0\tb\n", {"text_field": "2", "label_field": "1"}),
        ("a.tsv", "\ufeffa\t1\n\ufeffb\t0\n", {}),
        ("a.jsonl", '\ufeff{"text": "a", "label": 1}\n\ufeff{"text": "b", "label": 0}\n', {}),
        ("a.txt", "__label__1 a\n\n__label__0\tb\r\n", {}),
        ("a.train", "a __label__1\nb __label__0\n", {"text_field": "review"}),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b", "label": 0}\n', {"format": "tsv"}),
        ("a.csv", "text,label\na,1\nb,0\n", {"format": "tsv"}),
    ],
)
def test_headers_marks_and_prefixes_are_no_part_of_a_record(name, content, options):
    assert read(name, content, LABELLED, **options) == [("a", 1), ("b", 0)]


def test_a_header_repeated_in_one_column_is_left_out_and_a_cell_with_its_name_is_not(capsys):
    assert read("a.csv", "text\na\n\ufeffText\nb\n", TEXT) == [("a",), ("b",)]
    assert "a.csv:3 repeats the header" in capsys.readouterr().err
    assert read("a.csv", "kind,text\ntext,a\nlink,text\n", TEXT) == [("a",), ("text",)]


def test_fasttext_needs_one_label_or_a_task_that_reads_none():
    content = "__label__x one\n__label__x __label__y two\n"
    assert "a.txt:2: the line has 2 labels" in refusal("a.txt", content, LABELLED)
    assert read("a.txt", content, TEXT) == [("one",), ("two",)]
    assert "a.txt:1: the line has 0 labels" in refusal("a.txt", f"bare\n{content}", LABELLED)
    assert read("a.tsv", "one\t__label__x\n", LABELLED) == [("one", "__label__x")]


@pytest.mark.parametrize("format", ["auto", "text"])
@pytest.mark.parametrize(
    "page",
    [
        b"<!DOCTYPE html>\n<html><body>Sign in</body></html>",
        b"\xef\xbb\xbf\n<!-- portal -->\n<HTML lang=fr>Acc\xe8s",
        b'<?xml version="1.0"?>\n<Error><Code>AccessDenied</Code></Error>',
    ],
)
def test_a_web_page_is_no_corpus(page, format):
    assert "corpus.txt is a web page" in refusal("corpus.txt", page, TEXT, format=format)


def test_markup_may_be_the_data():
    page = "<html><body>A page</body></html>"
    assert read("a.html", page, TEXT) == [(page,)]
    assert read("pages.txt", f"{page}\n{page}\n", TEXT) == [(page,)] * 2
    assert read("wiki.txt", '<doc id="1">\n', TEXT) == [('<doc id="1">',)]


@pytest.mark.parametrize(
    ("name", "content", "schema", "harmful"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": "b\n', TEXT, "data.format"),
        ("a.json", '[{"text": "a"}, {text: "b"}]', TEXT, "data.format"),
        ("a.csv", "id,note\n1,a\n2,b\n", TEXT, ".txt"),
        ("a.txt", "Well, yes.\nNo.\n", PAIR, "data.format"),
        ("a.txt", "caf\u00e9\n".encode() + b"cut \xc3\n", TEXT, "data.encoding"),
        ("a.txt", bytes(4096), TEXT, "data.encoding"),
        ("a.txt", "some text\n".encode("utf-16be"), TEXT, "utf-16le"),
        ("a.png", b"\x89PNG\r\n\x1a\n", TEXT, "data.encoding"),
    ],
)
def test_no_remedy_is_offered_that_would_misread_the_file(name, content, schema, harmful):
    assert harmful not in refusal(name, content, schema).replace(name, "")


@pytest.mark.parametrize(
    ("content", "options", "clue"),
    [
        ("caf\u00e9\tb\n", {"encoding": "windows-1252"}, "is UTF-8"),
        ("a\tb\nc\td\n", {"encoding": "utf-16le"}, "is UTF-8"),
        ("source\ttarget\na\tb\n", {"header": False}, "names the columns"),
    ],
)
def test_a_remedy_for_one_file_does_not_misread_another(content, options, clue):
    assert clue in refusal("a.tsv", content, **options)


def test_plain_text_cannot_fill_two_columns():
    assert "source and target" in refusal("a.txt", TSV, format="text")


def test_archives_are_not_taken_for_text():
    Path("a.txt").write_text("a line\n" * 10_000)
    with tarfile.open("a.tgz", "w:gz") as tar, zipfile.ZipFile("a.xlsx", "w") as workbook:
        tar.add("a.txt")
        workbook.write("a.txt")
    assert "tar archive" in refusal("a.tgz", None, TEXT)
    assert "workbook" in refusal("a.xlsx", None, TEXT)


@pytest.mark.parametrize(
    ("format", "content"),
    [("text", "a\n" + "x" * 3000), ("paragraph", "\n" + "x\n" * 1500), ("json", '[\n"' + "x" * 5000 + '"]')],
    ids=["text", "paragraph", "json"],
)
def test_a_record_over_the_limit(monkeypatch, format, content):
    monkeypatch.setattr(stream, "CHUNK_BYTES", 100)
    monkeypatch.setattr(stream, "MAX_RECORD_CHARACTERS", 1000)
    assert "a:2: the record is over the limit of 1,000" in refusal("a", content, TEXT, format=format)


def test_a_decompression_bomb():
    assert "unpacks to over 500 times" in refusal("a.bz2", bz2.compress(b"x" * 2**20) * 1000, TEXT)


def test_text_formats_need_no_heavy_library():
    Path("a.csv").write_text("text\na\n")
    script = """
import sys
from accel_train.config.settings import ReadingSettings
from accel_train.data.reading.reader import read_records
from accel_train.data.reading.sources import find_source
from accel_train.data.records import Column
source = find_source("a.csv", "data.train")
list(read_records(source, (Column("text"),), ReadingSettings(), print))
print({"torch", "datasets", "pyarrow"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def texts(exclude=""):
    awkward = st.sampled_from([each for each in '"\\,;\t\n\r []{}a\u2028\x85é😀' if each not in exclude])
    any_other = st.characters(codec="utf-8", exclude_characters=exclude + "\0\ufeff")
    return st.text(awkward | any_other, max_size=12).filter(str.strip)


def pairs(exclude=""):
    return st.lists(st.tuples(texts(exclude), texts(exclude)), min_size=1, max_size=12)


quick = settings(
    max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
encodings = st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])


class TestWrittenThenRead:
    @pytest.fixture(autouse=True)
    def small_chunks(self, monkeypatch):
        """So that characters, lines and records are cut in every way."""
        monkeypatch.setattr(stream, "CHUNK_BYTES", 61)

    @quick
    @given(pairs(), st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), encodings)
    def test_csv(self, rows, separator, quoting, encoding):
        content = as_csv([("source", "target"), ("a", "b"), ("c", "d"), *rows], delimiter=separator, quoting=quoting)
        assert read("a", content.encode(encoding), format="csv")[2:] == rows

    @quick
    @given(pairs("\t\r\n"), st.sampled_from(["\n", "\r\n"]), encodings)
    def test_tsv(self, rows, newline, encoding):
        content = "".join("\t".join(row) + newline for row in rows)
        assert read("a", content.encode(encoding), format="tsv", header=False) == rows

    @quick
    @given(pairs(), st.booleans(), encodings)
    def test_json_lines(self, rows, escaped, encoding):
        assert read("a.jsonl", as_jsonl(as_objects(rows), ensure_ascii=escaped).encode(encoding)) == rows

    @quick
    @given(pairs(), st.booleans(), st.sampled_from([None, 2]))
    def test_json_array_and_its_line_numbers(self, rows, escaped, indent):
        objects = [{"seen": False, "score": -1.5e-7, **each} for each in as_objects(rows)]
        found = records("a.json", json.dumps(objects, ensure_ascii=escaped, indent=indent))
        assert [record.values for record in found] == as_objects(rows)
        assert [record.place for record in found] == [f"a.json:{2 + 6 * n if indent else 1}" for n in range(len(rows))]

    @quick
    @given(st.lists(st.lists(texts("\r\n"), min_size=1, max_size=3), min_size=1, max_size=4), encodings)
    def test_paragraphs_and_whole_files(self, paragraphs, encoding):
        joined = ["\n".join(lines) for lines in paragraphs]
        content = "\n\n".join(joined)
        assert read("a", content.encode(encoding), TEXT, format="paragraph") == [(each,) for each in joined]
        assert read("a", content.encode(encoding), TEXT, format="file") == [(content,)]

    @quick
    @given(st.lists(texts() | st.sampled_from(["&amp;", "<&lt;>", "a & b"]), min_size=1, max_size=6))
    def test_x_archive(self, tweets):
        entries = [{"tweet": {"full_text": html.escape(tweet, quote=False)}} for tweet in tweets]
        archive = "window.YTD.tweets.part0 = " + json.dumps(entries, indent=2)
        assert read("tweets.js", archive, TEXT) == [(tweet,) for tweet in tweets]

    @quick
    @given(pairs(), st.sampled_from(["parquet", "new_file", "new_stream"]))
    def test_parquet_and_arrow(self, rows, kind):
        write_table("shard", as_objects(rows), kind)
        assert read("shard", None) == rows

    @quick
    @given(pairs(), st.sampled_from(["gz", "bz2", "xz", "zst"]), encodings)
    def test_compressed(self, rows, packing, encoding):
        with xopen(f"a.{packing}", "wb", compresslevel=1, threads=0) as file:
            file.write(as_jsonl(as_objects(rows), ensure_ascii=False).encode(encoding))
        assert read("a.jsonl", Path(f"a.{packing}").read_bytes()) == rows

    @quick
    @given(st.lists(st.tuples(*[st.lists(st.integers(0, 2**20), max_size=5)] * 2), min_size=1, max_size=5))
    def test_token_ids(self, rows):
        assert read("a.jsonl", as_jsonl(as_objects(rows))) == rows

    @quick
    @given(st.lists(texts("\r\n"), min_size=1), st.sampled_from(["\n", "\r\n"]), encodings)
    def test_plain_text(self, lines, newline, encoding):
        assert read("a.txt", newline.join(lines).encode(encoding), TEXT) == [(line,) for line in lines]


def test_files_that_name_a_column_differently_take_a_list_of_names():
    files = {"a.jsonl": '{"note": "one"}', "b.csv": "id,Post\n1,two", "c.jsonl": '{"note,post": "three", "note": "x"}'}
    found = [records(name, content, TEXT, text_field="note,post")[0].values["text"] for name, content in files.items()]
    assert found == ["one", "two", "three"]

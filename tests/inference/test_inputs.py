import os
from types import SimpleNamespace

import pytest
from support import cli, json_lines, refusal, words, write_lines
from transformers import AutoConfig, AutoTokenizer

from accel_train.config.resolving import resolve
from accel_train.data.reading.sources import find_source
from accel_train.errors import UserError
from accel_train.inference.generate import read_inputs
from accel_train.registry import TASKS


@pytest.fixture(scope="module")
def t5(tiny):
    return SimpleNamespace(
        tokenizer=AutoTokenizer.from_pretrained(tiny("t5")), config=AutoConfig.from_pretrained(tiny("t5"))
    )


@pytest.fixture
def read(t5):
    def sources(name, rows, saved=None, **typed):
        typed = {f"data.{key}": value for key, value in typed.items()}
        settings = resolve(["recipe=seq2seq", *words((saved or {}) | typed)], demo_by_default=False).settings
        task = TASKS["seq2seq"](settings, t5.tokenizer, t5.config)
        records = read_inputs(find_source(write_lines(name, rows), "--input"), task, frozenset(typed))
        assert all(list(record.values) == ["source"] for record in records)
        return [record.values["source"] for record in records]

    return sources


def test_generate_stops_at_a_bad_row_rather_than_feed_in_the_targets(trained):
    write_lines("pairs.txt", ["one\tuno", "two\tdos", "three tres", "four\tcuatro"])
    assert "pairs.txt:3: expected 2 cells" in refusal("generate", trained("t5").folder, "--input", "pairs.txt")


def test_a_chat_model_is_not_shown_the_responses_either(trained):
    write_lines("pairs.txt", ["one\tuno", "two\tdos"])
    write_lines("bare.txt", ["one", "two"])
    for file in ("pairs.txt", "bare.txt"):
        printed = cli("generate", trained("chat").folder, "--json", "--input", file, "generation.max_new_tokens=1")
        assert [row["input"] for row in json_lines(printed.stdout)] == ["one", "two"]


@pytest.mark.parametrize("name", ["pairs.txt", "pairs.tsv"])
@pytest.mark.parametrize(
    ("rows", "line"),
    [
        (["a\tx", "b", "c\tz"], 2),
        (["a", "b\ty", "c\tz"], 1),
        (["a\tx", "b\ty\ty", "c\tz"], 2),
        (["source\ttarget", "a\tx", "b"], 3),
        (["1\ta\tx", "2\tb\ty"], 1),
        (['"a"\tx', "b\ty"], 1),
    ],
)
def test_a_table_with_a_fault_is_never_read_as_lines(read, name, rows, line):
    with pytest.raises(UserError, match=f"^{name}:{line}: "):
        read(name, rows)


def test_a_fault_is_named_under_the_columns_that_training_used(read):
    saved = {"data.format": "csv", "data.source_field": "q", "data.target_field": "a", "data.on_bad_record": "skip"}
    with pytest.raises(UserError, match=r"^pairs.txt:3: expected 2 cells"):
        read("pairs.txt", ["q,a", "one,uno", "two,dos,dos"], saved)


def test_the_remedies_that_are_offered_work(read, capsys):
    rows = ["a\tx", "b", "c\tz"]
    assert read("pairs.txt", rows, format="text") == rows
    assert read("pairs.txt", rows, on_bad_record="skip") == ["a", "c"]
    assert "Skipped pairs.txt:2" in capsys.readouterr().err


def test_named_columns_need_no_references(read):
    rows = [{"source": "a\tb", "target": "x"}, {"source": "c"}]
    assert read("some.jsonl", rows) == ["a\tb", "c"]
    assert read("none.jsonl", [{"source": "a\tb"}]) == ["a\tb"]
    assert read("none.csv", ["id,source", "1,a"]) == ["a"]


def test_a_prompt_that_is_not_utf8_is_refused(trained):
    prompts = ["--prompt", "fine", "--prompt", os.fsdecode(b"caf\xe9")]
    assert "--prompt 2 is not UTF-8 text" in refusal("generate", trained("chat").folder, *prompts)

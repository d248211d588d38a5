"""Tagging: its formats, its windows, and its entities."""

import datasets
import numpy as np
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import ADAM, assert_trains_as_plain_pytorch, cli, json_lines, one_epoch, refusal, train, write_lines

from accel_train.data.ragged import span_indices
from accel_train.data.tags import entities_of
from accel_train.data.windows import Windows

WORDS = [["Ann", "is", "in", "New", "York", "."], ["#", "one"]]
TAGS = [["B-PER", "O", "O", "B-LOC", "I-LOC", "O"], ["O", "O"]]
PAIRS = [list(zip(*each, strict=True)) for each in zip(WORDS, TAGS, strict=True)]


def conll(form, opening=(), end=""):
    rows = ([*(form.format(*pair, number=at, index=at - 1) for at, pair in enumerate(each, 1)), end] for each in PAIRS)
    return [*opening, *(row for each in rows for row in each)]


FILES = {
    "tabs.conll": conll("{}\t{}", end="\t"),
    "2003.txt": conll("{} NN B-NP {}\r", ["-DOCSTART- -X- -X- O", ""]),
    "header.tsv": conll("{}\t{}", ["Word\tTag"]),
    "numbered.iob2": conll("{number}\t{}\t{}\t-\t-", ["# sent_id = 1", "# text = Ann is in New York."]),
    "from_zero.conll": conll("{index}\t{}\t{}"),
    "tag_first.bio": conll("{1}\t{0}", ["# id=7"]),
    "words.csv": conll("{},{}", ["word,tag"], end=","),
    "kaggle.csv": [
        "Sentence #,Word,Tag",
        *(f"{'' if at else n + 1},{word},{tag}" for n, each in enumerate(PAIRS) for at, (word, tag) in enumerate(each)),
    ],
    "lists.jsonl": [{"tokens": words, "ner_tags": tags} for words, tags in zip(WORDS, TAGS, strict=True)],
    "spaced.tsv": [
        "text\ttags",
        *(f"{' '.join(words)}\t{' '.join(tags)}" for words, tags in zip(WORDS, TAGS, strict=True)),
    ],
    "pandas.csv": ["tokens,tags", *(f'"{words}","{np.array(tags)}"' for words, tags in zip(WORDS, TAGS, strict=True))],
    "spans.jsonl": [
        {"text": "Ann is in New York.", "entities": [{"start": 9, "end": 18, "label": "LOC"}, [0, 3, "PER"]]},
        {"text": "# one", "entities": []},
    ],
}


def with_file(job, name, rows):
    return job("tags") | {"data.train": write_lines(name, rows), "data.max_length": 64}


@pytest.mark.parametrize("name", FILES)
def test_each_format_tags_the_first_token_of_each_word(job, name):
    settings = with_file(job, name, FILES[name])
    tokenizer, tags = (
        transformers.AutoTokenizer.from_pretrained(settings["model.name"]),
        ["O", "B-LOC", "I-LOC", "B-PER"],
    )
    for example, words, own in zip(one_epoch(settings), WORDS, TAGS, strict=True):
        encoded = tokenizer(words, is_split_into_words=True)
        firsts = {encoded.word_to_tokens(word).start: tags.index(tag) for word, tag in enumerate(own)}
        assert example == {
            "input_ids": encoded.input_ids,
            "labels": [firsts.get(at, -100) for at in range(len(encoded.input_ids))],
        }


def test_numbers_take_their_names_from_the_file_or_from_the_settings(job):
    names = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    columns = {"tokens": WORDS, "ner_tags": [[names.index(tag) for tag in each] for each in TAGS]}
    features = {
        "tokens": datasets.List(datasets.Value("string")),
        "ner_tags": datasets.List(datasets.ClassLabel(names=names)),
    }
    datasets.Dataset.from_dict(columns, datasets.Features(features)).to_parquet("a.parquet")
    bare = with_file(job, "a.jsonl", datasets.Dataset.from_dict(columns).to_list())
    assert "name them in order with task.labels" in cli("prepare", **bare).stderr
    for settings in (bare | {"task.labels": ",".join(names)}, bare | {"data.train": "a.parquet"}):
        assert ", ".join(names) in cli("prepare", **settings).stderr
        assert [each for each in one_epoch(settings)[0]["labels"] if each >= 0] == columns["ner_tags"][0]


@given(st.lists(st.integers(1, 200), min_size=1, max_size=5), st.integers(1, 40))
def test_windows_label_each_token_once(lengths, room):
    windows = Windows.over(np.array(lengths), room)
    places = span_indices(np.cumsum([0, *lengths])[windows.texts] + windows.starts, windows.lengths)
    assert places[windows.is_labelled].tolist() == list(range(sum(lengths)))
    assert 0 < windows.lengths.min() <= windows.lengths.max() <= room


@pytest.mark.parametrize(
    ("tags", "expected"),
    [
        ("B-a I-a B-a O I-a I-b", [(0, 2, "a"), (2, 3, "a"), (4, 5, "a"), (5, 6, "b")]),
        ("S-a I-a E-a E-a B-a-b E-a-b", [(0, 1, "a"), (1, 3, "a"), (3, 4, "a"), (4, 6, "a-b")]),
        ("NOUN NOUN", [(0, 1, "NOUN"), (1, 2, "NOUN")]),
    ],
)
def test_entities_are_read_as_conlleval_reads_them(tags, expected):
    assert entities_of(tags.split()) == expected


def test_spellings_of_a_tag_are_one_and_tags_draw_no_warning(job):
    said = cli("prepare", **with_file(job, "a.conll", ["a B-PER", "b B-PER", "c i_per", "d o"])).stderr
    assert "O, B-PER, I-PER\n" in said
    assert "cannot give back" not in said


def test_it_trains_as_plain_pytorch(job):
    settings = with_file(job, "a.conll", FILES["tabs.conll"] * 12) | {
        "data.max_length": 10,
        "train.micro_batch_size": 3,
    }
    assert_trains_as_plain_pytorch(train("run", settings), settings)


@pytest.mark.slow
def test_a_long_text_keeps_every_entity_and_is_scored_by_entities(job):
    rows = [{"tokens": ["Ann", "is", "in", "New", "York", "."] * 6, "tags": TAGS[0] * 6}]
    settings = with_file(job, "a.jsonl", rows) | ADAM | {"data.max_length": 26, "optimizer.lr": 0.01, "train.steps": 60}
    wrong = write_lines("b.jsonl", [{"tokens": rows[0]["tokens"], "tags": ["O", "B-PER", *rows[0]["tags"][2:]]}])
    run = train("run", settings | {"data.validation": wrong, "eval.generate_examples": 10})
    scores = {name: run.values(f"eval/{name}")[-1] for name in ("f1", "class/PER/recall", "class/LOC/precision")}
    assert scores == pytest.approx({"f1": 11 / 12, "class/PER/recall": 5 / 6, "class/LOC/precision": 1})

    text = " ".join(["Ann is in New York."] * 6)
    [row] = json_lines(cli("generate", run.folder, "--prompt", text, "--json").stdout)
    assert [text[each["start"] : each["end"]] for each in row["entities"]] == ["Ann", "New York"] * 6
    assert row["output"].startswith("[Ann](PER) is in [New York](LOC). ")
    tagger = transformers.pipeline("token-classification", str(run.model), aggregation_strategy="first")
    assert [each["entity_group"] for each in tagger("Ann is in New York.")] == ["PER", "LOC"]


@pytest.mark.parametrize(
    ("name", "rows", "words"),
    [
        ("a.jsonl", [FILES["lists.jsonl"][0], {"tokens": ["a", "b"], "ner_tags": ["O"]}], "2 words and 1 tags"),
        ("a.conll", ["", "Token\tNE", "", "a\tB-X"], "'NE' is no tag like the others"),
        ("a.csv", ["text,tags", "a b,", "c d,O B-X"], "is not a list of tags"),
        ("a.conll", ["a\tO", "b", "c\tO"], "has 1 of the file's 2 columns"),
        ("a.jsonl", [FILES["spans.jsonl"][0], {"text": "a", "entities": [[0, 5, "X"]]}], "marks nothing"),
        ("a.jsonl", [FILES["spans.jsonl"][0], {"text": "a b", "entities": [[0, 3, "X"], [2, 3, "Y"]]}], "overlap"),
    ],
)
def test_a_bad_record_is_refused_at_its_line(job, name, rows, words):
    message = " ".join(refusal("prepare", **with_file(job, name, rows)).split())
    assert f"{name}:2" in message
    assert words in message

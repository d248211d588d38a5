"""The package in examples/tagging, installed as a user would."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from support import (
    Run,
    assert_same_run,
    assert_same_update,
    assert_trains_as_plain_pytorch,
    cli,
    json_lines,
    launch,
    one_epoch,
    refusal,
    roughened,
    train,
    write_lines,
)

from accel_train.config.plugins import import_installed
from accel_train.data.reading import digests, stores
from accel_train.metrics.scorers import load_metric

EXAMPLE = Path(__file__).parents[2] / "examples" / "tagging"
SOURCE = EXAMPLE / "accel_train_tagging" / "__init__.py"
ROWS = json_lines(SOURCE.with_name("sample.jsonl").read_text())[:30]
TAGS = ["B-LOC", "B-ORG", "B-PER", "I-LOC", "I-ORG", "I-PER", "O"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir"]
    subprocess.run([*pip, "--quiet", "--target", folder, EXAMPLE], check=True)
    return folder


@pytest.fixture
def installed(site, forget_plugins):
    sys.path.append(str(site))


@pytest.fixture
def tagging(job, tiny, tmp_path):
    """tagging(kind): the settings of `job`, on a model that already has its head, as plain PyTorch needs."""

    def settings(kind="bert"):
        labels = {"id2label": dict(enumerate(TAGS)), "classifier_dropout": 0}
        torch.manual_seed(0)
        model = transformers.AutoModelForTokenClassification.from_pretrained(tiny(kind), **labels)
        roughened(model).save_pretrained(tmp_path / kind)
        transformers.AutoTokenizer.from_pretrained(tiny(kind)).save_pretrained(tmp_path / kind)
        data = write_lines(tmp_path / "tags.jsonl", ROWS)
        return job("bert") | {"recipe": "token_classification", "model.name": tmp_path / kind, "data.train": data}

    return settings


def test_it_is_short_and_uses_only_the_public_api():
    lines = SOURCE.read_text().splitlines()
    assert len(lines) < 80
    assert {line.split()[1] for line in lines if "accel_train" in line} == {"accel_train", "accel_train.plugin"}


def test_its_recipe_is_listed_without_torch(site):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])}
    command = [sys.executable, "-X", "importtime", "-m", "accel_train", "recipes"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "token_classification Tag each word" in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


@pytest.mark.parametrize("kind", ["bert", "roberta"])
def test_examples_are_those_of_the_tokenizers_own_alignment(installed, tagging, kind):
    settings = tagging(kind) | {"data.max_length": 20}
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model.name"], add_prefix_space=True)
    for row, example in zip(ROWS, one_epoch(settings), strict=True):
        encoded = tokenizer(row["tokens"].split(), is_split_into_words=True, truncation=True, max_length=20)
        words, tags = encoded.word_ids(), row["tags"].split()
        labels = [-100 if word in (None, words[at - 1]) else TAGS.index(tags[word]) for at, word in enumerate(words)]
        assert example == {"input_ids": encoded["input_ids"], "labels": labels}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "fast_path"), [("bert", True), ("roberta", True), ("bert", False)])
def test_it_trains_as_plain_pytorch(installed, tagging, kind, fast_path):
    settings = tagging(kind) | {"train.fast_path": fast_path, "train.micro_batch_size": 3}
    assert_trains_as_plain_pytorch(train("run", settings), settings)


@pytest.mark.slow
def test_it_resumes_and_tags_as_the_stock_model_does(installed, tagging):
    settings = tagging()
    train("run", settings | {"train.stop_after": 1})
    run = train("run", settings)
    assert_same_run(run, train("unbroken", settings))

    text = "Maria flew to New Delhi"
    encoded = transformers.AutoTokenizer.from_pretrained(run.model)(text, return_tensors="pt")
    guesses = transformers.AutoModelForTokenClassification.from_pretrained(run.model)(**encoded).logits[0].argmax(1)
    expected = [TAGS[guesses[encoded.word_to_tokens(word).start]] for word in range(5)]
    said = cli("generate", run.folder, "--prompt", "", "--prompt", text, "--prompt", "a " * 40)
    empty, tags, cut = (line.split() for line in said.stdout.splitlines())
    assert (empty, tags, len(cut)) == ([], expected, 30)
    assert "1 of 3 inputs are longer" in said.stderr
    assert cli("generate", run.folder, "--prompt", "").stdout == "\n"
    for file, rows in [("a.txt", [text, 'So, "no']), ("a.jsonl", [{"tokens": text.split()}])]:
        lines = cli("generate", run.folder, "--input", write_lines(file, rows)).stdout.splitlines()
        assert (lines[0].split(), len(lines)) == (expected, len(rows))


def test_lists_read_as_texts_do_and_mistakes_have_their_place(installed, tagging):
    settings = tagging()
    lists = [{"tokens": row["tokens"].split(), "ner_tags": row["tags"].split()} for row in ROWS]
    assert one_epoch(settings | {"data.train": write_lines("lists.jsonl", lists)}) == one_epoch(settings)
    assert f"→{ROWS[0]['tags'].split()[0]}" in cli("preview", **settings | {"data.shuffle": False}).stdout
    for tags, clue in [(["O"], "there are 2 words and 1 tags"), (7, "7 is not a list")]:
        file = write_lines("bad.jsonl", [*lists, {"tokens": ["a", "b"], "ner_tags": tags}])
        assert f"bad.jsonl:31: {clue}" in refusal("preview", **settings | {"data.train": file})


def test_an_edited_task_is_not_given_the_old_tokens(tagging, forget_plugins):
    shutil.copytree(SOURCE.parent, "code")
    settings, examples = tagging() | {"plugins": "code/mine.py"}, []
    for word in ("word", "word[::-1]"):
        Path("code/mine.py").write_text(SOURCE.read_text().replace("{word}", f"{{{word}}}"))
        examples.append(one_epoch(settings))
        forget_plugins()
    assert examples[0] != examples[1]


def test_an_edited_parser_is_not_given_the_old_held_out_records(tagging, forget_plugins):
    shutil.copytree(SOURCE.parent, "code")
    settings, kept = tagging() | {"plugins": "code/mine.py", "data.validation_fraction": 0.3}, []
    for test in ("not items", "not items or len(items) % 2"):
        Path("code/mine.py").write_text(SOURCE.read_text().replace("not items", test))
        kept.append(cli("records", "data.on_bad_record=skip", **settings).stdout.splitlines())
        forget_plugins()
    assert kept[1] == [line for line in kept[0] if len(json.loads(line)["text"].split()) % 2 == 0] != kept[0]


def test_a_warm_start_opens_no_source(installed, tagging, monkeypatch):
    monkeypatch.setattr(digests, "SETTLING_SECONDS", -1)
    settings = tagging()
    cold = cli("preview", **settings).stdout
    monkeypatch.setattr(stores.File, "open", lambda file: pytest.fail(f"{file.name} was opened"))
    assert cli("preview", **settings).stdout == cold


def test_an_entity_counts_only_if_it_is_whole(installed):
    import_installed()
    outputs, references = ["B-PER O B-LOC", "O B-ORG I-ORG"], ["B-PER I-PER B-LOC", "B-LOC B-ORG I-ORG"]
    assert load_metric("entity_f1")(outputs, references) == {"entity_f1": 2 * 2 / (3 + 4)}


@pytest.mark.slow
def test_its_demo_learns(installed):
    run = train("run", {"recipe": "token_classification"})
    assert run.facts["fast_path"]
    assert run.values("eval/entity_f1")[-1] > 0.8
    assert json.loads((run.model / "config.json").read_text())["id2label"]["0"] == "B-LOC"


@pytest.mark.launch
def test_as_a_file_it_resumes_on_two_processes(tagging):
    """The file has a library's name, and options of its own, which the ranks send each other."""
    shutil.copytree(SOURCE.parent, "code")
    options = "\nclass Options(plugin.TaskOptions):\n    idle: int = 0\nTagging.Options = Options\n"
    Path("code/tokenize.py").write_text(SOURCE.read_text() + options)
    settings = tagging() | {"plugins": "code/tokenize.py", "task.idle": 1}
    start = train("run", settings | {"train.stop_after": 1})
    launch({"run": settings}, "fsdp2")
    assert (start.facts["status"], start.facts["world_size"]) == ("finished", 2)
    before = transformers.AutoModelForTokenClassification.from_pretrained(settings["model.name"]).state_dict()
    assert_same_update(Run("run").weights(), train("alone", settings).weights(), before)

import json
from pathlib import Path

import pytest
from sklearn.metrics import accuracy_score, f1_score
from support import cli, json_lines, load, one_epoch, refusal, train, write_lines
from transformers import AutoConfig, AutoTokenizer, pipeline


@pytest.mark.quick
@pytest.mark.parametrize("length", [10, 11])
def test_pairs_are_framed_and_cut_as_the_tokenizer_does(job, length):
    sizes = [(2, 2), (1, 20), (20, 1), (20, 20), (6, 5), (5, 6)]
    rows = [{"premise": "the " * a, "hypothesis": "a " * b, "label": [10, 9][a % 2]} for a, b in sizes]
    settings = job("labels") | {"data.train": write_lines("pairs.jsonl", rows), "data.max_length": length}
    tokenizer = AutoTokenizer.from_pretrained(settings["model.name"])
    for example, row in zip(one_epoch(settings), rows, strict=True):
        expected = tokenizer(row["premise"], row["hypothesis"], truncation=True, max_length=length)
        assert (example["input_ids"], example["token_type_ids"]) == (expected.input_ids, expected.token_type_ids)
        assert example["labels"] == row["label"] - 9  # numbers sort as numbers


@pytest.mark.parametrize("kind", ["bert", "gpt2"])
def test_named_labels_are_learned_scored_and_saved(job, tiny, sample, kind):
    def rows(texts):
        return [
            {"text": text[:60], "label": "A-I" if text < "J" else "The" if text[:3] == "The" else "other"}
            for text in texts
        ]

    texts = sample("prose.txt", 160)
    settings = job("labels") | {"model.name": tiny(kind), "data.train": write_lines("a.jsonl", rows(texts[:100]))}
    settings |= {"data.validation": write_lines("b.jsonl", rows(texts[100:])), "data.max_length": 64}
    run = train("run", settings | {"optimizer.name": "adamw", "optimizer.lr": 0.005, "train.steps": 45})
    assert load(run.model).config.id2label == {0: "A-I", 1: "The", 2: "other"}

    metrics = json.loads(cli("eval", run.folder, "--predictions", "out.jsonl").stdout)
    written = json_lines(Path("out.jsonl").read_text())
    outputs, references = [row["output"] for row in written], [row["label"] for row in rows(texts[100:])]
    classify = pipeline("text-classification", str(run.model))
    assert outputs == [each["label"] for each in classify([row["input"] for row in written])]
    assert len(set(outputs)) > 1
    assert metrics["eval/accuracy"] == run.values("eval/accuracy")[-1] == accuracy_score(references, outputs)
    assert metrics["eval/f1_macro"] == pytest.approx(f1_score(references, outputs, average="macro"))


def test_a_label_that_training_never_saw_is_refused_at_its_line(job):
    validation = write_lines("b.jsonl", [{"text": "a", "label": 0}, {"text": "b", "label": 2}])
    assert "b.jsonl:2: the label '2'" in refusal("train", **job("labels"), **{"data.validation": validation})
    said = cli("prepare", "data.on_bad_record=skip", **job("labels"), **{"data.validation": validation}).stderr
    assert "40 train, 1 validation" in said
    assert "b.jsonl:2: the label '2'" in said


def test_one_label_is_refused(job):
    only = write_lines("a.jsonl", [{"text": "a", "label": 0}])
    assert "1 distinct labels" in refusal("train", **job("labels") | {"data.train": only})


def test_a_decoder_whose_config_names_no_padding_gets_the_tokenizers(job, tiny):
    settings = job("labels") | {"model.name": tiny("llama"), "tokenizer.name": tiny("bert"), "train.fast_path": True}
    assert load(train("run", settings).model).config.pad_token_id == 0


def test_a_rare_label_may_be_held_out(job):
    rows = [{"text": f"text {number}", "label": number} for number in range(30)]
    run = train("run", job("labels") | {"data.train": write_lines("a.jsonl", rows), "data.validation_fraction": 0.3})
    assert run.facts["validation_records"] > 0
    assert AutoConfig.from_pretrained(run.model).num_labels == 30

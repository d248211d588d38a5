import json
from pathlib import Path

import datasets
import pytest
import torch
from support import cli, json_lines, load, one_epoch, refusal, roughened, train, write_lines
from transformers import AutoConfig, AutoTokenizer, BertForSequenceClassification, pipeline

from accel_train.metrics.scorers import accuracy, f1_macro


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
    assert metrics["eval/accuracy"] == run.values("eval/accuracy")[-1] == accuracy(outputs, references)
    assert metrics["eval/f1_macro"] == pytest.approx(f1_macro(outputs, references))


def test_a_label_that_training_never_saw_is_refused_at_its_line(job):
    validation = write_lines("b.jsonl", [{"text": "a", "label": 0}, {"text": "b", "label": 2}])
    assert "b.jsonl:2: the label '2'" in refusal("train", **job("labels"), **{"data.validation": validation})
    said = cli("prepare", "data.on_bad_record=skip", **job("labels"), **{"data.validation": validation}).stderr
    assert "40 train, 1 validation" in said
    assert "b.jsonl:2: the label '2'" in said


def test_one_label_is_refused(job):
    only = write_lines("a.jsonl", [{"text": "a", "label": 0}])
    assert "1 distinct label," in refusal("train", **job("labels") | {"data.train": only})


def test_a_decoder_whose_config_names_no_padding_gets_the_tokenizers(job, tiny):
    settings = job("labels") | {"model.name": tiny("llama"), "tokenizer.name": tiny("bert"), "train.fast_path": True}
    assert load(train("run", settings).model).config.pad_token_id == 0


def test_a_rare_label_may_be_held_out(job):
    rows = [{"text": f"text {number}", "label": number % 20} for number in range(30)]
    run = train("run", job("labels") | {"data.train": write_lines("a.jsonl", rows), "data.validation_fraction": 0.3})
    assert run.facts["validation_records"] > 0
    assert AutoConfig.from_pretrained(run.model).num_labels == 20


def labelled(job, labels, name="a.csv"):
    rows = [f'"Remark {number}.","{label}"' for number, label in enumerate(labels)]
    return job("labels") | {"data.train": write_lines(name, ["text,label", *rows])}


def classes(settings):
    """The plan's line of classes, and the class of each example."""
    plan = cli("prepare", **settings).stderr
    return plan.partition("classes")[2].partition("\n")[0].strip(), [each["labels"] for each in one_epoch(settings)]


def head(tiny, names, **config):
    config = AutoConfig.from_pretrained(tiny("classifier"), id2label=dict(enumerate(names)), **config)
    torch.manual_seed(0)
    model = roughened(BertForSequenceClassification(config)).eval()
    model.save_pretrained("base")
    AutoTokenizer.from_pretrained(tiny("classifier")).save_pretrained("base")
    return model


def test_one_name_in_two_cases_is_one_class_and_the_plan_counts_it(job):
    settings = labelled(job, ["Spam", "ham", "spam", "spam", "HAM", "ham"])
    assert classes(settings) == ("ham = HAM (3), spam = Spam (3)", [1, 0, 1, 1, 0, 0])
    assert classes(settings | {"task.labels": "spam,Spam,ham"}) == (
        "spam (2), Spam (1), ham = HAM (3)",
        [1, 2, 0, 0, 2, 2],
    )


def test_the_advice_on_a_doubtful_label_works_either_way(job):
    settings = labelled(job, [0, 1, -1, 1])
    said = refusal("prepare", **settings)
    assert "a.csv:4: the label '-1' may be a class" in said
    assert "task.labels=0,1 data.on_bad_record=skip" in said
    assert "task.labels=-1,0,1." in said
    assert classes(settings | {"task.labels": "0,1", "data.on_bad_record": "skip"}) == ("0 (1), 1 (2)", [0, 1, 1])
    assert classes(settings | {"task.labels": "-1,0,1"}) == ("-1 (1), 0 (1), 1 (2)", [1, 2, 0, 2])


def test_records_with_no_label_are_skipped_on_request(job):
    settings = labelled(job, ["yes", "NA", "no", "no"]) | {"data.on_bad_record": "skip"}
    assert classes(settings) == ("no (2), yes (1)", [1, 0, 0])


def test_saved_names_are_used_in_their_order_and_in_other_files(job):
    def saved(path, names, labels):
        features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)})
        datasets.Dataset.from_dict({"text": ["a"] * len(labels), "label": labels}, features).to_parquet(path)
        return path

    run = train("run", job("labels") | {"data.train": saved("a.parquet", ["sport", "arts"], [1, 0, 1])})
    assert load(run.model).config.id2label == {0: "sport", 1: "arts"}
    numbers = write_lines("b.jsonl", [{"text": "a", "label": 0}, {"text": "a", "label": "arts"}])
    for test in (numbers, saved("b.parquet", ["arts", "sport"], [1, 0])):
        cli("eval", run.folder, f"data.test={test}", "--predictions", f"{test}.out.jsonl")
        assert [row["reference"] for row in json_lines(Path(f"{test}.out.jsonl").read_text())] == ["sport", "arts"]
    gap = job("labels") | {"data.train": saved("c.parquet", ["sport", "arts", "news"], [2, 0])}
    assert classes(gap) == ("sport (1), arts (0), news (1)", [2, 0])


def test_the_words_of_a_label_are_not_offered_as_a_second_text(job):
    rows = [{"text": "a", "label": label, "label_text": f"It is number {label} of two"} for label in (0, 1)]
    assert classes(job("labels") | {"data.train": write_lines("a.jsonl", rows)}) == ("0 (1), 1 (1)", [0, 1])


def test_a_trained_head_keeps_the_rows_of_its_classes(job, tiny):
    base = head(tiny, ["YES", "MAYBE", "NO"])
    settings = labelled(job, ["no", "other", "yes"]) | {"model.name": "base", "optimizer.lr": 0}
    tuned = load(train("run", settings).model)
    assert tuned.config.id2label == {0: "yes", 1: "other", 2: "no"}
    assert tuned.classifier.weight.equal(base.classifier.weight)


def test_a_model_with_one_output_scores_texts_and_pairs(tiny):
    model, tokenizer = head(tiny, ["LABEL_0"]), AutoTokenizer.from_pretrained("base")
    inputs = [("the value", "a function of it"), ("one text alone",)]
    prompts = [word for each in inputs for word in ("--prompt", "\t".join(each))]
    scores = cli("generate", "base", "recipe=text_classification", *prompts).stdout.split()
    wanted = [model(**tokenizer(*each, return_tensors="pt")).logits.item() for each in inputs]
    assert list(map(float, scores)) == pytest.approx(wanted, abs=1e-4)
    test = write_lines("a.jsonl", [{"text": "one text alone", "label": 2}])
    metrics = json.loads(
        cli("eval", "base", "recipe=text_classification", f"data.test={test}", "train.precision=fp32").stdout
    )
    assert metrics["test/loss"] == pytest.approx((wanted[1] - 2) ** 2, rel=1e-4)


def test_a_model_of_several_labels_gives_all_that_apply(tiny):
    model = head(tiny, ["a", "b", "c"], problem_type="multi_label_classification")
    model.classifier.bias.data = torch.tensor([20.0, -20, 10])
    model.save_pretrained("base")
    assert cli("generate", "base", "recipe=text_classification", "--prompt", "text").stdout == "a, c\n"


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_second_column_of_text_is_read_or_waved_off_by_name(job, name):
    about = {"id": "7f-1", "date": "Monday, the first of May"}
    rows = [about | {"title": "Where is the room?", "text": "the", "label": label} for label in (0, 1)]
    datasets.Dataset.from_list(rows).to_parquet(name) if "parquet" in name else write_lines(name, rows)
    settings = job("labels") | {"data.train": name}
    said = refusal("prepare", **settings)
    assert "add data.text_field=title data.text_pair_field=text. To read 'text' alone, add data.text_field=text" in said
    assert len(one_epoch(settings | {"data.text_field": "text"})[0]["input_ids"]) == 3


def test_every_metric_is_taken_on_the_same_records(job):
    settings = job("labels") | {"eval.metrics": "exact_match", "eval.generate_examples": 1, "eval.max_examples": 30}
    run = train("run", settings | {"data.validation": job("labels", lines=60)["data.train"]})
    assert 0 < run.values("eval/exact_match")[-1] == pytest.approx(run.values("eval/accuracy")[-1])
    assert run.values("eval/generated_examples") == []


def test_a_mistyped_column_of_second_texts_is_refused(job):
    rows = [{"text": "a", "label": 0}, {"text": "a", "reply": "the", "label": 1}]
    settings = job("labels") | {"data.train": write_lines("a.jsonl", rows)}
    assert "names no column of data.train. Did you mean reply?" in refusal(
        "prepare", "data.text_pair_field=replys", **settings
    )
    assert one_epoch(settings | {"data.text_pair_field": "reply"})[1]["token_type_ids"] == [0, 0, 0, 1, 1]


def test_a_decoder_with_no_end_token_gets_a_pad_token(job, tiny):
    run = train("run", job("labels") | {"model.name": tiny("openai"), "train.steps": 1})
    tokenizer = AutoTokenizer.from_pretrained(run.model)
    assert tokenizer.convert_ids_to_tokens(load(run.model).config.pad_token_id) == tokenizer.pad_token == "<pad>"

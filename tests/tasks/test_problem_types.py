"""Regression, several labels and class weights, and the metrics of each."""

import json
import re
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from support import (
    assert_trains_as_plain_pytorch,
    cli,
    json_lines,
    label_logits,
    load,
    one_epoch,
    refusal,
    train,
    write_lines,
)
from torch.nn import functional as F

from accel_train.metrics.ranking import auc, correlations, retrieval_scores

NAMES = ["five", "three", "two"]
LISTS = [[name for name, factor in zip(NAMES, (5, 3, 2), strict=True) if number % factor == 0] for number in range(14)]


def labelled(job, labels, name="a.jsonl"):
    rows = [{"text": f"The number is {number}.", "label": label} for number, label in enumerate(labels)]
    if name.endswith(".csv"):
        rows = ["text,label", *(f'{row["text"]},"{row["label"]}"' for row in rows)]
    return job("labels") | {"data.train": write_lines(name, rows), "train.micro_batch_size": 3, "train.steps": 2}


def with_head(settings, names, problem_type):
    torch.manual_seed(0)
    options = {"id2label": dict(enumerate(names)), "problem_type": problem_type, "ignore_mismatched_sizes": True}
    transformers.BertForSequenceClassification.from_pretrained(settings["model.name"], **options).save_pretrained(
        "base"
    )
    transformers.AutoTokenizer.from_pretrained(settings["model.name"]).save_pretrained("base")
    return settings | {"model.name": "base"}


def stock_loss(model, examples):
    return torch.stack(
        [model(**{key: torch.tensor([value]) for key, value in each.items()}).loss for each in examples]
    ).mean()


def test_fractions_train_a_regression_as_the_stock_model_does(job):
    settings = with_head(labelled(job, [number / 4 for number in range(14)]), ["score"], "regression")
    run = train("run", settings | {"data.validation": "a.jsonl", "eval.generate_examples": 1})
    assert_trains_as_plain_pytorch(run, settings, stock_loss)
    guesses = [
        float(row["output"]) for row in json_lines(cli("generate", "run", "--input", "a.jsonl", "--json").stdout)
    ]
    errors = np.array(guesses) - np.arange(14) / 4
    scores = [run.values(f"eval/{name}")[-1] for name in ("loss", "mae", "pearson")]
    assert scores == pytest.approx(
        [(errors**2).mean(), abs(errors).mean(), np.corrcoef(guesses, range(14))[0, 1]], rel=1e-4
    )


def test_lists_train_several_labels_as_the_stock_model_does(job):
    settings = with_head(labelled(job, LISTS), NAMES, "multi_label_classification")
    run = train("run", settings | {"data.validation": "a.jsonl", "eval.generate_examples": 1})
    assert_trains_as_plain_pytorch(run, settings, stock_loss)
    assert [run.values(f"eval/class/{name}/support")[-1] for name in NAMES] == [3, 5, 7]


@pytest.mark.parametrize(
    ("name", "spelled", "own"),
    [
        ("a.csv", str, {}),
        ("a.csv", lambda names: np.array(names), {}),
        ("a.csv", lambda names: "|".join(names).title() if names[1:] else ", ".join(names) or "[]", {}),
        ("a.jsonl", lambda names: [int(name in names) for name in NAMES], {"task.labels": ",".join(NAMES)}),
    ],
)
def test_each_way_to_write_several_labels_gives_the_same(job, name, spelled, own):
    examples = one_epoch(labelled(job, map(spelled, LISTS), name) | own)
    assert [each["labels"] for each in examples] == [[float(name in names) for name in NAMES] for names in LISTS]


def test_ratings_are_classes_and_the_plan_says_how_to_change_that(job):
    settings = labelled(job, [1, 2, 3, 4, 5])
    assert "add task.problem_type=regression" in cli("prepare", **settings).stderr
    assert [each["labels"] for each in one_epoch(settings | {"task.problem_type": "regression"})] == [1.0, 2, 3, 4, 5]


def test_a_decimal_comma_is_a_score_or_a_list_as_the_user_says(job):
    settings = labelled(job, ["2,5", "0,25", "1"], "a.csv")
    assert len(re.findall(r"task\.problem_type=\w+", refusal("prepare", **settings))) == 2
    assert [each["labels"] for each in one_epoch(settings | {"task.problem_type": "regression"})] == [2.5, 0.25, 1]


def test_a_score_that_is_no_number_is_refused_at_its_line(job):
    assert "a.jsonl:3: the score 'NA' is no number" in refusal("prepare", **labelled(job, [0.5, 1.5, "NA", 2]))


@pytest.mark.parametrize(
    ("given", "weights"),
    [({"task.class_weights": "balanced"}, [14 / 20, 14 / 8]), ({"task.class_weights.Rare": 5}, [1.0, 5.0])],
)
def test_class_weights_weigh_training_and_not_validation(job, given, weights):
    settings = labelled(job, ["common"] * 10 + ["rare"] * 4) | given

    def weighted(model, examples, weights=weights):
        logits, labels = map(torch.cat, zip(*(label_logits(model, each) for each in examples), strict=True))
        return F.cross_entropy(logits, labels, weights and torch.tensor(weights))

    run = train("run", settings | {"data.validation": "a.jsonl"})
    assert_trains_as_plain_pytorch(run, settings, weighted)
    assert run.values("eval/loss")[-1] == pytest.approx(
        weighted(load(run.model), one_epoch(settings), None).item(), rel=1e-5
    )


def test_a_weight_for_no_class_is_refused(job):
    assert "Did you mean rare?" in refusal("prepare", **labelled(job, ["a", "rare"]) | {"task.class_weights.rar": 5})


def test_validation_gives_each_classs_scores_and_the_report_draws_them_as_text(job):
    labels = ["<b>a/b</b>", "c", "c", "d"] * 4
    run = train("run", labelled(job, labels) | {"data.validation": "a.jsonl", "eval.generate_examples": 1})
    scores, names = json.loads(cli("eval", "run", "--predictions", "out.jsonl").stdout), sorted(set(labels))
    rows = json_lines(Path("out.jsonl").read_text())
    for truth, name in enumerate(names):
        guesses = [row["output"] for row in rows if row["reference"] == name]
        assert [scores[f"eval/confusion/{truth}/{guess}"] for guess in range(3)] == list(map(guesses.count, names))
        assert scores[f"eval/class/{name}/recall"] == guesses.count(name) / len(guesses)
    wins = [
        np.mean(
            [
                one["scores"][name] > other["scores"][name]
                for one in rows
                for other in rows
                if one["reference"] == name != other["reference"]
            ]
        )
        for name in names
    ]
    assert scores["eval/auc"] == pytest.approx(np.mean(wins))
    assert "confusion" not in run.messages + (run.model / "README.md").read_text()
    cli("report", "run", "--output", "out.html")
    page = Path("out.html").read_text()
    assert (page.count('class="cell'), page.count('class="bar"'), page.count("<b>a/b")) == (9, 9, 0)
    assert page.count('class="cell wrong"') == 6


def test_ties_are_ranked_as_usual():
    assert auc(np.array([0.1, 0.4, 0.4, 0.8]), np.array([False, False, True, True])) == 0.875
    assert correlations([1, 2, 2, 9], [1, 2, 3, 4])["spearman"] == pytest.approx(0.9486833)
    assert np.isnan(correlations([1, 1], [1, 2])["pearson"])
    collapsed = retrieval_scores(np.ones((1, 2)), np.ones((20, 2)), [{0, 1}])
    assert collapsed == {"recall_at_10": 0, "ndcg_at_10": 0}
    second_and_third = retrieval_scores(np.ones((1, 1)), np.array([[3], [2], [1]]), [{1, 2}])
    assert second_and_third == pytest.approx({"recall_at_10": 1, "ndcg_at_10": 0.6934264})


@pytest.mark.parametrize(
    ("labels", "words"),
    [
        ([[1, 0, 1], [0, 0, 1], []], "a.jsonl:3: the label is not a 0 or a 1 for each of 3"),
        ([[True, False], [False, True], [-1, -1]], "a.jsonl:3: the label is not a 0 or a 1 for each of 2"),
        ([[0.2, 0.8], [0.5, 0.5]], "is a fraction"),
        (["pos", "neg", "pos, I think"], "a.jsonl:3: the label 'pos, I think' is a list"),
        (["joy|fear", "joy|fear", "joy", "NA"], "a.jsonl:4: the label 'NA' looks like the mark"),
        ([0.5, 1.5, -100], "a.jsonl:3: the score -100 looks like the mark"),
    ],
)
def test_an_odd_label_is_refused_and_changes_no_others_meaning(job, labels, words):
    assert words in " ".join(refusal("prepare", **labelled(job, labels)).split())


def test_lists_take_their_saved_names_in_order(job):
    features = {
        "text": datasets.Value("string"),
        "labels": datasets.List(datasets.ClassLabel(names=["z", "a", "rare"])),
    }
    datasets.Dataset.from_dict({"text": ["a", "b"], "labels": [[1], [0, 1]]}, datasets.Features(features)).to_parquet(
        "a.parquet"
    )
    examples = one_epoch(job("labels") | {"data.train": "a.parquet"})
    assert [each["labels"] for each in examples] == [[0, 1, 0], [1, 1, 0]]


def test_a_score_is_not_taken_for_the_label_beside_a_column_of_classes(job):
    rows = [{"text": f"Post {n}.", "mood": ["sad", "glad"][n % 2], "score": n / 10} for n in range(12)]
    settings = job("labels") | {"data.train": write_lines("a.jsonl", rows)}
    assert "Add data.label_field=mood or data.label_field=score" in refusal("prepare", **settings)
    assert "glad (6), sad (6)" in cli("prepare", **settings | {"data.label_field": "mood"}).stderr
    assert "for regression" in cli("prepare", **settings | {"data.label_field": "score"}).stderr

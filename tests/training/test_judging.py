"""A score comes with its interval and with what it has to beat, and a model's errors can be read."""

import csv
import html
import json
import math
import shutil
from collections import Counter
from pathlib import Path

import pytest
import torch
from support import cli, json_lines, launch, load, mean_loss, one_epoch, refusal, train, write_lines

from accel_train.metrics.scorers import chrf
from accel_train.training.evaluation import Interrupted
from accel_train.training.judging import judge

FAST = {"optimizer.name": "adamw", "optimizer.lr": 3e-3, "train.batch_size": 16, "eval.generate_examples": 50}


def card(folder, number=0):
    return json.loads(Path(folder, "scores.json").read_text())[number]


def baselines(folder, metric):
    return {name: each["value"] for name, each in card(folder)["scores"][metric]["baselines"].items()}


def predictions(folder, *words):
    cli("eval", folder, *words, "eval.baselines=false", "--predictions", "out.jsonl")
    return json_lines(Path("out.jsonl").read_text())


def with_validation(job, name, **changes):
    return job(name) | {"data.validation": job(name, lines=12)["data.train"], **changes}


def validation_examples(settings):
    return one_epoch(settings | {"data.train": settings["data.validation"], "data.validation": None})


@pytest.fixture
def remarks(job):
    """remarks(telling): one record in ten is rare, and its text says so or does not."""

    def settings(telling):
        labels = ["rare" if n % 10 == 0 else "usual" for n in range(200)]
        rows = [
            {"text": f"{'not ' * (telling and each == 'rare')}a {n % 7}", "label": each}
            for n, each in enumerate(labels)
        ]
        data = {
            "data.train": write_lines(f"{telling}.jsonl", rows),
            "data.validation": write_lines(f"{telling}-b.jsonl", rows[:100]),
        }
        return job("labels") | FAST | data | {"train.steps": 40 if telling else 8}

    return settings


@pytest.mark.quick
def test_one_class_for_all_is_called_no_better_than_that_everywhere(remarks):
    run = train("run", remarks(False))
    accuracy = card("run")["scores"]["accuracy"]
    assert accuracy["model"]["low"] < accuracy["model"]["value"] == 0.9 < accuracy["model"]["high"]
    assert (accuracy["records"], baselines("run", "accuracy")["the commonest class"]) == (100, 0.9)
    assert baselines("run", "loss")["the commonest class"] == pytest.approx(-0.9 * math.log(0.9) - 0.1 * math.log(0.1))
    assert "the commonest class" in run.facts["no_better_than"]
    assert card("run")["scores"]["auc"]["baselines"]["the commonest class"] == {"value": 0.5, "low": 0.5, "high": 0.5}
    cli("report", "run")
    for text in (run.messages, cli("status", "run").stdout, cli("eval", "run").stderr, Path("report.html").read_text()):
        assert "no better than the commonest class, on 100 validation records: its f1_macro is 0.474" in text


def test_a_good_model_is_not_and_beats_a_poor_one_by_more_than_noise(remarks):
    good = train("good", remarks(True))
    assert "no better" not in good.messages + cli("status", "good").stdout
    for metric in ("auc", "f1_macro"):  # 10 and 90 records are worth 36, not 100
        assert card("good")["scores"][metric]["model"]["low"] == pytest.approx(36 / (36 + 2.045**2), abs=1e-3)
    train("poor", remarks(True) | {"train.steps": 2})
    result = cli("eval", "poor", "good")
    accuracy = json.loads(result.stdout)["eval/accuracy"]
    assert (accuracy["first"], accuracy["second"], accuracy["better"]) == (0.9, 1, "good")
    assert 0 < accuracy["difference"]["low"] < 0.1 < accuracy["difference"]["high"]
    assert json.loads(result.stdout)["eval/loss"]["better"] == "good"
    assert "By f1_macro, good is better" in result.stderr
    said = cli("eval", "good", "good/model", "eval.baselines=true").stderr
    assert "eval.baselines has no effect" in said
    assert "within noise" in said.splitlines()[-1]
    assert "poor ended its run no better than the commonest class" in result.stderr


def test_runs_are_compared_only_on_the_same_records_and_in_the_same_units(job, trained):
    first = trained("llama").folder
    own_tokens = {"model.pretrained": False, "tokenizer.vocab_size": 300}
    train("other", job("llama") | own_tokens | {"data.validation_fraction": 0.4})
    assert "different validation records" in refusal("eval", first, "other")
    assert "do not compare" in refusal("eval", first, trained("bert").folder)
    result = cli("eval", first, "other", f"data.test={job('llama')['data.train']}")
    assert list(json.loads(result.stdout)) == ["test/bits_per_byte"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [("llama", {}), ("llama", {"model.lora.rank": 2}), ("t5", {"checkpoint.best": "loss", "eval.every": 1})],
)
def test_the_base_model_and_word_frequencies_are_scored_on_the_same_examples(job, name, changes):
    settings = with_validation(job, name, **changes)
    run, examples = train("run", settings), validation_examples(settings)
    first = 0 if name == "t5" else 1
    counts = Counter(label for each in one_epoch(settings) for label in each["labels"][first:])
    labels = [label for each in examples for label in each["labels"][first:]]
    unseen = min(0.5, len(counts) / (size := load(run.model).config.vocab_size - len(counts)))
    total = counts.total() + unseen * size
    expected = {
        "word frequencies": -sum(math.log((counts[each] or unseen) / total) for each in labels) / len(labels),
        "the base model": mean_loss(load(settings["model.name"]), examples).item(),
    }
    assert baselines("run", "loss") == pytest.approx(expected, rel=1e-4)
    assert card("run")["scores"]["loss"]["model"]["value"] == pytest.approx(mean_loss(load(run.model), examples).item())
    cli("eval", "run", "--scores", "again.json")
    again = json.loads(Path("again.json").read_text())["scores"]["loss"]["baselines"]
    assert {name: each["value"] for name, each in again.items()} == pytest.approx(expected, rel=1e-4)


def test_the_untrained_model_is_the_one_that_the_run_began_with(job):
    settings = with_validation(job, "bert", **{"model.pretrained": False})
    train("run", settings)
    still = train("still", settings | {"optimizer.lr": 0})
    assert baselines("run", "loss")["the untrained model"] == pytest.approx(still.values("eval/loss")[-1])
    assert "no better than the untrained model" in still.messages


def test_an_exported_model_is_set_beside_frequencies_that_have_not_seen_their_own_token(trained):
    shutil.copytree(trained("llama").model, "model")
    said = cli("eval", "model", f"data.test={write_lines('b.txt', ['the value of a class'])}", "--scores", "s.json")
    [(name, loss)] = json.loads(Path("s.json").read_text())["scores"]["loss"]["baselines"].items()
    assert name == "word frequencies of these records"
    assert loss["value"] == pytest.approx(math.log(load("model").config.vocab_size))
    assert "only from a run's own folder" in said.stderr


def test_a_gain_that_is_real_and_negligible_is_none(job):
    run = train("run", with_validation(job, "llama", **{"optimizer.lr": 1e-5}))
    assert card("run")["scores"]["loss"]["model"]["value"] < baselines("run", "loss")["the base model"]
    assert "no better than the base model, on" in run.messages


def test_a_dpo_model_is_compared_with_its_parent_on_chats(trained):
    chats = write_lines("b.jsonl", [{"prompt": "Count to 2.", "response": "1 1"}])
    models = [trained(name).model for name in ("chat", "preferences")]
    assert "recipe=NAME" in refusal("eval", *models, f"data.test={chats}")
    words = ["recipe=sft", f"data.test={chats}", "data.max_length=64", "generation.max_new_tokens=1"]
    assert "test/loss" in json.loads(cli("eval", *models, *words).stdout)


def test_one_example_cannot_show_a_gain(job):
    run = train("run", job("llama") | {"data.validation": write_lines("b.txt", ["the value of the class"])})
    assert {"the base model", "word frequencies"} == set(run.facts["no_better_than"])


def test_the_same_command_completes_an_interrupted_verdict(job, monkeypatch):
    def interrupted(*_):
        raise Interrupted

    settings = with_validation(job, "bert")
    with monkeypatch.context() as patch:
        patch.setattr(judge, "load_starting_weights", interrupted)
        written = (train("run", settings).model / "model.safetensors").stat().st_mtime_ns
    assert "have not been scored yet" in cli("status", "run").stdout
    run = train("run", settings)
    assert (run.model / "model.safetensors").stat().st_mtime_ns == written
    assert list(baselines("run", "loss")) == ["word frequencies", "the base model"]
    assert len(run.values("eval/loss")) == 1
    assert "already finished" in train("run", settings).messages


@pytest.mark.parametrize(
    ("name", "key", "values", "compared"),
    [
        ("embeddings", "train.batch_size", (4, 8), {"loss", "recall_at_10", "ndcg_at_10"}),
        ("embeddings", "task.scale", (5, 20), {"recall_at_10", "ndcg_at_10"}),
        ("t5", "data.max_target_length", (4, 16), {"chrf"}),
    ],
)
def test_equal_weights_never_differ_by_more_than_noise(job, name, key, values, compared):
    settings = with_validation(job, name, **{"optimizer.lr": 0, "train.steps": 1, "eval.baselines": False})
    settings |= {"eval.generate_examples": 12, **({"generation.max_new_tokens": 2} if name == "t5" else {})}
    for folder, value in zip("ab", values, strict=True):
        train(folder, settings | {key: value})
    results = json.loads(cli("eval", "a", "b").stdout)
    assert {metric[5:] for metric in results if not metric.startswith(("eval/rouge", "eval/exact"))} == compared
    assert not any(each["better"] for each in results.values())


def test_a_denoiser_has_to_beat_copying_its_source(job):
    pairs = [("the the value", "the value"), ("a class class", "a class"), ("a name", "a name")]
    settings = job("t5") | {
        "data.validation": write_lines("b.tsv", map("\t".join, pairs)),
        "generation.max_new_tokens": 3,
    }
    run = train("run", settings | {"eval.generate_examples": 5})
    assert baselines("run", "chrf")["copying the source"] == pytest.approx(chrf(*map(list, zip(*pairs, strict=True))))
    assert "no better than copying the source" in run.messages


@pytest.mark.parametrize(
    ("name", "metric", "baseline", "value"),
    [("tags", "f1", "the commonest tag", 0), ("preferences", "reward_accuracy", "chance", 0.5)],
)
def test_other_tasks_have_their_trivial_answers(job, name, metric, baseline, value):
    train("run", job(name) | {"data.validation_fraction": 0.5, "eval.generate_examples": 20, "data.max_length": 64})
    assert baselines("run", metric)[baseline] == value
    assert card("run")["worst"][0]["loss"] > card("run")["worst"][-1]["loss"]


def test_an_embedder_has_to_beat_word_overlap(job):
    rows = [{"anchor": f"the {word}", "positive": f"{word} of it"} for word in "bcdfghjklmnpqrs"]
    train("run", job("embeddings") | {"data.validation": write_lines("b.jsonl", rows), "eval.generate_examples": 5})
    assert baselines("run", "ndcg_at_10")["word overlap"] == 1


def test_a_regression_has_to_beat_the_mean_and_each_record_has_its_squared_error(job):
    rows = [{"text": f"a {n}", "label": n + 0.5} for n in range(10)]
    files = {"data.train": write_lines("a.jsonl", rows), "data.validation": write_lines("b.jsonl", rows[:3])}
    train("run", job("labels") | files | {"eval.generate_examples": 5, "optimizer.lr": 1e-3})
    assert baselines("run", "mae")["the mean score"] == pytest.approx(3.5)
    for row in predictions("run"):
        assert row["loss"] == pytest.approx((float(row["output"]) - float(row["reference"])) ** 2, rel=1e-4)


def test_a_base_that_has_gone_or_a_failure_costs_only_its_baseline(job, monkeypatch):
    settings = with_validation(job, "bert")
    train("run", settings | {"model.name": shutil.copytree(settings["model.name"], "base")})
    shutil.rmtree("base")
    said = cli("eval", "run").stderr
    assert "The scores of the base model are left out" in said
    assert "word frequencies" in said
    monkeypatch.setattr(judge, "trivial_baselines", lambda *_: 1 / 0)
    run = train("other", settings)
    assert (run.facts["status"], list(baselines("other", "loss"))) == ("finished", ["the base model"])
    assert "ZeroDivisionError" in run.messages
    train("bare", settings | {"eval.baselines": False})
    assert baselines("bare", "loss") == {}


@pytest.mark.parametrize("name", ["t5", "llama"])
def test_a_records_loss_is_the_stock_models_on_it_alone(job, trained, name):
    lines = Path(job(name)["data.train"]).read_text().splitlines()[:4]
    suffix, run = Path(job(name)["data.train"]).suffix, trained(name)
    predictions(run.folder, f"data.test={write_lines(f'first{suffix}', lines)}", "generation.max_new_tokens=1")
    rows = predictions(run.folder, f"data.test={write_lines(f'copy{suffix}', lines)}", "generation.max_new_tokens=1")
    assert [row["place"] for row in rows] == [f"copy{suffix}:{n}" for n in (1, 2, 3, 4)]
    for row, line in zip(rows, lines, strict=True):
        examples = one_epoch(job(name) | {"data.train": write_lines(f"one{suffix}", [line])})
        assert row["loss"] == pytest.approx(mean_loss(load(run.model), examples).item(), rel=1e-4)


def test_a_skipped_record_has_no_loss_and_shifts_no_other(job, trained):
    file, folder = write_lines("b.tsv", ["a\tthe", "a\t" + "the value " * 20, "the\ta name"]), trained("t5").folder
    cut, skipped = (
        [row["loss"] for row in predictions(folder, f"data.validation={file}", f"data.on_too_long={policy}")]
        for policy in ("truncate", "skip")
    )
    assert skipped == [pytest.approx(cut[0]), None, pytest.approx(cut[2])]


def test_text_stays_text_in_a_spreadsheet_and_in_the_report(job):
    texts = ["=1+1", " @SUM(A1)", "-2+3", 'a "b",\nc', "<script>alert(1)</script>", "日本語"]
    file = write_lines("a.jsonl", [{"text": text, "label": [-1, 1][n % 2]} for n, text in enumerate(texts)])
    train("run", job("labels") | {"data.train": file, "data.validation": file, "eval.generate_examples": 9})
    cli("eval", "run", "--predictions", "out.csv")
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as table:
        rows = list(csv.DictReader(table))
    assert [row["input"] for row in rows] == [f"'{each}" for each in texts[:3]] + texts[3:]
    for row in rows:
        assert float(row["loss"]) == pytest.approx(-math.log(float(row[f"score:{row['reference']}"])), rel=1e-4)
    cli("report", "run")
    assert html.escape(texts[4]) in (page := Path("report.html").read_text())
    assert texts[4] not in page


def test_the_reports_threshold_gives_its_precision_and_recall(remarks):
    run = train("run", remarks(True) | {"train.steps": 6})
    curve = card("run")["precision_recall"]
    assert f"Try the threshold {curve['setting']}" in run.messages
    cli("report", "run")
    assert curve["setting"] in Path("report.html").read_text()
    before, after = (json.loads(cli("eval", "run", *words).stdout) for words in ([], [curve["setting"]]))
    assert [after[f"eval/class/rare/{key}"] for key in ("precision", "recall")] == pytest.approx(curve["best"][1:])
    assert after["eval/f1_macro"] == pytest.approx((after["eval/class/rare/f1"] + after["eval/class/usual/f1"]) / 2)
    assert after["eval/class/rare/f1"] > before["eval/class/rare/f1"]
    for word, label in {
        "task.threshold.rare=0": "rare",
        "task.threshold=0": "usual",
        "task.threshold=1": "rare",
    }.items():
        assert cli("generate", "run", "--prompt", "a", word).stdout == f"{label}\n"
    said = cli("eval", "run", "task.threshold.rare=0.001").stderr  # under which every record is rare
    assert "no better than the commonest class, on 100 validation records: its f1_macro is 0.091, against 0.474" in said
    assert "which is no class" in refusal("generate", "run", "--prompt", "a", "task.threshold.rar=0.2")


def test_each_of_several_labels_may_have_a_threshold(job):
    rows = [{"text": f"a {n}", "label": ["x", "y", "z"][: 1 + n % 3]} for n in range(12)]
    file = write_lines("a.jsonl", rows)
    train("run", job("labels") | {"data.train": file, "data.validation": file, "eval.generate_examples": 5})
    assert baselines("run", "recall")["the commonest labels"] == pytest.approx(20 / 24)
    words = ["task.threshold.x=1", "task.threshold.y=0", "task.threshold.z=0"]
    assert cli("generate", "run", "--prompt", "a", *words).stdout == "y, z\n"


@pytest.mark.launch
@pytest.mark.parametrize("config", ["fsdp2", "zero3"])
def test_sharded_ranks_give_the_scorecard_of_one_process(job, config):
    runs = {name: with_validation(job, name, **{"eval.generate_examples": 5}) for name in ("labels", "llama")}
    runs["llama"]["generation.max_new_tokens"] = 2
    launch(runs, config)
    for name, settings in runs.items():
        train(f"{name}-alone", settings)
        sharded, alone = card(name), card(f"{name}-alone")
        for side in ("model", "baselines"):
            torch.testing.assert_close(
                sharded["scores"]["loss"][side], alone["scores"]["loss"][side], rtol=1e-3, atol=1e-4
            )
        losses = [{row["place"]: row["loss"] for row in each["worst"]} for each in (sharded, alone)]
        assert losses[0] == pytest.approx(losses[1], rel=1e-3)
        assert losses[0]

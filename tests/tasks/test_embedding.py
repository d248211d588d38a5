"""Embeddings: the losses against plain PyTorch, the layouts, and the files that sentence-transformers reads."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support import (
    ADAM,
    assert_same_run,
    assert_trains_as_plain_pytorch,
    cli,
    load,
    one_epoch,
    refusal,
    train,
    write_lines,
)
from torch.nn import functional as F

from accel_train.files import read_json, write_json

POOLINGS = {"mean": lambda states: states.mean(0), "cls": lambda states: states[0], "last": lambda states: states[-1]}


def vectors(model, sequences, pooling="mean", width=None):
    states = (model(torch.tensor([each["input_ids"]])).last_hidden_state[0] for each in sequences)
    return F.normalize(torch.stack(list(map(POOLINGS[pooling], states)))[:, :width])


def info_nce(pooling="mean", widths=(None,)):
    def of_anchor(model, example, examples, width):
        known = [example["anchor"], *(each["positive"] for each in examples if each["anchor"] == example["anchor"])]
        others = [text for each in examples for name, text in each.items() if name != "anchor" and text not in known]
        anchor, *candidates = vectors(model, [example["anchor"], example["positive"], *others], pooling, width)
        return -(20 * torch.stack(candidates) @ anchor).log_softmax(0)[0]

    return lambda model, examples: torch.stack(
        [of_anchor(model, each, examples, width) for each in examples for width in widths]
    ).mean()


def with_rows(job, rows, name="rows.jsonl"):
    return job("embeddings") | {"data.train": write_lines(name, rows), "data.shuffle": False, "train.steps": 2}


@pytest.mark.slow
@pytest.mark.parametrize("pooling", POOLINGS)
def test_the_negatives_are_the_whole_step(job, pooling):
    settings = job("embeddings") | {
        "task.pooling": pooling,
        "train.micro_batch_size": 2,
        "train.batch_size": 5,
        "train.steps": 2,
    }
    assert_trains_as_plain_pytorch(train("run", settings), settings, info_nce(pooling))


@pytest.mark.slow
def test_hard_negatives_and_widths_count_and_no_copy_is_a_negative(job):
    rows = [
        {"query": "red", "pos": ["a colour"], "neg": ["a number", "a name"]},
        {"query": "blue", "pos": ["A colour"], "neg": []},
        {"query": "red", "pos": ["a warm tone"], "neg": ["blue"]},
        {"query": "a name", "pos": ["a word"], "neg": ["a colour"]},
    ]
    settings = with_rows(job, rows) | {"train.batch_size": 4, "train.micro_batch_size": 1, "task.widths": "8,16"}
    assert_trains_as_plain_pytorch(train("run", settings), settings, info_nce(widths=(8, 16, None)))


def test_scored_pairs_train_by_cosent_and_validate_by_spearman(job, sample):
    pairs, scores = [json.loads(line) for line in sample("passages.jsonl", 6)], [0.5, 4, 4, 2.25, 0, 5]
    rows = [
        f'"{each["anchor"]}";"{each["positive"]}";{score}'.replace(".25", ",25")
        for each, score in zip(pairs, scores, strict=True)
    ]
    settings = with_rows(job, ["Sentence1;Sentence2;Score", *rows], "rows.csv") | {
        "train.batch_size": 6,
        "train.micro_batch_size": 4,
    }

    def cosines(model, examples):
        return (
            vectors(model, [each["anchor"] for each in examples])
            * vectors(model, [each["positive"] for each in examples])
        ).sum(1)

    def cosent(model, examples):
        own = 3 * cosines(model, examples)
        return torch.log(1 + sum((own[a] - own[b]).exp() for a in range(6) for b in range(6) if scores[a] < scores[b]))

    run = train("run", settings | {"data.validation": "rows.csv", "eval.generate_examples": 2})
    assert_trains_as_plain_pytorch(run, settings, cosent)
    places = cosines(load(run.model), one_epoch(settings)).argsort().argsort()
    expected = torch.stack([places, torch.tensor([1, 3.5, 3.5, 2, 0, 5])]).corrcoef()[0, 1]
    assert run.values("eval/spearman")[-1] == pytest.approx(expected.item())


@pytest.mark.slow
def test_it_resumes_exactly_and_validates_by_retrieval(job):
    settings = job("embeddings", dropout=0.1) | ADAM | {"train.micro_batch_size": 3, "eval.generate_examples": 1}
    settings["data.validation"] = write_lines(
        "held.jsonl", [{"anchor": f"{n} is", "positive": f"is {n} of"} for n in range(30)]
    )
    whole = train("whole", settings)
    train("resumed", settings | {"train.stop_after": 1})
    assert_same_run(train("resumed", settings), whole)
    model, pairs = load(whole.model), one_epoch(settings | {"data.train": settings["data.validation"]})
    scores = vectors(model, [each["anchor"] for each in pairs]) @ vectors(model, [each["positive"] for each in pairs]).T
    ranks = (scores > scores.diag()[:, None]).sum(1)
    assert whole.values("eval/recall_at_10")[-1] == pytest.approx((ranks < 10).float().mean().item())
    assert whole.values("eval/ndcg_at_10")[-1] == pytest.approx(((ranks < 10) / (ranks + 2).log2()).mean().item())


def from_sentence_transformers(tiny, modules=("Transformer", "Pooling"), **pooling):
    folder = Path(shutil.copytree(tiny("encoder"), "base"))
    listed = [
        {"path": f"{number}_{name}" if number else "", "type": f"sentence_transformers.models.{name}"}
        for number, name in enumerate(modules)
    ]
    write_json(folder / "modules.json", listed)
    (folder / "1_Pooling").mkdir()
    write_json(folder / "1_Pooling/config.json", pooling)
    write_json(
        folder / "config_sentence_transformers.json", {"prompts": {"query": "the query: ", "document": "a text: "}}
    )
    return {"model.name": "base"}


def test_a_model_from_sentence_transformers_keeps_its_pooling_and_prompts(job, tiny):
    base = from_sentence_transformers(tiny, pooling_mode_mean_tokens=True, include_prompt=False)
    settings = with_rows(job, [{"anchor": "red", "positive": "blue"}, {"anchor": "one", "positive": "two"}]) | base
    tokenizer = transformers.AutoTokenizer.from_pretrained("base")
    assert one_epoch(settings)[0] == {
        "anchor": {"input_ids": tokenizer("the query: red").input_ids},
        "positive": {"input_ids": tokenizer("a text: blue").input_ids},
    }
    train("run", settings | {"train.stop_after": 1})
    cli("export", "run", "out")
    assert read_json(Path("out/config_sentence_transformers.json"))["prompts"]["query"] == "the query: "
    assert [each["path"] for each in read_json(Path("out/modules.json"))] == ["", "1_Pooling"]
    states = load("out")(**tokenizer("the query: green", return_tensors="pt")).last_hidden_state[0]
    expected = states[len(tokenizer("the query: ").input_ids) - 1 :].mean(0)
    output = json.loads(cli("generate", "out", "task.prompt=query", "--prompt", "green", "--json").stdout)["output"]
    assert output == pytest.approx(expected.tolist(), abs=1e-5)
    assert "Did you mean query?" in refusal("generate", "out", "task.prompt=qery", "--prompt", "green")


@pytest.mark.parametrize(
    ("own", "words"),
    [
        ({"modules": ("Transformer", "Pooling", "Dense")}, "has a Dense module"),
        ({"pooling_mode": "max"}, "pools by max"),
    ],
)
def test_a_model_whose_vectors_would_differ_is_refused(job, tiny, own, words):
    assert words in refusal("prepare", **job("embeddings") | from_sentence_transformers(tiny, **own))


@pytest.mark.parametrize(
    ("row", "words"),
    [("a,b,high", "the score 'high' is no number"), ("a,b,", "is no number"), ("a, ,1", "is empty")],
)
def test_a_bad_pair_is_refused_at_its_line(job, row, words):
    message = " ".join(refusal("prepare", **with_rows(job, ["text1,text2,score", "a,b,1", row], "rows.csv")).split())
    assert "rows.csv:3" in message
    assert words in message


@pytest.mark.parametrize(
    ("column", "values", "remedy"),
    [
        ("label", [0, 1, 2], "data.score_field=label"),
        ("label", [1, 1], "data.ignore_columns=label"),
        ("same", [0, 1], "data.score_field=same"),
        ("score", [3, 250], "data.ignore_columns=score"),
    ],
)
def test_a_doubtful_column_of_scores_is_refused_with_a_remedy_that_works(job, column, values, remedy):
    settings = with_rows(job, [{"sentence1": "a", "sentence2": "b", column: value} for value in values])
    assert remedy in refusal("prepare", **settings)
    assert ("CoSENT" in cli("prepare", remedy, **settings).stderr) == ("score_field" in remedy)


def test_a_decoder_pools_its_last_token_and_is_saved_with_padding(job, tiny):
    run = train("run", job("embeddings") | {"model.name": tiny("llama"), "train.steps": 1})
    assert read_json(run.model / "1_Pooling/config.json")["pooling_mode_lasttoken"]
    assert transformers.AutoTokenizer.from_pretrained(run.model).pad_token

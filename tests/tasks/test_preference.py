"""Preference tuning: its layouts, its losses against plain PyTorch, and the reference's values."""

import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import (
    ADAM,
    assert_same_run,
    assert_trains_as_plain_pytorch,
    cli,
    label_logits,
    load,
    preview,
    refusal,
    train,
    write_lines,
)
from torch.nn import functional as F

QUESTION, GOOD, BAD = "Name a colour.", "Blue.", "Seven, I think."


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def log_prob(model, sequence):
    logits, labels = label_logits(model, sequence)
    return -F.cross_entropy(logits, labels, reduction="sum"), len(labels)


def formula(name, start):
    reference = load(start).requires_grad_(False)

    def of_pair(model, pair):
        (good, good_count), (bad, bad_count) = (log_prob(model, pair[side]) for side in ("chosen", "rejected"))
        good_gain, bad_gain = (
            good - log_prob(reference, pair["chosen"])[0],
            bad - log_prob(reference, pair["rejected"])[0],
        )
        good, bad = good / good_count, bad / bad_count
        return {
            "dpo": -F.logsigmoid(0.1 * (good_gain - bad_gain)),
            "ipo": (good_gain / good_count - bad_gain / bad_count - 5) ** 2,
            "simpo": -F.logsigmoid(2 * (good - bad) - 0.5),
            "orpo": -good - 0.1 * F.logsigmoid(good.exp().logit() - bad.exp().logit()),
        }[name]

    return lambda model, pairs: torch.stack([of_pair(model, each) for each in pairs]).mean()


@pytest.mark.parametrize("name", ["dpo", "ipo", "simpo", "orpo"])
def test_each_loss_follows_its_formula(job, name):
    settings = job("preferences") | {"task.loss": name, "train.micro_batch_size": 3, "optimizer.lr": 0.01}
    run = train("run", settings)
    assert_trains_as_plain_pytorch(run, settings, formula(name, settings["model.name"]))
    assert (run.folder / "reference.npz").exists() == (name in ("dpo", "ipo"))


def test_a_mixture_finds_each_sources_reference(job, sample):
    settings = job("preferences", lines=5) | {"data.weights": "1,2"}
    settings["data.train"] = (
        f"{settings['data.train']},{write_lines('more.jsonl', sample('preferences.jsonl', 60)[30:])}"
    )
    assert_trains_as_plain_pytorch(train("run", settings), settings, formula("dpo", settings["model.name"]))


def test_the_first_loss_is_chance_despite_dropout_and_only_what_is_drawn_is_scored(job, tiny):
    run = train("run", job("preferences") | {"model.name": tiny("gpt2", 0.1), "train.steps": 2})
    assert run.values("train/loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert run.values("train/reward_margin")[0] == pytest.approx(0, abs=1e-5)
    [table] = np.load(run.folder / "reference.npz").values()
    assert (len(table), np.isfinite(table).all(1).sum()) == (40, 14)


@pytest.mark.slow
@pytest.mark.parametrize(
    "own",
    [{}, {"model.lora.rank": 4, "model.quantize": "nf4"}, {"model.pretrained": False, "tokenizer.vocab_size": 400}],
)
def test_a_run_that_has_lost_its_reference_scores_it_again_with_the_starting_model(job, own):
    settings = job("preferences") | ADAM | own | {"data.validation_fraction": 0.2, "data.max_length": 128}
    whole = train("whole", settings)
    train("resumed", settings | {"train.stop_after": 2})
    Path("resumed/reference.npz").write_bytes(b"PK")
    assert_same_run(train("resumed", settings), whole)
    Path("whole/reference.npz").unlink()
    margin = json.loads(cli("eval", "whole").stdout)["eval/reward_margin"]
    assert margin == pytest.approx(whole.values("eval/reward_margin")[-1], abs=1e-5)
    assert abs(margin) > 1e-3


def test_a_run_outlives_its_base_but_new_records_need_it(job, tiny):
    settings = job("preferences") | {
        "model.name": shutil.copytree(tiny("llama"), "base"),
        "data.validation_fraction": 0.2,
    }
    whole = train("whole", settings)
    train("resumed", settings | {"train.stop_after": 1})
    shutil.rmtree("base")
    assert_same_run(train("resumed", settings), whole)
    assert "reward_accuracy" in cli("eval", "whole").stdout
    test = {"data.test": job("preferences", lines=3)["data.train"]}
    assert "the model that the run began with" in refusal("eval", "whole", **test)
    shutil.copytree(tiny("gpt2"), "base")
    assert "now has other weights" in refusal("eval", "whole", **test)


def examples_of(job, rows, **own):
    return preview(job("preferences") | {"data.train": write_lines("rows.jsonl", rows)} | own, 1)


@pytest.mark.parametrize(
    "row",
    [
        {"instruction": QUESTION, "input": "", "chosen": GOOD, "rejected": BAD},
        {"Question": QUESTION, "system": "", "Chosen": GOOD, "Rejected": BAD},
        {"prompt": [user(QUESTION)], "chosen": [assistant(GOOD)], "rejected": [assistant(BAD)]},
        {"chosen": [user(QUESTION), assistant(GOOD)], "rejected": [user(QUESTION), assistant(BAD)]},
        {
            "prompt": QUESTION,
            "chosen": [user(QUESTION), assistant(GOOD)],
            "rejected": [user(QUESTION), assistant(BAD)],
            "messages": [user(QUESTION), assistant(GOOD)],
        },
        {
            "conversations": [{"from": "human", "value": QUESTION}],
            "chosen": {"from": "gpt", "value": GOOD},
            "rejected": {"from": "gpt", "value": BAD},
        },
        {
            "chosen": f"\n\nHuman: {QUESTION}\n\nAssistant: {GOOD}",
            "rejected": f"\n\nHuman: {QUESTION}\n\nAssistant: {BAD}",
        },
        {
            "source": "hh",
            "chosen": f"Human: {QUESTION}\n\nAssistant: {GOOD}",
            "rejected": f"Human: {QUESTION}\n\nAssistant: {BAD}",
        },
        {"prompt": str([user(QUESTION)]), "chosen": str([assistant(GOOD)]), "rejected": str([assistant(BAD)])},
        {"prompt": f"\n\nHuman: {QUESTION}\n\nAssistant:", "chosen": GOOD, "rejected": BAD},
    ],
)
def test_each_published_layout_gives_the_same_pair(job, row):
    assert examples_of(job, [row]) == examples_of(job, [{"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}])


def test_only_the_answers_after_the_common_turns_are_scored(job):
    common = [user("Hello."), assistant("Hello, how can I help?"), user(QUESTION)]
    [long] = examples_of(job, [{"chosen": [*common, assistant(GOOD)], "rejected": [*common, assistant(BAD)]}])
    [short] = examples_of(job, [{"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}])
    for side in ("chosen", "rejected"):
        assert len(long[side]["input_ids"]) > len(short[side]["input_ids"])
        assert [each for each in long[side]["labels"] if each >= 0] == [
            each for each in short[side]["labels"] if each >= 0
        ]


def test_a_long_prompt_is_cut_alike_on_both_sides(job):
    [pair] = examples_of(
        job, [{"prompt": QUESTION * 30, "chosen": GOOD, "rejected": BAD}], **{"data.on_too_long": "truncate"}
    )
    chosen, rejected = ([id for id, label in zip(*each.values(), strict=True) if label < 0] for each in pair.values())
    assert chosen == rejected
    assert len(pair["rejected"]["input_ids"]) == 96


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"prompt": QUESTION, "chosen": GOOD, "rejected": f"{GOOD} "}, "are the same"),
        ({"prompt": QUESTION, "chosen": GOOD, "rejected": " "}, "rejected answer is empty"),
        ({"chosen": GOOD, "rejected": BAD}, "there is no prompt"),
        ({"chosen": [user("A?"), assistant(GOOD)], "rejected": [user("B?"), assistant(BAD)]}, "Give both one prompt"),
        ({"messages": [user("A?"), assistant("A.")], "chosen": GOOD, "rejected": BAD}, "end with an answer already"),
    ],
)
def test_a_bad_pair_is_refused_at_its_line_or_skipped(job, row, words):
    rows = [{"prompt": QUESTION, "chosen": GOOD, "rejected": BAD}, row]
    settings = job("preferences") | {"data.train": write_lines("rows.jsonl", rows)}
    message = " ".join(refusal("prepare", **settings).split())
    assert "rows.jsonl:2" in message
    assert words in message
    assert "records     1 train" in cli("prepare", **settings | {"data.on_bad_record": "skip"}).stderr

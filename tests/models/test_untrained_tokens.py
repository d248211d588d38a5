"""Tokens that the base never trained are trained, whatever is frozen."""

import json

import pytest
import torch
import transformers as tf
from support import (
    Run,
    assert_same_run,
    assert_same_update,
    cli,
    launch,
    load,
    mean_loss,
    preview,
    refusal,
    roughened,
    train,
    write_lines,
)

TEMPLATE = (
    "{% for each in messages %}<|open|>{{ each.role }}\n{{ each.content }}<|close|>{% endfor %}"
    "{{ '<|open|>assistant\n' if add_generation_prompt }}"
)
MARKERS, ADDED = [600, 601], [604, 605]
LORA, FREEZE = {"model.lora.rank": 2}, {"model.freeze": "embed_tokens,lm_head"}
BLANKS = {
    "zero": lambda rows: rows.zero_(),
    "alike": lambda rows: rows.copy_(rows[-1].clone()),
    "as drawn": lambda rows: rows.normal_(std=0.01),
    "trained": lambda rows: rows,
}


@pytest.fixture
def chats(job):
    """chats(blank, tied): settings for a base with two markers, two unused tokens and four spare rows."""

    def settings(blank, tied=False, layers=("model.embed_tokens", "lm_head")):
        source = job("llama")["model.name"]
        tokenizer = tf.AutoTokenizer.from_pretrained(source, chat_template=TEMPLATE)
        tokenizer.add_tokens(["<|open|>", "<|close|>", "<|unused_0|>", "<|unused_1|>"], special_tokens=True)
        torch.manual_seed(0)
        config = tf.AutoConfig.from_pretrained(source, vocab_size=608, tie_word_embeddings=tied)
        model = roughened(tf.LlamaForCausalLM(config))
        for name in layers:
            BLANKS[blank](model.get_submodule(name).weight.data[600:])
        model.save_pretrained("base")
        tokenizer.save_pretrained("base")
        rows = [{"prompt": f"Count to {each}.", "response": "1 " * each} for each in range(1, 22)]
        own = {"recipe": "sft", "model.name": "base", "data.train": write_lines("chats.jsonl", rows)}
        return job("llama") | own | {"data.max_length": 64}

    return settings


def changed_rows(run):
    """In the embeddings, and in the output layer."""
    before, after = load("base").state_dict(), load(run.model).state_dict()
    names = ("model.embed_tokens.weight", "lm_head.weight")
    return [(before[name] != after[name]).any(1).nonzero().flatten().tolist() for name in names]


@pytest.mark.parametrize("own", [LORA, FREEZE], ids=["lora", "freeze"])
@pytest.mark.parametrize("blank", BLANKS)
def test_blank_markers_are_trained_and_no_other_row_is(chats, blank, own):
    run = train("run", chats(blank) | own | {"optimizer.weight_decay": 0.1, "train.steps": 1})
    assert changed_rows(run) == [[] if blank == "trained" else MARKERS] * 2
    assert ("has not learned the tokens <|open|>, <|close|>" in run.messages) == (blank != "trained")


def test_a_marker_that_is_blank_in_the_output_layer_alone_is_trained(chats):
    assert changed_rows(train("run", chats("alike", layers=["lm_head"]) | LORA | FREEZE)) == [MARKERS] * 2


def test_a_lone_marker_at_the_mean_of_rows_that_lie_far_from_zero_is_trained(chats):
    settings, model = chats("trained", tied=True), load("base")
    rows = model.lm_head.weight.data.add_(1)
    rows[601] = rows[:601].mean(0)
    model.save_pretrained("base")
    assert changed_rows(train("run", settings | LORA)) == [[601]] * 2


def test_lora_is_refused_where_peft_would_tie_a_blank_marker_s_two_rows(job):
    settings = job("spans") | {"model.name": job("flan")["model.name"]}
    model, tokenizer = load(settings["model.name"]), tf.AutoTokenizer.from_pretrained(settings["model.name"])
    assert train("sound", settings | LORA).facts["status"] == "finished"
    model.lm_head.weight.data[marker := tokenizer.convert_tokens_to_ids("<extra_id_0>")] = 0
    model.save_pretrained("base")
    tokenizer.save_pretrained("base")
    assert "<extra_id_0>, and LoRA cannot train" in refusal("train", **settings | LORA | {"model.name": "base"})
    trained = load(train("run", settings | {"model.name": "base", "model.freeze": "shared,lm_head"}).model)
    assert (trained.lm_head.weight != model.lm_head.weight).any(1).nonzero().tolist() == [[marker]]


def test_a_blank_token_that_the_data_holds_is_trained(chats):
    texts = write_lines("texts.txt", [f"Line {each} <|unused_1|> ends." for each in range(40)])
    own = {"recipe": "causal_lm", "data.train": texts, "tokenizer.parse_special_tokens": True}
    assert changed_rows(train("run", chats("zero") | LORA | own)) == [[603]] * 2


def test_blank_and_spare_rows_start_near_the_mean_and_apart(chats):
    run = train("run", chats("zero") | {"task.special_tokens": "<a>,<b>", "optimizer.lr": 0, "train.steps": 1})
    assert changed_rows(run) == [MARKERS + ADDED] * 2
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        rows, mean = run.weights()[name][MARKERS + ADDED], load("base").get_parameter(name)[:604].mean(0)
        torch.testing.assert_close(rows, mean.expand_as(rows), rtol=0, atol=1e-3)
        assert len(rows.unique(dim=0)) == 4


@pytest.mark.parametrize(("tied", "fast"), [(False, True), (True, True), (True, False)])
def test_rows_of_a_frozen_matrix_train_as_in_plain_pytorch(chats, tied, fast):
    settings = chats("as drawn", tied) | FREEZE | {"train.fast_path": fast}
    model, start, examples = load("base"), load("base").state_dict(), preview(settings)
    for step in range(3):
        model.zero_grad()
        mean_loss(model, examples[7 * step : 7 * step + 7]).backward()
        for matrix in (model.model.embed_tokens.weight, model.lm_head.weight):
            matrix.grad[:600] = matrix.grad[602:] = 0
        torch.optim.SGD(model.parameters(), 0.05).step()
    assert_same_update(load(train("run", settings).model).state_dict(), model.state_dict(), start)


@pytest.mark.slow
@pytest.mark.parametrize("own", [LORA, FREEZE], ids=["lora", "freeze"])
def test_they_resume_exactly_and_are_in_the_best_checkpoint(chats, own):
    settings = chats("zero", tied=True) | own | {"task.special_tokens": "<a>", "optimizer.name": "adamw"}
    settings |= {"optimizer.lr": 5, "data.validation_fraction": 0.2, "eval.every": 1, "checkpoint.best": "loss"}
    unbroken = train("unbroken", settings)
    train("run", settings | {"train.stop_after": 1})
    assert_same_run(train("run", settings), unbroken)
    assert changed_rows(unbroken) == [[*MARKERS, 604]] * 2
    losses = unbroken.values("eval/loss")
    assert min(losses) < losses[-1]
    for weights, loss in (([], min(losses)), (["--checkpoint", "last"], losses[-1])):
        assert json.loads(cli("eval", "run", *weights).stdout)["eval/loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.launch
@pytest.mark.parametrize("config", ["zero3", "fsdp2"])
def test_sharded_backends_train_and_resume_them_alike(chats, config):
    settings = chats("zero", tied=True)
    runs = {"freeze": settings | FREEZE, "lora": settings | LORA}
    for name in runs:
        train(f"{name}-resumed", runs[name] | {"train.stop_after": 1})
    launch(runs | {f"{name}-resumed": runs[name] for name in runs}, config)
    for name in runs:
        wanted = load(train(f"{name}-alone", runs[name]).model).state_dict()
        for folder in (name, f"{name}-resumed"):
            assert_same_update(load(Run(folder).model).state_dict(), wanted, load("base").state_dict())
    assert load("freeze/checkpoints/step-000003").lm_head.weight.equal(load("freeze/model").lm_head.weight)

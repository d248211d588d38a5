import gzip
import json
import shutil
from pathlib import Path

import pytest
import torch
from support import cli, json_lines, load, mean_loss, one_epoch, preview, refusal, train, write_lines
from transformers import AutoTokenizer, GenerationConfig

TWEETS = ["the first", "a second <|endoftweet|> one", "and the last of them"]


def ids(tokenizer, text):
    return tokenizer(text, add_special_tokens=False, split_special_tokens=True).input_ids


@pytest.fixture
def tweets(job):
    rows = [{"tweet": text} for text in TWEETS]
    return job("gpt2") | {"recipe": "gpt2_tweets", "data.train": write_lines("t.json", rows), "data.max_length": 8}


def test_tweets_get_new_tokens_and_are_wrapped_joined_and_cut(tweets):
    run = train("run", tweets)
    tokenizer, model = AutoTokenizer.from_pretrained(run.model), load(run.model)
    start, end = tokenizer.convert_tokens_to_ids(["<|startoftweet|>", "<|endoftweet|>"])
    assert (tokenizer.unk_token, len(tokenizer), model.config.vocab_size) == ("<|unk|>", 603, 603)
    for config in (tokenizer, model.config, GenerationConfig.from_pretrained(run.model)):
        assert (config.bos_token_id, config.eos_token_id) == (start, end)

    stream = [token for text in TWEETS for token in (start, *ids(tokenizer, text), end)]
    blocks = [block for at in range(0, len(stream), 8) if len(block := stream[at : at + 8]) > 1]
    assert one_epoch(tweets) == [{"input_ids": block, "labels": [-100, *block[1:]]} for block in blocks]
    overlapping = [example["input_ids"] for example in one_epoch(tweets | {"task.stride": 1})]
    assert overlapping == [stream[at : at + 8] for at in range(len(stream) - 7)]
    assert load(train("again", tweets | {"model.name": run.folder}).model).config.vocab_size == 603


def test_a_stride_may_not_skip_text(tweets):
    assert "task.stride=9" in refusal("preview", **tweets | {"task.stride": 9})


def test_isolated_documents_train_as_if_each_were_alone(job):
    settings = job("gpt2", lines=3) | {"task.isolate_documents": True, "data.max_length": 500, "train.steps": 1}
    tokenizer = AutoTokenizer.from_pretrained(settings["model.name"])
    texts = [row["tweet"] for row in json_lines(Path(settings["data.train"]).read_text())]
    documents = [[*ids(tokenizer, text), tokenizer.eos_token_id] for text in texts]
    expected = mean_loss(load(settings["model.name"]), [{"input_ids": each, "labels": each} for each in documents])
    for fast in (True, False):
        run = train(f"run{fast}", settings | {"train.fast_path": fast})
        assert run.values("train/loss") == pytest.approx([expected.item()], rel=1e-5)


def test_samples_differ_by_input_and_not_by_batch(tiny):
    def outputs(*words):
        arguments = ("generate", tiny("gpt2"), "recipe=causal_lm", "generation.max_new_tokens=8", "--json")
        return [row["output"] for row in json_lines(cli(*arguments, *["--prompt", "the"] * 5, *words).stdout)]

    assert len(set(outputs())) == 5
    assert outputs("train.micro_batch_size=2") == outputs() != outputs("seed=1")


def continuation(model, prompt, *words):
    arguments = ("generate", model, "recipe=causal_lm", "generation.do_sample=false", "generation.max_new_tokens=6")
    return json.loads(cli(*arguments, "--json", "--prompt", prompt, *words).stdout)["output"]


def test_a_last_space_is_left_for_the_next_token_to_begin_with(tiny):
    tokenizer, model = AutoTokenizer.from_pretrained(tiny("gpt2")), load(tiny("gpt2"))
    spaced = [number for token, number in tokenizer.get_vocab().items() if token.startswith("Ġ")]
    for text in ("the", "a class", "one\n"):
        logits = model(torch.tensor([[tokenizer.eos_token_id, *ids(tokenizer, text)]])).logits[0, -1]
        word = tokenizer.decode(spaced[logits[spaced].argmax()])
        assert continuation(tiny("gpt2"), f"{text} ", "generation.max_new_tokens=1") == word[1:]


def test_a_prompt_gets_no_second_start(tiny):
    parsed = continuation(tiny("gpt2"), "<|endoftext|>the", "tokenizer.parse_special_tokens=true")
    assert parsed == continuation(tiny("gpt2"), "the")


def test_an_output_stops_at_any_of_the_model_s_end_tokens(tiny):
    tokenizer, model = AutoTokenizer.from_pretrained(tiny("gpt2")), load(tiny("gpt2"))
    first = model(torch.tensor([[tokenizer.eos_token_id, *ids(tokenizer, "the")]])).logits[0, -1].argmax().item()
    GenerationConfig(eos_token_id=[tokenizer.eos_token_id, first]).save_pretrained(
        shutil.copytree(tiny("gpt2"), "base")
    )
    assert continuation(tiny("gpt2"), "the")
    assert continuation("base", "the") == ""


@pytest.fixture
def summaries(job):
    rows = [{"article": [10, 11, 12, 13], "highlights": [20, 21, 22]}, {"article": [14], "highlights": [23]}]
    Path("train_encoded.jsonl").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    return job("summaries") | {"data.train": "train_encoded.jsonl", "data.max_length": 4, "data.max_target_length": 3}


START, DELIMITER, END, ARTICLE, SUMMARY = range(600, 605)


@pytest.mark.quick
def test_the_summary_layout(summaries):
    assert one_epoch(summaries)[0] == {
        "input_ids": [START, 10, 11, 12, DELIMITER, 20, 21, END],
        "labels": [-100, -100, -100, -100, -100, 20, 21, END],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 3],
        "token_type_ids": [ARTICLE] * 4 + [SUMMARY] * 4,
    }
    assert one_epoch(summaries | {"task.loss_on": "all", "task.source_embeddings": False})[1] == {
        "input_ids": [START, 14, DELIMITER, 23, END],
        "labels": [-100, 14, -100, 23, END],
        "position_ids": [0, 1, 0, 1, 2],
    }


def test_adapting_scores_all_and_validation_only_the_summary(summaries):
    settings = summaries | {"stages.adapt.share": 0.5, "train.steps": 2, "optimizer.lr": 0, "eval.every": 1}
    del settings["stages"]
    run = train("run", settings | {"data.validation": settings["data.train"], "task.loss_average": "example"})
    model, examples = load(run.model), preview(settings)
    example_means = [torch.stack([mean_loss(model, [each]) for each in examples[at : at + 2]]).mean() for at in (0, 2)]
    assert run.values("train/stage") == ["adapt", "finetune"]
    assert run.values("train/loss") == pytest.approx([each.item() for each in example_means], rel=1e-5)
    assert run.values("eval/loss") == pytest.approx([mean_loss(model, examples[2:]).item()] * 2, rel=1e-5)


def test_an_example_may_be_longer_than_the_models_positions(job):
    settings = job("summaries") | {"data.max_length": 64, "data.max_target_length": 63}
    assert max(len(example["input_ids"]) for example in preview(settings)) > 64
    fast, padded = (train(f"run{each}", settings | {"train.fast_path": each}) for each in (True, False))
    assert fast.values("train/loss") == pytest.approx(padded.values("train/loss"), rel=1e-5)


def test_source_embeddings_need_a_model_that_takes_them(job, tiny):
    assert "task.source_embeddings=false" in refusal("preview", **job("summaries") | {"model.name": tiny("llama")})

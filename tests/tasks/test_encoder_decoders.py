from itertools import pairwise
from pathlib import Path

import pytest
from support import cli, json_lines, one_epoch, refusal, train, words, write_lines
from transformers import AutoTokenizer

from accel_train.config.resolving import resolve
from accel_train.plan.model import build_task, new_spec


@pytest.mark.quick
@pytest.mark.parametrize("name", ["t5", "bart"])
def test_pairs_are_cut_as_the_tokenizer_cuts(job, name):
    settings = job(name) | {"data.max_length": 20, "data.max_target_length": 9, "task.prefix": "fix: "}
    tokenizer = AutoTokenizer.from_pretrained(settings["model.name"])
    pairs = [line.split("\t") for line in Path(settings["data.train"]).read_text("utf-8").splitlines()]
    assert one_epoch(settings) == [
        {
            "input_ids": tokenizer(f"fix: {source}", truncation=True, max_length=20).input_ids,
            "labels": tokenizer(target, truncation=True, max_length=9).input_ids,
        }
        for source, target in pairs
    ]


def test_a_long_record_is_counted_skipped_or_named(job):
    settings = job("t5") | {"data.train": write_lines("pairs.tsv", ["the\tthe", "the\t" + "the " * 30, "a\tthe"])}
    message = cli("prepare", **settings).stderr
    assert "1 of 3 train records are truncated at data.max_target_length=16. data.max_target_length=31" in message
    assert len(one_epoch(settings | {"data.on_too_long": "skip"})) == 2
    assert "pairs.tsv:2" in refusal("train", **settings | {"data.on_too_long": "stop"})


def test_text_that_the_tokenizer_loses_is_warned_of(job):
    message = cli("prepare", **job("t5") | {"data.train": write_lines("pairs.tsv", ["頭痛\t頭痛がする"])}).stderr
    assert "of the training tokens are <unk>" in message
    assert "cannot give back 1 of the first 1 targets" in message


@pytest.mark.slow
def test_japanese_is_learned_and_scored_with_a_new_tokenizer():
    pairs = write_lines("pairs.tsv", ["頭いたい\t頭痛がする", "ねつある\t発熱している", "せき\t咳が出る"])
    settings = {"recipe": "t5_denoising_ja", "demo": True, "data.train": pairs, "data.validation": pairs}
    run = train("run", settings | {"train.steps": 40, "train.precision": "fp32", "checkpoint.keep": 0})
    assert [run.values(f"eval/{name}") for name in ("rouge2", "chrf", "exact_match")] == [[1.0]] * 3


@pytest.mark.parametrize(("length", "shape"), [(512, (512, 114)), (32, (32, 8)), (3, (3, 3))])
def test_span_corruption_has_the_published_shape_and_loses_nothing(job, length, shape):
    settings = job("spans", lines=30) | {"data.max_length": length}
    tokenizer, examples = AutoTokenizer.from_pretrained(settings["model.name"]), one_epoch(settings)
    sentinels = tokenizer.convert_tokens_to_ids([f"<extra_id_{number}>" for number in range(100)])
    assert {(len(each["input_ids"]), len(each["labels"])) for each in examples[:-1]} == {shape}
    restored = []
    for example in examples:
        (*given, end), (*target, target_end) = example["input_ids"], example["labels"]
        assert end == target_end == tokenizer.eos_token_id
        used = [token for token in given if token in sentinels]
        assert used == sentinels[: len(used)]
        assert given[0] not in used
        assert given[-1] in used
        assert not any(one in used and other in used for one, other in [*pairwise(given), *pairwise(target)])
        spans = {target[a]: target[a + 1 : b] for a, b in pairwise([*map(target.index, used), len(target)])}
        restored += [each for token in given for each in spans.get(token, [token])]
    lines = Path(settings["data.train"]).read_text("utf-8").splitlines()
    text = [token for line in lines for token in tokenizer(line).input_ids][:-1]
    assert restored in (text, text[:-1])  # a last block of one token cannot be corrupted


def test_the_markers_are_the_sentinels_that_the_longest_stage_reaches(job):
    given = job("spans") | {"stages.short.share": 0.5, "stages.long.share": 0.5, "stages.long.data.max_length": 64}
    del given["stages"]
    settings = resolve(words(given)).settings
    task = build_task(new_spec(settings, None), settings)
    used = {token for example in one_epoch(job("spans") | {"data.max_length": 64}) for token in example["labels"]}
    assert set(task.markers()) == used & set(task.tokenizer.all_special_ids) - {task.tokenizer.unk_token_id}


def test_more_spans_than_sentinels_are_refused(job):
    assert "100 sentinels" in refusal("preview", **job("spans") | {"data.max_length": 4096})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["summaries", "t5", "bart"])
def test_a_memorised_answer_comes_back_whole_in_any_batch(job, name):
    pairs = {"the value": "a class", "if the object is a string , it is used as the name": "the name of a function"}
    file = write_lines("pairs.jsonl", [{"text": text, "summary": summary} for text, summary in pairs.items()])
    settings = job(name) | {"data.train": file, "data.validation": file, "eval.generate_examples": 2, "eval.every": 0}
    settings |= {"optimizer.name": "adamw", "optimizer.lr": 0.01, "train.steps": 80, "checkpoint.keep": 0}
    run = train("run", settings)
    assert run.values("eval/rougeL") == [1]
    assert json_lines((run.folder / "samples.jsonl").read_text()) == [
        {"step": 80, "input": text, "output": summary, "reference": summary} for text, summary in pairs.items()
    ]
    for size in (1, 2):
        generated = cli(
            "generate", run.model, "--input", write_lines("in.txt", pairs), f"train.micro_batch_size={size}"
        )
        assert generated.stdout.splitlines() == list(pairs.values())


def test_a_special_token_in_the_prefix_is_not_spelled_out(job):
    assert "task.prefix holds the special token" in refusal("preview", **job("t5") | {"task.prefix": "<extra_id_0> "})

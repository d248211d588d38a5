"""What a run points out about its data before it starts."""

from pathlib import Path

import pytest
from support import cli, write_lines


@pytest.mark.parametrize("validation", [{"data.validation": "a.jsonl"}, {}])
def test_a_group_that_splits_nothing_is_pointed_out(job, validation):
    write_lines("a.jsonl", [{"text": f"the value {number}", "ward": number} for number in range(20)])
    settings = job("bert") | {"data.train": "a.jsonl", "data.group_field": "ward"}
    assert "data.group_field=ward has no effect" in cli("prepare", **settings | validation).stderr
    assert "no effect" not in cli("prepare", **settings | {"data.validation_fraction": 0.3}).stderr


@pytest.mark.parametrize(
    ("key", "beside"),
    [
        ("data.stratify", {"data.validation_fraction": 0}),
        ("data.stratify", {"data.group_field": "ward"}),
        ("data.all_files", {}),
    ],
)
def test_a_setting_that_another_leaves_idle_is_pointed_out(job, key, beside):
    write_lines("a.jsonl", [{"text": f"the value {n}", "label": n % 2, "ward": n} for n in range(20)])
    settings = job("labels") | {"data.train": "a.jsonl", "data.validation_fraction": 0.3}
    assert f"{key} has no effect" in cli("prepare", **settings | beside | {key: True}).stderr
    assert "no effect" not in cli("prepare", **settings | beside).stderr
    assert "no effect" not in cli("prepare", **settings | {"data.stratify": True}).stderr


@pytest.mark.quick
def test_preview_counts_changed_text_duplicates_and_leaks(job):
    write_lines("train.txt", ["the value", "The Value", "the value", "a class", "a class", "a 頭"])
    write_lines("validation.txt", ["a class", "a name", "a class"])
    shown = cli("preview", **job("bert") | {"data.train": "train.txt", "data.validation": "validation.txt"}).stdout
    assert "2 of the first 6 texts, by the tokenizer, 1 in more than case and spacing: 'a 頭' comes back as" in shown
    assert "duplicates  2 of 6 train records" in shown
    assert "leaked      2 of 3 validation records" in shown


def test_a_validation_file_that_is_named_for_training_too_is_warned_of(job, sample):
    both, other = (write_lines(name, sample("prose.txt", 20)) for name in ("both.txt", "other.txt"))
    settings = job("bert") | {"data.train": both}
    warning = "both.txt is in data.validation and in data.train"
    assert warning in cli("prepare", **settings | {"data.validation": Path(both).absolute()}).stderr
    assert warning not in cli("prepare", **settings | {"data.validation": other}).stderr


@pytest.mark.parametrize(("words", "ending"), [(40, "of them."), (80, "of them, but the model has only 64 positions.")])
def test_a_length_that_the_model_cannot_take_is_not_simply_advised(job, words, ending):
    data = write_lines("long.jsonl", [{"text": "the " * words, "summary": "a"}])
    messages = cli("prepare", **job("summaries") | {"data.train": data, "data.max_length": 20}).stderr
    assert f"would fit 99% {ending}" in messages

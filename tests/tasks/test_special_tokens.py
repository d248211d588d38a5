"""Data that holds special tokens already, in every task."""

import pytest
from support import cli, one_epoch, refusal, train, write_lines
from transformers import AutoTokenizer

TEXTS = ["the value of a class", "an object is returned"]
PARSED = {"tokenizer.parse_special_tokens": True}
FRAMES = {
    "bert": ("[CLS] {} [SEP]", {}),
    "roberta": ("<s>{}</s><pad><pad>", {"task.whole_word": True}),
    "llama": ("<|endoftext|>{}<|endoftext|>\n", {}),
    "spans": ("{}</s>", {}),
    "t5": ("{}</s><pad>", {}),
    "bart": ("<s>{}</s>", {"task.prefix": "fix:"}),
    "summaries": ("_start_ {} _classify_", {}),
    "labels": ("[CLS] {} [SEP] [PAD]", {}),
}


def rows(settings, values):
    """The settings for records with each of these values in every column that a task reads."""
    made = [{"text": value, "summary": value, "label": at % 2} for at, value in enumerate(values)]
    return settings | {"data.train": write_lines("rows.jsonl", made)}


@pytest.mark.parametrize("name", FRAMES)
def test_text_or_ids_with_their_special_tokens_get_no_second_pair(job, name):
    frame, own = FRAMES[name]
    settings, framed = job(name) | own, [frame.format(text) for text in TEXTS]
    expected = one_epoch(rows(settings, TEXTS))
    assert one_epoch(rows(settings, framed) | PARSED) == expected
    assert "tokenizer.parse_special_tokens=true" in refusal("preview", **rows(settings, framed))
    if "task.whole_word" not in own:  # which takes no ids
        ids = AutoTokenizer.from_pretrained(settings["model.name"])(framed, add_special_tokens=False).input_ids
        assert one_epoch(rows(settings, ids)) == expected


@pytest.mark.parametrize(("name", "prompt"), [("bert", "the [MASK] value"), ("spans", "the <extra_id_0> value")])
def test_a_text_with_a_gap_gets_no_second_pair(job, name, prompt):
    settings, frame = job(name), FRAMES[name][0]
    arguments = ("generate", settings["model.name"], f"recipe={settings['recipe']}", "model.pretrained=true")
    plain, framed = (cli(*arguments, "--prompt", text, **PARSED).stdout for text in (prompt, frame.format(prompt)))
    assert framed.strip() == frame.format(plain.strip())


def test_a_stray_special_token_is_text_and_so_are_all_if_that_is_asked_for(job):
    settings = job("llama") | {"data.max_length": 200}
    end = AutoTokenizer.from_pretrained(settings["model.name"]).eos_token_id
    for texts, more in [
        (["It ends in <|endoftext|>", *TEXTS], {}),
        (["It ends in <|endoftext|>"] * 3, {"tokenizer.parse_special_tokens": "never"}),
    ]:
        (example,) = one_epoch(rows(settings, texts) | more)
        assert example["input_ids"].count(end) == 3
        assert "It ends in <|endoftext|>" in AutoTokenizer.from_pretrained(settings["model.name"]).decode(
            example["input_ids"], skip_special_tokens=True
        )


def test_special_tokens_are_found_in_any_source_and_between_documents(job):
    settings = job("llama")
    marked = write_lines("marked.txt", [f"{text}<|endoftext|>" for text in TEXTS])
    for more in ({"data.train": f"{settings['data.train']},{marked}"}, {"data.validation": marked}):
        assert "marked.txt:1: <|endoftext|> is a special token" in refusal("preview", **settings | more)
    stories = write_lines("stories.txt", [*TEXTS, *TEXTS, "<|endoftext|>"] * 5)
    for layout in ("text", "file"):
        assert "alone on 5 lines" in refusal("preview", **settings | {"data.train": stories, "data.format": layout})


def test_the_unknown_token_is_no_reason_to_stop(job):
    assert train("run", rows(job("t5"), ["the <unk> value", "an <unk>"]) | {"train.steps": 1}).facts["step"] == 1

import json
import re
import string

import pytest
import transformers
from support import cli, preview, write_lines

SCRIPTS = "Naïve 日本語のテキスト, привет мир, नमस्ते 👩‍🔬 and a real \ufffd."


def shown(settings, count=1):
    """The text of each sequence, as it is piped."""
    output = cli("preview", "--count", count, **settings | {"data.shuffle": False}).stdout
    return [each.removesuffix("\n\n") for each in re.split(r"(?m)^Example \d.*\n", output.split("  model  ")[0])[1:]]


def of_text(settings, text):
    return settings | {"data.train": write_lines("own.jsonl", [{"text": text}] * 3), "data.max_length": 128}


def unmasked(text):
    return re.sub("⟦(?:[^⟧]*→)?([^⟧]*)⟧", r"\1", text)


@pytest.fixture
def byte_fallback():
    """The folder of a tokenizer that writes ▁ for a space, and <0xE6> for a byte of a character that it lacks."""
    symbols = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters, "▁a"]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols)}
    transformers.LlamaTokenizer(vocabulary, [("▁", "a")]).save_pretrained("fallback")
    return "fallback"


def test_a_decoder_s_text_is_whole_in_any_script(job, byte_fallback):
    settings = of_text(job("llama"), SCRIPTS)
    for own in ({}, {"tokenizer.name": byte_fallback, "model.pretrained": False}):
        (text,) = shown(settings | own)
        assert text.count("⟦") == 1
        assert SCRIPTS in unmasked(text)


def test_a_character_that_a_block_cuts_is_spelled_as_bytes(job):
    first, second = shown(of_text(job("llama"), "語" * 60) | {"data.max_length": 5}, 2)
    assert unmasked(first).removeprefix("<|endoftext|>").startswith("語\\xe8")
    assert "\ufffd" not in first + second


@pytest.mark.parametrize(("name", "text"), [("roberta", SCRIPTS), ("bert", "uninterpretable subclasses of objects")])
def test_masks_stand_beside_their_targets_in_whole_words(job, name, text):
    settings = of_text(job(name), text) | {"task.mask_probability": 0.5}
    (read,), (example,) = shown(settings), preview(settings | {"data.shuffle": False}, 1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(settings["model.name"])
    assert text in unmasked(read)
    assert read.count(tokenizer.mask_token) == example["input_ids"].count(tokenizer.mask_token_id) > 0
    assert not re.search("##|Ġ", read)


def test_only_a_chat_s_answers_are_marked_and_no_text_can_pass_for_a_mark(job):
    row = {"prompt": "Is ⟦this⟧ scored?\x1b[2J\r\u202e", "response": "No → ⟧ only\nthis."}
    settings = job("llama") | {"recipe": "sft", "data.train": write_lines("a.jsonl", [row]), "data.max_length": 99}
    assert shown(settings) == [
        "User:\nIs \\u27e6this\\u27e7 scored?\\x1b[2J\\r\\u202e\n\n"
        "Assistant:\n⟦No → \\u27e7 only\nthis.<|endoftext|>⟧\n\n"
    ]


def test_both_answers_of_a_preference_are_marked(job):
    row = {"prompt": "Pick.", "chosen": "This", "rejected": "That"}
    sides = shown(job("preferences") | {"data.train": write_lines("a.jsonl", [row])})
    assert [re.findall("⟦(.*)⟧", each) for each in sides] == [["This<|endoftext|>"], ["That<|endoftext|>"]]


def test_an_encoder_s_side_is_followed_by_the_decoder_s(job):
    settings = job("bart") | {"data.train": write_lines("a.jsonl", [{"source": "the café", "target": "日本 list"}])}
    assert shown(settings) == ["<s>the café</s>\n→ ⟦<s>日本 list</s>⟧"]


@pytest.mark.parametrize(
    ("labels", "named"),
    [(["good", "bad"], "good"), ([["red", "blue"], ["green"]], "blue, red"), ([3.8, 0.25], "3.8")],
)
def test_labels_are_shown_by_name(job, labels, named):
    rows = [{"text": "subclasses", "label": label} for label in labels]
    assert shown(job("labels") | {"data.train": write_lines("a.jsonl", rows)}) == [
        f"[CLS] subclasses [SEP]\n→ ⟦{named}⟧"
    ]


def test_a_tag_follows_its_whole_word(job):
    row = {"text": ["uninterpretable", "list"], "label": ["B-X", "O"]}
    settings = job("tags") | {"data.train": write_lines("a.jsonl", [json.dumps(row)])}
    assert len(preview(settings, 1)[0]["input_ids"]) > 4
    assert shown(settings) == ["[CLS] ⟦uninterpretable→B-X⟧ ⟦list→O⟧ [SEP]"]


def test_a_pair_is_shown_with_its_score(job):
    rows = [{"anchor": "a list", "positive": text, "score": score} for text, score in [("a set", 0.8), ("an int", 0.1)]]
    sides = shown(job("embeddings") | {"data.train": write_lines("a.jsonl", rows)})
    assert sides == ["[CLS] a list [SEP]", "[CLS] a set [SEP]\n→ ⟦0.8⟧"]

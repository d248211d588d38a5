"""The faster tokenizer is used only where it gives the same ids."""

import json

import pytest
from tokenizers import Tokenizer, normalizers
from transformers import AutoTokenizer

from accel_train.data.ragged import Ragged
from accel_train.data.records import Record
from accel_train.data.tokens import encoding
from accel_train.data.tokens.encoding import Encoder
from accel_train.data.tokens.fast_bpe import FastBpe

ODD = [
    "",
    " ",
    "<|endoftext|>",
    "a <think> b<|endoftext|>",
    "e\u0301 \u212b",
    "日本語の's",
    "x\u088f's",
    "\U00016d67" * 2,
]


@pytest.fixture
def tokenizer(tiny):
    own = AutoTokenizer.from_pretrained(tiny("llama"))
    own.add_tokens(["<think>"])
    return own


def column(encoder, texts):
    return encoder.column([Record({"text": text}, "") for text in texts], "text", markers=[0]).tolist()


@pytest.mark.parametrize("parse", [False, True])
@pytest.mark.parametrize("normalizer", [None, normalizers.NFC()], ids=["plain", "composing"])
def test_it_gives_the_tokenizers_own_ids(tokenizer, sample, parse, normalizer, monkeypatch):
    monkeypatch.setattr(encoding, "FAST_AFTER_CHARACTERS", 0)
    tokenizer.backend_tokenizer.normalizer = normalizer
    texts = [*sample("prose.txt", 200), *ODD, *(f"a{chr(code)}'s" for code in range(0x800, 0xD00))]
    encoder = Encoder(tokenizer, parse_special_tokens=parse)
    assert column(encoder, texts) == [encoder.unframed(encoder.ids(text), [0]) for text in texts]
    assert encoder._fast is not None


def test_a_tokenizer_that_it_gets_wrong_or_does_not_know_is_left_alone(tokenizer, tiny):
    backend = tokenizer.backend_tokenizer
    assert FastBpe.of(AutoTokenizer.from_pretrained(tiny("bert")).backend_tokenizer) is None
    definition = json.loads(backend.to_str())
    definition["model"]["end_of_word_suffix"] = "s"
    assert FastBpe.of(Tokenizer.from_str(json.dumps(definition))) is None


def test_it_is_dropped_once_a_sample_differs(tokenizer, monkeypatch):
    monkeypatch.setattr(encoding, "FAST_AFTER_CHARACTERS", 0)
    encoder = Encoder(tokenizer, parse_special_tokens=False)
    monkeypatch.setattr(encoder._fast, "_ids", lambda texts: Ragged.of([[1]] * len(texts)))
    assert column(encoder, ["some words"]) == [encoder.ids("some words")]
    assert encoder._fast is None

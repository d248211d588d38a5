"""Tokens stand for as many bytes as their text has, whatever the kind of tokenizer."""

import numpy as np
import pytest
import transformers as tf

from accel_train.data.tokens.byte_counts import ByteCounter
from accel_train.data.tokens.encoding import Encoder, PromptTokens
from accel_train.data.tokens.token_bytes import TokenBytes
from accel_train.generation.prompt import Continuation

LATIN = "The naïve café (a well-known one) isn't unbelievably far, says Zoë."
JAPANESE = "今日は良い天気ですね。カタカナも、書きます。"
UNSEEN = "Emoji 🙂 and\ttabs,  two spaces\nand 한글."


def trained(empty, size):
    return empty.train_new_from_iterator([[LATIN, JAPANESE] * 2], size, show_progress=False)


def with_byte_fallback():
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{each:02X}>" for each in range(256)), *"▁aenté日", "▁a", "▁t"]
    return tf.LlamaTokenizer(vocab={piece: at for at, piece in enumerate(pieces)}, merges=[("▁", "a"), ("▁", "t")])


KINDS = {
    "byte level": lambda: trained(tf.GPT2Tokenizer(), size=290),
    "byte level with a first space": lambda: trained(tf.GPT2Tokenizer(add_prefix_space=True), size=290),
    "byte fallback": with_byte_fallback,
    "unigram": lambda: trained(tf.T5Tokenizer(extra_ids=0), size=80),
    "wordpiece": lambda: trained(tf.BertTokenizer(do_lower_case=False), size=110),
    "suffix": lambda: trained(tf.OpenAIGPTTokenizer(), size=110),
}


@pytest.mark.parametrize("kind", ["byte level", "byte fallback"])
def test_the_tokens_bytes_join_to_the_text(kind):
    tokenizer, text = KINDS[kind](), f"{UNSEEN} \ufffd{JAPANESE}"
    ids, decoded = tokenizer.encode(text, add_special_tokens=False), TokenBytes(tokenizer.backend_tokenizer)
    assert b"".join(map(decoded.after, [None, *ids], ids)) == text.encode()
    assert b"".join(map(decoded.within_text, ids)).removeprefix(b" ") == text.encode()


@pytest.mark.parametrize("last", ["", "a", "aa"])
def test_a_continuation_is_whole_wherever_the_prompts_characters_are_cut(last):
    encoder = Encoder(with_byte_fallback(), parse_special_tokens=False)
    prompt = encoder.ids("한" * 20 + last)
    new = encoder.ids("한" * 20 + last + "글 a")[len(prompt) :]
    assert Continuation(PromptTokens(prompt, owes_space=False), encoder).text(new) == "글 a"


@pytest.mark.quick
@pytest.mark.parametrize("kind", KINDS)
def test_the_bytes_are_those_of_the_text(kind):
    tokenizer = KINDS[kind]()
    tokenizer.add_tokens(["<end>"], special_tokens=True)
    tokenizer.add_tokens(["ßøß"])
    counter, end = ByteCounter(tokenizer), tokenizer.convert_tokens_to_ids("<end>")
    latin = "The cafe (a well-known one) isn't far, says Zoe." if kind == "suffix" else LATIN  # it strips accents
    added = "oneßøß" if kind == "unigram" else "one ßøß"  # T5's drops a space there
    for text in [latin, JAPANESE, added, *([UNSEEN] if kind.startswith("byte") else [])]:
        ids = tokenizer.encode(text, add_special_tokens=False)
        tokens = np.array([end, *ids, end, *ids, end])
        sizes, is_text = counter.count(tokens[:-1], tokens[1:])
        assert sizes.sum() == 2 * len(text.encode()), tokenizer.tokenize(text)
        assert is_text.tolist() == 2 * ([True] * len(ids) + [False])

import json
import random
from collections import Counter

import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from accel_train.data.records import Record
from accel_train.data.tokens import long_texts
from accel_train.data.tokens.encoding import Encoder
from accel_train.errors import UserError

JAPANESE = ["頭痛", "がする", "患者", "は", "昨日", "から", "発熱", "。", "、", "ｶﾞ", "か\u3099", "検査", "を", "した"]
ENGLISH = [" the", " value", " of", " Class", "es", "'s", "'ll", ".", ",", " (", ")", " 2024", "7", " café", "e\u0301"]
AWKWARD = [" ", "\n", "\r\n", "\t", "\u00a0", "\u200b", "\0", "😀", "ﬁ", "İ", "Σ", "<unk>", "<added token>", "a", "="]
GROUPED_DIGITS = r"(?i:'s|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def text_of(seed, fragments, count=500):
    """Now and then a fragment repeats for longer than the cutter looks around."""
    draw = random.Random(seed)
    return "".join(draw.choice(fragments) * draw.choices([1, 3, 301], [200, 10, 1])[0] for _ in range(count))


def trained(kind):
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=kind == "prefixed bytes", use_regex=kind != "grouped digits")
    spaces = normalizers.Sequence([normalizers.NFKC(), normalizers.Strip(), normalizers.Replace(Regex(" +"), " ")])
    options = {"vocab_size": 400, "special_tokens": ["<unk>"], "show_progress": False}
    if kind == "wordpiece":
        made, trainer = Tokenizer(models.WordPiece(unk_token="<unk>")), trainers.WordPieceTrainer(**options)
        made.normalizer, made.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    elif kind in ("unigram", "sentencepiece"):
        made, trainer = Tokenizer(models.Unigram()), trainers.UnigramTrainer(unk_token="<unk>", **options)
        made.normalizer, made.pre_tokenizer = spaces, pre_tokenizers.Metaspace()
    elif "llama" in kind:
        made = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True, byte_fallback=True))
        options["special_tokens"] += [f"<0x{byte:02X}>" for byte in range(256)]
        made.pre_tokenizer, trainer = pre_tokenizers.Metaspace(), trainers.BpeTrainer(**options | {"vocab_size": 600})
    else:
        made, trainer = Tokenizer(models.BPE()), trainers.BpeTrainer(initial_alphabet=byte_level.alphabet(), **options)
        split = [pre_tokenizers.Split(Regex(GROUPED_DIGITS), "isolated")] if kind == "grouped digits" else []
        made.pre_tokenizer, made.post_processor = pre_tokenizers.Sequence([*split, byte_level]), processors.ByteLevel()
    made.train_from_iterator([text_of(seed, ENGLISH + JAPANESE + AWKWARD[:3], 8) for seed in range(300)], trainer)
    if kind == "llama":
        made.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if kind == "legacy llama":
        made.pre_tokenizer = None
        made.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    made.add_tokens(["<added token>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=made, unk_token="<unk>")
    if kind == "sentencepiece":  # its scores are 32-bit floats
        vocabulary = [(piece, float(np.float32(score))) for piece, score in json.loads(made.to_str())["model"]["vocab"]]
        tokenizer.backend_tokenizer.model = models.Unigram(vocabulary, 0)
    return Encoder(tokenizer, parse_special_tokens=False)


KINDS = ["wordpiece", "bytes", "prefixed bytes", "grouped digits", "unigram", "sentencepiece", "llama", "legacy llama"]


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(long_texts, "PIECE_CHARACTERS", 150)


@pytest.mark.parametrize("kind", KINDS)
def test_a_text_in_pieces_has_the_tokens_and_words_of_the_whole(kind):
    encoder = trained(kind)
    for seed, fragments in enumerate([ENGLISH, JAPANESE, ENGLISH + JAPANESE + AWKWARD, ENGLISH + AWKWARD] * 2):
        text = text_of(seed, fragments)
        whole, records = encoder.backend.encode(text), [Record({"text": each}, "a:1") for each in ("", text, "of")]
        assert encoder.column(records, "text").tolist() == [[], whole.ids, encoder.ids("of")]
        starts = encoder.words(records, "text")[1].tolist()[1]
        assert starts == (np.diff(whole.word_ids, prepend=-1) != 0).tolist()
        if (kind, fragments) != ("unigram", JAPANESE):
            assert len(list(long_texts.TextSplitter(encoder.backend).pieces(text))) > 2


def test_unigram_scores_are_the_tokenizers_own_to_the_last_bit():
    scores = -np.random.default_rng(0).uniform(1, 20, 200).astype(np.float32)
    vocabulary = [[f"piece{number}", score] for number, score in enumerate(scores.tolist())]
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.Unigram([("a", 0.0)], 0)))
    tokenizer.backend_tokenizer.model = models.Unigram(list(map(tuple, vocabulary)), 0)
    assert json.loads(Encoder(tokenizer, parse_special_tokens=False).backend.to_str())["model"]["vocab"] == vocabulary


@pytest.mark.parametrize(("kind", "fragment"), [("wordpiece", "a"), ("grouped digits", "7"), ("unigram", "頭痛")])
def test_a_huge_stretch_with_no_safe_cut_is_refused_at_its_line(kind, fragment, monkeypatch):
    monkeypatch.setattr(long_texts, "MAX_UNCUT_CHARACTERS", 1000)
    with pytest.raises(UserError, match="a:7: this record has over 1,000 characters in a row"):
        trained(kind).column([Record({"text": fragment * 2000}, "a:7")], "text")


@pytest.mark.parametrize("words", [pre_tokenizers.BertPreTokenizer(), pre_tokenizers.Metaspace()])
@pytest.mark.parametrize("seed", range(3))
def test_a_new_tokenizer_counts_the_same_words_in_passages(words, seed):
    text = "".join(random.Random(seed).choices([*ENGLISH, "  ", "\n "], k=2000))
    passages = list(long_texts.passages(text))
    assert "".join(passages) == text
    assert max(map(len, passages)) <= 150
    counted = Counter(word for passage in passages for word, _ in words.pre_tokenize_str(passage))
    assert counted == Counter(word for word, _ in words.pre_tokenize_str(text))

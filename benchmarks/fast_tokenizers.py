"""Times gigatoken and tiktoken against a byte-level BPE's own library, and counts the texts on which they differ.

python benchmarks/fast_tokenizers.py corpus.txt --model openai-community/gpt2

tiktoken has to be told how to split words, so it is given GPT-2's rule. The last column tries every character of
Unicode's first two planes in a few surroundings.
"""

import argparse
import json
import time
from pathlib import Path

import gigatoken
import tiktoken
from tokenizers import Tokenizer

from accel_train.data.tokens.fast_bpe import FastBpe

GPT2_WORDS = r"'(?:[sdmt]|ll|ve|re)| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def as_tiktoken(vocabulary: dict[str, int]) -> tiktoken.Encoding:
    shown = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    hidden = [byte for byte in range(256) if byte not in shown]
    to_byte = {chr(byte): byte for byte in shown} | {chr(256 + number): byte for number, byte in enumerate(hidden)}
    ranks = {bytes(map(to_byte.__getitem__, token)): number for token, number in vocabulary.items()}
    return tiktoken.Encoding("own", pat_str=GPT2_WORDS, mergeable_ranks=ranks, special_tokens={})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="its first 5 MB are used")
    parser.add_argument("--model", default="openai-community/gpt2")
    options = parser.parse_args()
    with options.text.open(encoding="utf-8") as file:
        lines = [line.strip() for line in file.readlines(5_000_000)]
    definition = json.loads(Tokenizer.from_pretrained(options.model).to_str()) | {"added_tokens": []}
    own, giga = Tokenizer.from_str(json.dumps(definition)), gigatoken.Tokenizer.from_json(json.dumps(definition))
    tik, checked = as_tiktoken(definition["model"]["vocab"]), FastBpe.of(own)
    ways = {
        "tokenizers": (
            lambda texts: own.encode_batch_fast(texts, add_special_tokens=False),
            lambda rows: [each.ids for each in rows],
        ),
        "tiktoken": (lambda texts: list(map(tik.encode_ordinary, texts)), list),
        "gigatoken": (giga.encode_batch, lambda rows: rows.tolist()),
        "gigatoken, checked": (checked.encode, lambda rows: rows.tolist()),
    }
    odd = [f"a{chr(code)}'s 1{chr(code)} {chr(code)}!" for code in range(0x20000) if not 0xD800 <= code < 0xE000]
    first = None
    for name, (encode, as_lists) in ways.items():
        start, rows = time.process_time(), encode(lines)
        seconds, found = time.process_time() - start, (as_lists(rows), as_lists(encode(odd)))
        first = first or (seconds, found)
        texts, characters = (
            sum(a != b for a, b in zip(*pair, strict=True)) for pair in zip(found, first[1], strict=True)
        )
        print(f"{name:<20} {first[0] / seconds:5.1f} times as fast; differs on {texts} texts, {characters} characters")


if __name__ == "__main__":
    main()

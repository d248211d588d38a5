"""Trains on a trillion tokens in sparse files, and times the host's part of a step on one of 1,024 ranks.

python benchmarks/token_files.py

The first part runs `accel-train train` on a tiny model to its first step, and again to resume, beside the same on a
million tokens. The second takes steps as one rank would, up to its collated batches. It compares them with the time in
which an H100 would train on those batches at 40% of its peak, or GPT-2 small at 500,000 tokens a second.
"""

import os
import struct
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path

from transformers import GPT2Tokenizer, LlamaConfig

from accel_train.config.resolving import resolve
from accel_train.data.corpus import find_corpus
from accel_train.data.reading.digests import SETTLING_SECONDS
from accel_train.data.sampler import MicroBatchLimit
from accel_train.models.transformers_log import relay_warnings
from accel_train.plan.plan import make_plan

RANKS, STEPS = 1024, 30
WORKLOADS = {  # tokens in an example, examples for each rank, and an H100's tokens a second
    "7B parameters": (4096, 4, 0.4 * 989e12 / (6 * 7e9)),
    "GPT-2 small": (1024, 32, 500_000),
}


def write_sparse(folder: Path, files: int, tokens: int) -> Path:
    """Writes files as llm.c does or, if one would be too long for its header, as nanoGPT does."""
    folder.mkdir()
    each = tokens // files
    header = struct.pack("<3i", 20240520, 1, each).ljust(1024, b"\0") if each < 2**31 else b""
    for number in range(files):
        with (folder / f"{number:05}.bin").open("wb") as file:
            file.write(header)
            file.truncate(len(header) + 2 * each)
    return folder


def make_model(folder: Path) -> None:
    """Its end token is not 0, which fills the files."""
    GPT2Tokenizer(vocab={"a": 0, "b": 1, "c": 2, "<|endoftext|>": 3}, merges=[]).save_pretrained(folder)
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaConfig(vocab_size=4, max_position_embeddings=4096, **shape).save_pretrained(folder)


def command(words: list[str]) -> str:
    started = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "accel_train", *words], stderr=subprocess.PIPE, text=True)
    said = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(said)
    seconds = f"{time.perf_counter() - started:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} of CPU)"
    return f"{seconds}, {usage.ru_maxrss / 1000:,.0f} MB"


def host_seconds(words: list[str]) -> float:
    settings = resolve(words).settings
    plan = make_plan(settings, find_corpus(settings))
    dataset, limit, started = plan.stages[0].train, MicroBatchLimit(tokens=16_384), time.thread_time()
    for step in islice(plan.sampler.steps(), STEPS):
        dataset.prefetch(step.indices, RANKS // 2, RANKS)
        list(dataset.micro_batches(step.indices, step.key, limit, RANKS // 2, RANKS))
    return (time.thread_time() - started) / STEPS


def main() -> None:
    relay_warnings()
    with tempfile.TemporaryDirectory() as scratch:
        make_model(Path(scratch, "model"))
        base = ["recipe=causal_lm", f"model.name={scratch}/model", "model.pretrained=false", "data.format=uint16"]
        base += [f"data.cache_dir={scratch}/cache", "task.isolate_documents=true", "train.tokens=9e11"]
        for files, tokens in [(1, 10**6), (1, 10**12), (10_000, 10**12)]:
            words = [*base, f"data.train={write_sparse(Path(scratch, f'{files}-{tokens}'), files, tokens)}"]
            time.sleep(SETTLING_SECONDS)
            run = [*words, f"output_dir={scratch}/run-{files}-{tokens}", "train.batch_size=8", "train.compile=false"]
            first, again = (command([*run, f"train.stop_after={step}"]) for step in (1, 2))
            print(f"{tokens:.0e} tokens in {files:,} files: first step {first}; resumed {again}", flush=True)
        for name, (length, examples, rate) in WORKLOADS.items():
            seconds = host_seconds([*words, f"data.max_length={length}", f"train.batch_size={RANKS * examples}"])
            print(f"{name}: {1e3 * seconds:.1f} ms on the host, {seconds * rate / (length * examples):.1%} of the step")


if __name__ == "__main__":
    main()

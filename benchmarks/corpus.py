"""Prepares a large corpus, and compares the rate with the tokenizer's own.

    python benchmarks/corpus.py                          # 100 MB, 1 GB, and 100 MB on one line
    python benchmarks/corpus.py --text corpus.txt --model google-bert/bert-base-uncased

Each case is a fork of this process, with torch imported, that does all of `accel-train prepare` from an empty cache,
and then again from the full one. The tokenizer's own rate is that of `encode_batch_fast` on lines that are already in
memory, with its results dropped. It is taken on a sample just before and just after each case.
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from transformers import AutoTokenizer, BertConfig, BertForMaskedLM, BertTokenizer

from accel_train.config.resolving import resolve
from accel_train.data.corpus import find_corpus
from accel_train.data.reading.digests import SETTLING_SECONDS
from accel_train.data.sample import sample_folder
from accel_train.models.transformers_log import relay_warnings
from accel_train.plan.plan import make_plan
from accel_train.runs.naming import identity_of

MB = 10**6
BATCH_LINES = 2000
SAMPLE_MB = 20


def synthetic_lines(folder: Path, words_a_line: int) -> list[str]:
    """About 10 MB of words, drawn as often as they occur in the built-in sample."""
    words, random = (
        np.array((sample_folder(folder) / "prose.txt").read_text("utf-8").split(), object),
        np.random.default_rng(0),
    )
    lengths = random.geometric(1 / words_a_line, 1_600_000 // words_a_line)
    return [" ".join(line) for line in np.split(random.choice(words, lengths.sum()), lengths.cumsum()[:-1])]


def repeated(lines: list[str], size: float) -> Iterator[str]:
    """That many bytes of them, numbered, so that no two are the same record."""
    for number, line in enumerate(cycle(lines)):
        yield (text := f"{number} {line}")
        if (size := size - len(text.encode()) - 1) <= 0:
            return


def make_model(folder: Path, lines: list[str]) -> None:
    tokenizer = BertTokenizer().train_new_from_iterator([lines[:2000]], 8000, show_progress=False)
    tokenizer.save_pretrained(folder)
    BertConfig(vocab_size=len(tokenizer), architectures=[BertForMaskedLM.__name__]).save_pretrained(folder)


def prepare(words: list[str]) -> int:
    settings = resolve(words).settings
    corpus = find_corpus(settings)
    identity_of(settings, corpus)
    datasets = make_plan(settings, corpus).datasets()
    return sum(len(each.cache["text"].stream) for each in datasets)


def own_seconds_a_byte(model: str, lines: list[str], size: float, clock: Callable[[], float]) -> float:
    backend, texts = AutoTokenizer.from_pretrained(model).backend_tokenizer, repeated(lines, size)
    batches = list(iter(lambda: list(islice(texts, BATCH_LINES)), []))
    start = clock()
    for batch in batches:
        backend.encode_batch_fast(batch, add_special_tokens=False)
    return (clock() - start) / size


def measure(model: str, lines: list[str], path: Path, recipe: str, cpu_time: bool) -> dict[str, float]:
    clock, size = time.process_time if cpu_time else time.perf_counter, path.stat().st_size
    words = [f"recipe={recipe}", f"model.name={model}", "model.pretrained=false", "stages=null", "train.steps=1"]
    words += ["tokenizer.vocab_size=null", f"data.train={path}", f"data.cache_dir={path.with_name('cache')}"]
    own = own_seconds_a_byte(model, lines, min(size, SAMPLE_MB * MB) / 2, clock)
    start = clock()
    tokens = prepare(words)
    cold = clock() - start
    own += own_seconds_a_byte(model, lines, min(size, SAMPLE_MB * MB) / 2, clock)
    start, read = clock(), psutil.Process().io_counters().read_chars
    prepare(words)
    return {
        "tokens": tokens,
        "seconds": cold,
        "mb_per_second": size / MB / cold,
        "tokenizer_mb_per_second": 2 / own / MB,
        "ratio": own / 2 * size / cold,
        "warm_seconds": clock() - start,
        "warm_mb_read": (psutil.Process().io_counters().read_chars - read) / MB,
    }


def in_a_fork(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Its result, and the most MB that it held at once, mapped files aside."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        future, peak = pool.submit(function, *arguments), 0
        [child] = psutil.Process().children()
        while not wait([future], timeout=0.02).done:
            memory = child.memory_info()
            peak = max(peak, memory.rss - memory.shared)
        return future.result(), peak / MB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=float, nargs="*", default=[100, 1000], metavar="MB")
    parser.add_argument("--one-line", type=float, nargs="*", default=[100], metavar="MB")
    parser.add_argument("--text", type=Path, help="its first lines are repeated to each size; by default synthetic")
    parser.add_argument("--words-a-line", type=int, default=80, help="the mean, in synthetic text")
    parser.add_argument("--model", help="whose tokenizer to use; by default a WordPiece one is trained")
    parser.add_argument("--recipe", default="bert_mlm", help="one that reads plain text, and suits the model")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock, on a busy machine")
    options = parser.parse_args()
    relay_warnings()
    with tempfile.TemporaryDirectory() as scratch:
        if options.text:
            with options.text.open(encoding="utf-8") as file:
                lines = [line.strip() for line in file.readlines(SAMPLE_MB * MB) if line.strip()]
        else:
            lines = synthetic_lines(Path(scratch), options.words_a_line)
        model = options.model or f"{scratch}/model"
        if not options.model:
            in_a_fork(make_model, Path(model), lines)
        for size, separator in [*((size, "\n") for size in options.sizes), *((size, " ") for size in options.one_line)]:
            with tempfile.TemporaryDirectory(dir=scratch) as case:
                with (path := Path(case, "corpus.txt")).open("w", encoding="utf-8") as file:
                    file.writelines(line + separator for line in repeated(lines, size * MB))
                time.sleep(SETTLING_SECONDS)  # or its digest would not be remembered
                figures, peak = in_a_fork(measure, model, lines, path, options.recipe, options.cpu_time)
            row = {"mb": size, "one_line": separator == " ", **figures, "peak_anonymous_mb": peak}
            print(
                json.dumps({key: round(value, 2) if type(value) is float else value for key, value in row.items()}),
                flush=True,
            )


if __name__ == "__main__":
    main()

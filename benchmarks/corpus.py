"""Prepares a corpus, and compares the rate with the tokenizer's own and with `datasets.map`.

    python benchmarks/corpus.py --sizes 20 200                     # ten times the bytes
    python benchmarks/corpus.py --sizes 20 --files 100 1000        # ten times the files
    python benchmarks/corpus.py --sizes 20 --words-a-line 12 --datasets
    python benchmarks/corpus.py data.deduplicate=true --model openai-community/gpt2 --recipe causal_lm

Each case is a fork of this process, with torch imported, that does all of `accel-train prepare` from an empty cache,
and then again from the full one. The tokenizer's own rate is that of `encode_batch_fast` on lines that are already in
memory, with its results dropped. It is taken on a sample just before and just after each case. `datasets` loads the
same files and maps that function over them, and gets the better of one process with threads and a process a core.
"""

import argparse
import json
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress
from itertools import cycle, islice, product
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
SAMPLE_MB, TEXT_MB = 6, 40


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


def cpu_seconds() -> float:
    return sum(os.times()[:4])


def measure(model: str, lines: list[str], folder: Path, options: argparse.Namespace) -> dict[str, float]:
    clock, size = cpu_seconds if options.cpu_time else time.perf_counter, bytes_in(folder)
    words = [f"recipe={options.recipe}", f"model.name={model}", "model.pretrained=false", "stages=null"]
    words += ["train.steps=1", "tokenizer.vocab_size=null", *options.settings]
    prepare([*words, f"data.train={folder.with_name('little.txt')}", f"data.cache_dir={folder.with_name('other')}"])
    words += [f"data.train={folder}", f"data.cache_dir={folder.with_name('cache')}"]
    own = own_seconds_a_byte(model, lines, min(size, SAMPLE_MB * MB) / 2, clock)
    start = clock()
    tokens = prepare(words)
    cold = clock() - start
    own += own_seconds_a_byte(model, lines, min(size, SAMPLE_MB * MB) / 2, clock)
    start = clock()
    prepare(words)
    return {
        "tokens": tokens,
        "seconds": cold,
        "mb_per_second": size / MB / cold,
        "tokenizer_mb_per_second": 2 / own / MB,
        "times_the_tokenizer": own / 2 * size / cold,
        "warm_seconds": clock() - start,
    }


def datasets_seconds(model: str, folder: Path, processes: int | None, cpu_time: bool) -> float:
    import datasets

    def tokenised(batch: dict[str, list[str]]) -> dict[str, list[list[int]]]:
        return {"ids": [each.ids for each in backend.encode_batch_fast(batch["text"], add_special_tokens=False)]}

    datasets.disable_progress_bars()
    backend, clock = (
        AutoTokenizer.from_pretrained(model).backend_tokenizer,
        cpu_seconds if cpu_time else time.perf_counter,
    )
    start, files = clock(), sorted(map(str, folder.iterdir()))
    rows = datasets.Dataset.from_text(files, cache_dir=str(folder.with_name(f"datasets-{processes}")))
    rows.map(tokenised, batched=True, batch_size=BATCH_LINES, num_proc=processes, remove_columns=["text"])
    return clock() - start


def bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir())


def in_a_fork(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    """Its result, and the most MB that any of its processes held at once, mapped files aside."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        future, peak = pool.submit(function, *arguments), 0
        while not wait([future], timeout=0.2).done:
            with suppress(psutil.NoSuchProcess):
                memories = [child.memory_info() for child in psutil.Process().children(recursive=True)]
                peak = max([peak, *(memory.rss - memory.shared for memory in memories)])
        return future.result(), peak / MB


def write_corpus(folder: Path, lines: list[str], size: float, files: int, separator: str) -> None:
    folder.mkdir()
    folder.with_name("little.txt").write_text("\n".join(lines[:100]), "utf-8")  # on which the imports are done
    texts, each = repeated(lines, size), math.ceil(sum(1 for _ in repeated(lines, size)) / files)
    for number in range(files):
        with (folder / f"{number:06}.txt").open("w", encoding="utf-8") as file:
            file.writelines(line + separator for line in islice(texts, each))
    time.sleep(SETTLING_SECONDS)  # or the digests would not be remembered


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", help="more settings for the run")
    parser.add_argument("--sizes", type=float, nargs="+", default=[100], metavar="MB")
    parser.add_argument("--files", type=int, nargs="+", default=[1], help="into how many each size is divided")
    parser.add_argument("--one-line", action="store_true", help="each file is a single record")
    parser.add_argument("--text", type=Path, help="its first lines are repeated to each size; by default synthetic")
    parser.add_argument("--words-a-line", type=int, default=80, help="the mean, in synthetic text")
    parser.add_argument("--model", help="whose tokenizer to use; by default a WordPiece one is trained")
    parser.add_argument("--recipe", default="bert_mlm", help="one that reads plain text, and suits the model")
    parser.add_argument("--datasets", action="store_true", help="time `datasets.map` too")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock, on a busy machine")
    options = parser.parse_args()
    relay_warnings()
    with tempfile.TemporaryDirectory() as scratch:
        if options.text:
            with options.text.open(encoding="utf-8") as file:
                lines = [line.strip() for line in file.readlines(TEXT_MB * MB) if line.strip()]
        else:
            lines = synthetic_lines(Path(scratch), options.words_a_line)
        model = options.model or f"{scratch}/model"
        if not options.model:
            in_a_fork(make_model, Path(model), lines)
        for size, files in product(options.sizes, options.files):
            with tempfile.TemporaryDirectory(dir=scratch) as case:
                write_corpus(folder := Path(case, "corpus"), lines, size * MB, files, " " if options.one_line else "\n")
                figures, peak = in_a_fork(measure, model, lines, folder, options)
                if options.datasets:
                    counts = {None, cores if (cores := len(os.sched_getaffinity(0))) > 1 else None}
                    best = min(in_a_fork(datasets_seconds, model, folder, each, options.cpu_time)[0] for each in counts)
                    figures["times_datasets"] = best / figures["seconds"]
            row = {"mb": size, "files": files, **figures, "peak_anonymous_mb": peak}
            print(json.dumps({key: round(value, 2) for key, value in row.items()}), flush=True)


if __name__ == "__main__":
    main()

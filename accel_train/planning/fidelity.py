"""How much of the text survives the tokenizer."""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from accel_train.data.corpus import Corpus
from accel_train.data.hashing import sample
from accel_train.data.tokens.cutting import passages
from accel_train.planning.dataset import Dataset
from accel_train.tasks.base import Task

_RECORDS, _TEXTS_A_RECORD, _CHARACTERS = 500, 6, 2000


class Changes(NamedTuple):
    """Of the first texts of each source, those that do not come back from their tokens as they were."""

    texts: int
    changed: int
    garbled: int
    """Changed in more than letter case and spacing."""
    example: str


def text_columns(task: Task) -> list[str]:
    labels = task.reference if task.kind.has_labels else None
    return [column.name for column in task.schema if column.kind != "label" and column.name != labels]


def unknown_rate(dataset: Dataset, corpus: Corpus) -> float:
    """The share of the training text's tokens that are the unknown token, in a sample of them."""
    task, unknown = dataset.task, dataset.task.tokenizer.unk_token_id
    if unknown in (None, task.tokenizer.eos_token_id):
        return 0.0

    def in_first_texts() -> float:
        ids = [token for text in _first_texts(corpus, text_columns(task)) for token in task.encoder.ids(text)]
        return ids.count(unknown) / max(1, len(ids))

    names = text_columns(task)
    streams = [part.cache[name].stream for part in dataset.parts for name in names if name in part.cache.columns]
    if not streams:  # the task's own columns need not hold ids
        return corpus.remembered(["unknown", task.encoder.key, names], in_first_texts)
    counts = (len(each) * np.mean(each[sample(len(each), 5000, 0)] == unknown) for each in streams if len(each))
    return float(sum(counts)) / max(1, sum(map(len, streams)))


def tokenizer_changes(task: Task, corpus: Corpus, columns: list[str]) -> Changes:
    def find() -> Changes:
        texts = list(_first_texts(corpus, columns))
        pairs = [(text, task.encoder.text(task.encoder.ids(text))) for text in texts]
        changed = [(text, back) for text, back in pairs if _words(text) != _words(back)]
        garbled = [(text, back) for text, back in changed if _letters(text) != _letters(back)]
        text, back = min(garbled or changed, key=lambda pair: len(pair[0]), default=("", ""))
        return Changes(len(texts), len(changed), len(garbled), f"{text[:200]!r} comes back as {back[:200]!r}")

    return Changes(*corpus.remembered(["changes", task.encoder.key, columns], find))


def _first_texts(corpus: Corpus, columns: list[str]) -> Iterator[str]:
    sources = range(len(corpus.names("train")))
    for source in sources:
        for record in islice(corpus.records("train", source), -(-_RECORDS // len(sources))):
            texts = passages([record.values.get(name) for name in columns])
            yield from (text[:_CHARACTERS] for text in islice(texts, _TEXTS_A_RECORD))


def _words(text: str) -> list[str]:
    return [word for word in text.strip().split(" ") if word]


def _letters(text: str) -> str:
    return text.lower().replace(" ", "")

"""How much of the text survives the tokenizer."""

from itertools import islice
from typing import NamedTuple

import numpy as np

from accel_train.data.corpus import Corpus
from accel_train.data.hashing import sample
from accel_train.tasks.base import Task
from accel_train.training.material import Material

_RECORDS, _CHARACTERS = 500, 2000


class Changes(NamedTuple):
    """Of the first texts of each source, those that do not come back from their tokens as they were."""

    texts: int
    changed: int
    garbled: int
    """Changed in more than letter case and spacing."""
    example: str


def unknown_rate(material: Material) -> float:
    """The share of the text's tokens that are the unknown token, in a sample of them."""
    tokenizer, task = material.task.tokenizer, material.task
    if tokenizer.unk_token_id in (None, tokenizer.eos_token_id):
        return 0.0
    texts = [column.name for column in task.schema if column.kind == "text"]
    streams = [part.cache[name].stream for part in material.parts for name in texts if name in part.cache.columns]
    sampled = [(len(stream), stream[sample(len(stream), 5000, 0)]) for stream in streams if len(stream)]
    unknown = sum(size * float(np.mean(ids == tokenizer.unk_token_id)) for size, ids in sampled)
    return unknown / max(1, sum(map(len, streams)))


def tokenizer_changes(task: Task, corpus: Corpus, columns: list[str]) -> Changes:
    def find() -> Changes:
        sources = range(len(corpus.names("train")))
        share = -(-_RECORDS // len(sources))
        records = (record for source in sources for record in islice(corpus.records("train", source), share))
        values = (record.values.get(name) for record in records for name in columns)
        texts = [value[:_CHARACTERS] for value in values if isinstance(value, str)]
        pairs = [(text, task.encoder.text(task.encoder.ids(text))) for text in texts]
        changed = [(text, back) for text, back in pairs if _words(text) != _words(back)]
        garbled = [(text, back) for text, back in changed if _letters(text) != _letters(back)]
        text, back = min(garbled or changed, key=lambda pair: len(pair[0]), default=("", ""))
        return Changes(len(texts), len(changed), len(garbled), f"{text[:200]!r} comes back as {back[:200]!r}")

    return Changes(*corpus.remembered(["changes", task.encoder.key, columns], find))


def _words(text: str) -> list[str]:
    return [word for word in text.strip().split(" ") if word]


def _letters(text: str) -> str:
    return text.lower().replace(" ", "")

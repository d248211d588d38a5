"""Token classification: a tag for each word, such as B-PER or a part of speech."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from accel_train import plugin
from accel_train.plugin import Batch, Column, Ragged, Record

HERE = Path(__file__).parent
ENTITY = re.compile(r"(?<!\S)B-(\S+)(?: I-\1(?!\S))*")
plugin.RECIPES.add("token_classification", HERE / "recipe.yaml")


def spaced(value: object) -> str:
    """Words or tags, from a list or a text, with one space between each."""
    items = value.split() if isinstance(value, str) else value
    if not items or not isinstance(items, list):
        raise plugin.BadRecord(f"{value!r} is not a list of words or tags")
    return " ".join("".join(str(item).split()) or "_" for item in items)


@plugin.TASKS.register("tagging")
class Tagging(plugin.Task):
    kind = plugin.ModelKind.TAGGER
    schema = (Column("text", ("tokens", "words"), spaced), Column("label", ("tags", "ner_tags", "labels"), spaced))
    reference = "label"
    sample = HERE / "sample.jsonl"

    def customise(self, corpus: plugin.Corpus | None) -> None:
        if corpus is not None:
            tags = (tag for record in corpus.training_and_held_out() for tag in str(record.values["label"]).split())
            self.set_labels(corpus.remembered("tags", lambda: sorted(set(tags))))  # a warm start reads no record

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        """A word's first token has its tag's id plus one, and the others 0."""
        (ids, firsts), tags = self.tokens(records), []
        for record, words in zip(records, ids.count(firsts), strict=True):
            if len(own := str(record.values["label"]).split()) != words:
                raise plugin.BadRecord(f"there are {words} words and {len(own)} tags", "Give each word one")
            tags += [1 + self.label_id(tag, record.place) for tag in own]
        marks = ids.like(0)
        marks.values[firsts] = tags
        return {"text": ids, "marks": marks}

    def collate(self, examples: plugin.WholeRecords, indices: np.ndarray, key: int) -> Batch:
        ids = examples.rows(indices, "text")  # cut to data.max_length
        return self.framed_batch(ids, examples.cache["marks"].rows(examples.records[indices], ids.lengths).values - 1)

    def predict(self, predictor: plugin.Predictor, inputs: Sequence[Record]) -> list[str]:
        (whole, firsts), room = self.tokens(inputs), self.data.max_length - self.encoder.frame().size
        ids, firsts = predictor.cut(whole, room), firsts[whole.column < room]
        guesses = iter(predictor.guess(self.framed_batch(ids, np.where(firsts, 0, -1))))
        return [" ".join(self.config.id2label[next(guesses)] for _ in range(words)) for words in ids.count(firsts)]

    def tokens(self, records: Sequence[Record]) -> tuple[Ragged, np.ndarray]:
        """The ids of each text, and whether each begins a word."""
        texts = [str(record.values["text"]).split() for record in records]
        words = [[self.encoder.ids(f" {word}") or [self.token_id("unk")] for word in text] for text in texts]
        ids = Ragged.of([[token for word in text for token in word] for text in words])
        return ids, Ragged.of([word for text in words for word in text]).column == 0


@plugin.METRICS.register("entity_f1")
def entity_f1(outputs: list[str], references: list[str]) -> float:
    """An entity is a B- tag and the I- tags that continue it. It counts only if its place and its type are right."""
    found, wanted = (
        {(row, tags.count(" ", 0, at.start()), at[0]) for row, tags in enumerate(side) for at in ENTITY.finditer(tags)}
        for side in (outputs, references)
    )
    return 2 * len(found & wanted) / max(1, len(found) + len(wanted))

"""Defines the task of giving each word a tag, as in named-entity recognition, and its options."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain, islice
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field

from accel_train.config.settings import WHOLE_RUN, TaskOptions
from accel_train.console import abridged
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus
from accel_train.data.hashing import Ints
from accel_train.data.labels import refuse_unfit
from accel_train.data.ragged import Ragged, span_indices
from accel_train.data.reading.reader import saved_class_names
from accel_train.data.records import Record
from accel_train.data.tags import OUTSIDE, TAGGED_TEXT, Entity, Words, are_spans, split_tag, tagged_words
from accel_train.data.tokens.cache import TokenCache
from accel_train.data.windows import WindowedRecords, Windows
from accel_train.errors import UserError
from accel_train.metrics.classes import f1_scores
from accel_train.models.kinds import ModelKind
from accel_train.registry import TASKS
from accel_train.tasks.base import Task
from accel_train.tasks.outputs import Output, Span

if TYPE_CHECKING:
    from accel_train.generation.predictor import Predictor

_WINDOWS_AT_ONCE = 32
_TAGS_SHOWN = 30


class TaggingOptions(TaskOptions):
    """Holds the options of `task.name=token_classification`."""

    labels: Annotated[list[str], WHOLE_RUN] = Field(default=[])
    """Lists the tags in order, which also names numbered tags. By default they come from `data.train`."""


@TASKS.register("token_classification")
class TokenClassification(Task[TaggingOptions, WindowedRecords]):
    """Trains a model to tag each word, by its first token. A long text is read in windows."""

    Options = TaggingOptions
    kind = ModelKind.TAGGER
    schema = TAGGED_TEXT
    sample = "tags.conll"
    reference = "label"
    training_options = ("labels",)

    @classmethod
    def reads(cls, key: str) -> bool:
        return key != "data.on_too_long" and super().reads(key)

    def customise(self, corpus: Corpus | None) -> None:
        if corpus is None:
            return
        saved = corpus.remembered(
            "saved tags", lambda: saved_class_names(corpus.sources("train")[0], self.schema, self.data)
        )
        if listed := self.options.labels or saved:
            self.config.tag_names = listed  # which the data's numbers stand for, whatever order the head has
        elif hasattr(self.config, "tag_names"):
            del self.config.tag_names
        self.set_classes(listed or _tag_set(corpus.remembered("tags", lambda: _survey(corpus))))

    def describe(self, corpus: Corpus) -> dict[str, str]:
        tags = list(self.config.id2label.values())
        lines = {"tags": abridged(tags, _TAGS_SHOWN)}
        if all(tag.isdecimal() for tag in tags):
            lines["entities"] = "none, as the tags are numbers; name them in order with task.labels=O,B-PER,I-PER"
        return lines

    def encoding_options(self) -> object:
        return [self.config.label2id, getattr(self.config, "tag_names", None)]

    def encode(self, records: Sequence[Record]) -> dict[str, Ragged]:
        """In `marks`, a word's first token has its tag's id plus one, and the other tokens 0."""
        words, tags = zip(*(tagged_words(record.values) for record in records), strict=True)
        ids, is_first = self._tokens(words)
        marks = ids.like(0)
        marks.values[is_first] = [
            1 + self.label_id(self._name(tag), record.place)
            for record, own in zip(records, tags, strict=True)
            for tag in own
        ]
        return {"text": ids, "marks": marks}

    def examples(self, cache: TokenCache) -> WindowedRecords:
        return WindowedRecords(cache, self.data.max_length, self.data.max_length - self._room)

    def collate(self, examples: WindowedRecords, indices: Ints, key: int) -> Batch:
        windows = examples.windows(indices)
        return self.framed_batch(
            examples.rows(windows, "text"), examples.rows(windows, "marks").values * windows.is_labelled - 1
        )

    def question(self, record: Record) -> tuple[Record, str]:
        words, entities = self._wanted(record)
        text = words.text if are_spans(record.values["label"]) else [words.text[slice(*at)] for at in words.bounds]
        return record._replace(values={"text": text}), _marked(words.text, entities)

    def predict(self, predictor: Predictor, inputs: Sequence[Record]) -> list[Output]:
        texts = [Words.of(record.values["text"]) for record in inputs]
        tags = (self.config.id2label[guess] for guess in self._guesses(predictor, texts))
        found = [self._entities(words, islice(tags, len(words.bounds))) for words in texts]
        return [
            Output(_marked(words.text, entities), spans=[Span(*each) for each in entities])
            for words, entities in zip(texts, found, strict=True)
        ]

    def score_outputs(self, outputs: Sequence[Output], records: Sequence[Record]) -> dict[str, float]:
        """An entity is right if its start, its end and its type are."""
        if all(tag.isdecimal() for tag in self.config.label2id):
            return {}
        kinds = {
            "entity" if self._has_no_types else split_tag(tag)[1] for tag in self.config.label2id if tag != OUTSIDE
        }
        sides = [each.spans or () for each in outputs], [self._wanted(record)[1] for record in records]
        found, wanted = (
            [((row, start, end), kind) for row, own in enumerate(side) for start, end, kind in own] for side in sides
        )
        return f1_scores(found, wanted, sorted(kinds))

    def judged_by(self, metrics: Collection[str]) -> Sequence[str]:
        return ["f1"] if "f1" in metrics else super().judged_by(metrics)

    def usage(self) -> str:
        return 'A word has the tag of its first token, so give the pipeline `aggregation_strategy="first"`.'

    def _wanted(self, record: Record) -> tuple[Words, list[Entity]]:
        words, tags = tagged_words(record.values)
        return words, self._entities(words, map(self._name, tags))

    def _name(self, tag: str | int) -> str:
        names = getattr(self.config, "tag_names", None) or self.config.id2label
        is_a_number = isinstance(tag, int) and tag < len(names) and str(tag) not in self.config.label2id
        if is_a_number:
            return names[tag]
        return str(tag) if str(tag) in self.config.label2id else self._by_key.get(_key(str(tag)), str(tag))

    def _entities(self, words: Words, tags: Iterable[str]) -> list[Entity]:
        return words.entities([f"{tag}-entity" if self._has_no_types and tag != OUTSIDE else tag for tag in tags])

    def _tokens(self, texts: Sequence[Words]) -> tuple[Ragged, np.ndarray]:
        """Returns the ids, and whether each begins a word. Words are tokenised apart, so each has a first token."""
        spelled = [words.spelled() for words in texts]
        distinct = list(dict.fromkeys(chain.from_iterable(spelled)))
        encodings = self.encoder.backend.encode_batch_fast(distinct, add_special_tokens=False)
        ids = {word: each.ids or [self.token_id("unk")] for word, each in zip(distinct, encodings, strict=True)}
        by_word = Ragged.of([ids[word] for words in spelled for word in words])
        lengths = np.array([sum(len(ids[word]) for word in words) for words in spelled])
        return Ragged(by_word.values, lengths), by_word.column == 0

    def _guesses(self, predictor: Predictor, texts: Sequence[Words]) -> Iterator[int]:
        ids, is_first = self._tokens(texts)
        every = Windows.over(ids.lengths, self._room)
        for start in range(0, len(every.texts), _WINDOWS_AT_ONCE):
            windows = every.part(slice(start, start + _WINDOWS_AT_ONCE))
            places = span_indices(ids.starts[windows.texts] + windows.starts, windows.lengths)
            targets = np.where(is_first[places] & windows.is_labelled, 0, -1)
            yield from predictor.guess(self.framed_batch(Ragged(ids.values[places], windows.lengths), targets))

    @cached_property
    def _has_no_types(self) -> bool:
        return self.config.label2id.keys() <= {*"BIES", OUTSIDE}

    @cached_property
    def _by_key(self) -> dict[tuple[str, str], str]:
        return {_key(tag): tag for tag in self.config.label2id}

    @cached_property
    def _room(self) -> int:
        self.require_length("max_length", (framing := self.encoder.frame().size) + 1)
        return self.data.max_length - framing


def _key(tag: str) -> tuple[str, str]:
    """Returns what the spellings of one tag have in common, such as `B-PER` and `B_per`."""
    prefix, kind = split_tag(tag)
    return prefix, kind.casefold()


def _survey(corpus: Corpus) -> list[tuple[str | int, str]]:
    """Returns each tag with the place where it first stands, the commonest first."""
    counts, places = Counter[str | int](), dict[str | int, str]()
    for record in corpus.training_and_held_out():
        counts.update(tags := tagged_words(record.values)[1])
        places = dict.fromkeys(tags, record.place) | places if not places.keys() >= set(tags) else places
    return [(tag, places[tag]) for tag, _ in counts.most_common()]


def _tag_set(found: Sequence[tuple[str | int, str]]) -> list[str]:
    """Puts O first. Under IOB each type gets both its tags, since other records may have a longer or shorter entity."""
    places = {str(tag): place for tag, place in found if tag != OUTSIDE}
    refuse_unfit(list(places), are_tags=True)
    parts = list(map(split_tag, places))
    prefixes, bare = {prefix for prefix, _ in parts}, [kind for prefix, kind in parts if not prefix]
    if bare and "B" in prefixes:
        raise UserError(
            f"{places[bare[0]]}: {bare[0]!r} is no tag like the others, which are O or begin with B- or I-. Correct "
            "it, or remove its line if that is a title or a header. If it is a tag, list them all in task.labels."
        )
    if bare:
        return sorted((str(tag) for tag, _ in found), key=lambda tag: (tag != OUTSIDE, tag.zfill(9 * tag.isdecimal())))
    kinds = sorted({kind.casefold(): kind for _, kind in reversed(parts)}.values())  # each in its commonest spelling
    return [OUTSIDE, *(f"{prefix}-{kind}" for kind in kinds for prefix in sorted(prefixes | {"B", "I"}))]


def _marked(text: str, entities: Sequence[Entity]) -> str:
    """Writes `I live in [New York](location).`"""
    parts, at = [], 0
    for start, end, kind in entities:
        parts.append(f"{text[at:start]}[{text[start:end]}]({kind})")
        at = end
    return "".join([*parts, text[at:]])

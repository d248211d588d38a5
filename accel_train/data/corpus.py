"""Holds the records of a run, and splits them into training, validation and test."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property, partial
from itertools import accumulate, chain, compress, islice, pairwise, repeat
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_train.config.privacy import DATA_KEYS, require_secrets
from accel_train.config.settings import DataSettings, Settings
from accel_train.console import warn
from accel_train.data import survey
from accel_train.data.cache_folder import cached_folder, cached_json
from accel_train.data.chat.columns import UNREAD_IN_0_1
from accel_train.data.data_files import SPLITS, DataFiles, Split
from accel_train.data.deduplication import Dropped, Hashes, write_dropped
from accel_train.data.file_choice import Budget
from accel_train.data.hashing import Ints, key_of, permute
from accel_train.data.reading.sources import Source, search
from accel_train.data.records import Chunk, Record, Schema
from accel_train.data.sample import sample_folder
from accel_train.data.shards import Shard, ShardJob
from accel_train.data.source_reader import SourceReader
from accel_train.data.strata import has_classes, write_held_out
from accel_train.data.survey import SourceStats, Survey, holdout_threshold
from accel_train.data.tokens.token_files import RECORD_TOKENS, TokenFiles, needs_records
from accel_train.data.workers import Workers
from accel_train.errors import UserError
from accel_train.files import fingerprint
from accel_train.registry import TASKS

_DRAWS_AT_ONCE = 1 << 16
_FLAGS_AT_ONCE = 1 << 18


class Corpus:
    """A corpus is a run's records. A method's `source` is an index into `names(split)`; None means all, in order.

    Whatever counts records needs the sources' surveys. Tokenising makes those in passing, so it had better come first.
    """

    def __init__(
        self,
        settings: DataSettings,
        schema: Schema,
        seed: int,
        *,
        filtered: bool = True,
        workers: Workers | None = None,
        budget: Budget | None = None,
    ) -> None:
        """Finds the sources, and reads no record yet."""
        self._settings, self.schema, self._seed = settings, schema, seed
        self.cache, self.workers = settings.cache, workers or Workers()
        self._files = DataFiles(settings, schema, self.workers, filtered=filtered)
        self._reader = SourceReader(settings, schema, self._files, self.workers, budget)
        self._survey = self._reader.survey
        self._refuse_what_needs_records()

    @property
    def digests(self) -> dict[Split, list[str]]:
        return self._reader.digests

    @cached_property
    def as_in_0_1(self) -> "Corpus":
        """Gives the sources as release 0.1 read them: with every file of their folders, and fewer columns of chats."""
        schema = tuple(column for column in self.schema if column not in UNREAD_IN_0_1)
        leaves_out_files = any(source.left_out for split in SPLITS for source in self._files.sources[split])
        if schema == tuple(self.schema) and not leaves_out_files:
            return self
        return Corpus(self._settings, schema, self._seed, filtered=False, workers=self.workers)

    def sources(self, split: Split) -> list[Source]:
        """Returns the sources that `data.<split>` names, with the files that the run reads."""
        return self._reader.sources[split]

    def unchosen(self) -> list[tuple[Source, Source]]:
        """Returns each training source that has more files than the budget needs: as it is read, and whole."""
        pairs = zip(self._reader.sources["train"], self._files.sources["train"], strict=True)
        return [(chosen, whole) for chosen, whole in pairs if len(chosen.files) < len(whole.files)]

    def names(self, split: Split, source: int | None = None) -> list[str]:
        """Returns the sources as typed. Those of held-out records are the training ones."""
        return [self._files.sources[self._origin(split)][each].name for each in self._chosen(split, source)]

    def is_held_out(self, split: Split) -> bool:
        return self._origin(split) != split

    def also_trained_on(self, split: Split) -> list[str]:
        """Returns the files of `data.<split>` that `data.train` reads too, as it names them outright."""
        return [] if self._settings.deduplicate else self._files.also_trained_on(split)

    def count(self, split: Split, source: int | None = None) -> int:
        """Returns the number of records in the split "train", "validation" or "test"."""
        return sum(self._count(split, each) for each in self._chosen(split, source))

    def records(self, split: Split, source: int | None = None) -> Iterator[Record]:
        """Yields the `Record`s of a split."""
        return chain.from_iterable(self._records(split, each) for each in self._chosen(split, source))

    def first_records(self, split: Split, source: int, count: int) -> Iterator[Record]:
        """Yields the first of a source's files, held out or not, which takes no survey. They count as training ones."""
        if self.is_held_out(split) or self._reader.sources[split][source].holds_ids:
            return iter(())
        return islice(self._reader.records(split, source), count)

    def training_and_held_out(self) -> Iterator[Record]:
        """Yields the records to find labels in, so that a rare label counts on either side of the split."""
        return chain(self.records("train"), self.records("validation") if self.is_held_out("validation") else ())

    def sampled(self, records: Iterator[Record], total: int, most: int | None) -> Iterator[Record]:
        """Yields a seeded sample of `most` of these `total` records, in their order."""
        if most is None or most >= total:
            return records
        spans = (np.arange(start, min(start + _DRAWS_AT_ONCE, total)) for start in range(0, total, _DRAWS_AT_ONCE))
        return compress(records, chain.from_iterable(self._in_sample(span, total, most).tolist() for span in spans))

    def token_files(self, split: Split, source: int) -> TokenFiles | None:
        """Returns the split's part of a source that holds token ids. What is held out is the source's end."""
        if (files := self._token_files[self._origin(split)][source]) is None or self._origin(split) != "train":
            return files
        wanted = int(self._fraction * files.tokens)
        held_out = min(wanted, survey.MOST_HELD_OUT * RECORD_TOKENS)
        end = files.tokens - (held_out if held_out > 2 else 0)
        return files.between(0, end) if split == "train" else files.between(end, files.tokens)

    def shards(self, split: Split, source: int) -> list[Shard]:
        return self._reader.shards(split, source)

    def is_sampled(self, split: Split, source: int) -> bool:
        """Tells whether `data.max_records` leaves out some of the source's records."""
        return split == "train" and bool(self._settings.max_records) and self._quotas[source] < self._available[source]

    def kept(self, split: Split, source: int) -> Iterator[tuple[int, NDArray[np.bool_]]]:
        """Yields a flag for each record of the source's shards, a block at a time, with the shard's number."""
        drawn, is_sampled = 0, self.is_sampled(split, source)
        for number, start, end in self._blocks(split, source):
            flags = self._is_trained_on(source, start, end) if split == "train" else np.ones(end - start, bool)
            if split == "train" and self.dropped:
                flags &= self.dropped.kept(self._firsts[source] + start, self._firsts[source] + end)
            if is_sampled:
                span = np.arange(drawn, drawn := drawn + int(flags.sum()))
                flags[flags.copy()] = self._in_sample(span, self._available[source], self._quotas[source])
            yield number, flags

    @cached_property
    def dropped(self) -> Dropped | None:
        """Gives the training records that `data.deduplicate` drops."""
        if not self._settings.deduplicate:
            return None
        every = [(split, source) for split in SPLITS for source in self._named(split)]
        folder = self.workers.entry(
            self.cache,
            "surveys",
            ["dropped", [[split, self._reader.survey_key(split, each)] for split, each in every], *self._strata_key],
            ", ".join(self.names("train")),
            self._write_dropped,
            lambda: [ShardJob(shard) for each in every for shard in self.shards(*each)],
            "Reading the records",
        )
        return Dropped(folder)

    def key(self, split: Split, source: int | None = None) -> str:
        """Returns a key that changes whenever `records` could."""
        chosen = list(self._chosen(split, source))
        if self._origin(split) != "train":
            return fingerprint([self._reader.survey_key(split, each) for each in chosen])
        data, deciding = self._settings, SPLITS if self._settings.deduplicate and split == "train" else SPLITS[:1]
        every = [[self._reader.survey_key(own, each) for each in self._named(own)] for own in deciding]
        sample = split == "train" and data.max_records and [data.max_records, self._seed]
        return fingerprint([every, split, chosen, sample, *self._strata_key])

    def stats(self, split: Split) -> SourceStats:
        """Returns the total counts of the sources that `data.<split>` names."""
        return sum((self._survey(split, each).stats for each in self._named(split)), SourceStats())

    def remembered(self, key: object, find: Callable[[], object]) -> Any:
        """Returns, as JSON, what `find` learns from the training records. It is cached, so a warm start reads none."""

        def checked() -> object:
            found = find()  # it may have stopped short of the check that ends a pass
            for source in self._reader.sources["train"]:
                self._files.check_unchanged(source)
            return found

        return cached_json(self.cache, [self.key("train"), key], ", ".join(self.names("train")), checked)

    def report_skips(self, splits: Iterable[Split]) -> None:
        for split in splits:
            if (stats := self.stats(split)).skipped:
                listed = "".join(f"\n  {message}" for message in stats.first_skips)
                warn(f"Bad records skipped in data.{split}: {stats.skipped:,}, starting with{listed}")

    def _refuse_what_needs_records(self) -> None:
        with_ids = [(split, each.name) for split in SPLITS for each in self._files.sources[split] if each.holds_ids]
        for split, name in with_ids:
            if [column.name for column in self.schema] != ["text"]:
                raise needs_records(name)
            for key in ("deduplicate", "max_records", "group_field") if split == "train" else ("deduplicate",):
                if getattr(self._settings, key):
                    raise UserError(f"data.{key} works on records, and {name} is one stream of token ids. Remove it.")

    @cached_property
    def _token_files(self) -> dict[Split, list[TokenFiles | None]]:
        return {
            split: [TokenFiles.of(each.files, each.name) if each.holds_ids else None for each in sources]
            for split, sources in self._reader.sources.items()
        }

    def _origin(self, split: Split) -> Split:
        return "train" if split == "validation" and not self._files.sources["validation"] else split

    def _named(self, split: Split) -> range:
        """Numbers the sources that `data.<split>` itself names."""
        return range(len(self._files.sources[split]))

    def _chosen(self, split: Split, source: int | None) -> Iterable[int]:
        return self._named(self._origin(split)) if source is None else [source]

    def _count(self, split: Split, source: int) -> int:
        if (files := self.token_files(split, source)) is not None:
            return len(files)
        if split == "train":
            return self._quotas[source]
        return len(self._validated[source]) if self.is_held_out(split) else self._survey(split, source).stats.records

    @property
    def _is_stratified(self) -> bool:
        """A group may hold several classes, and has to stay whole."""
        data = self._settings
        return data.stratify and not data.group_field and has_classes(self.schema) and bool(self._fraction)

    @property
    def _strata_key(self) -> list[str]:
        return ["stratified"] * self._is_stratified

    @property
    def _fraction(self) -> float:
        return self._reader.held_out_fraction("train")

    @cached_property
    def _candidates(self) -> list[Survey]:
        """Gives, for each training source, the records that may be held out."""
        sources = self._named("train")
        surveys = [self._survey("train", each) for each in sources]
        if not self._is_stratified:
            return surveys
        write = partial(
            write_held_out,
            sources=[partial(self._reader.records, "train", each) for each in sources],
            fraction=self._fraction,
        )
        key = ["strata", [self._reader.survey_key("train", each) for each in sources]]
        folder = cached_folder(self.cache, "surveys", key, ", ".join(self.names("train")), write)
        return [Survey(folder / str(each)) for each in sources]

    @cached_property
    def _held_out(self) -> list[Ints]:
        """Tells, for each training source, which of its candidates are held out."""
        hashes = [each.hashes for each in self._candidates]
        if self._is_stratified:
            return [np.arange(len(each)) for each in hashes]
        limit = holdout_threshold(hashes, self._fraction)
        return [np.flatnonzero(each < limit) for each in hashes]

    @cached_property
    def _validated(self) -> list[Ints]:
        """Gives the same, less any copies that `data.deduplicate` drops."""
        if not self._settings.deduplicate:
            return self._held_out
        hashes = list(map(self._held_out_hashes, self._chosen("train", None)))
        is_first = np.zeros(sum(map(len, hashes)), bool)
        is_first[np.unique(np.concatenate(hashes), axis=0, return_index=True)[1]] = True
        flags = np.split(is_first, np.cumsum(list(map(len, hashes)))[:-1])
        return [places[own] for places, own in zip(self._held_out, flags, strict=True)]

    def _held_out_hashes(self, source: int) -> Hashes:
        candidates = self._candidates[source].candidates
        return Chunk([candidates[place] for place in self._held_out[source].tolist()], 0).wide_hashes()

    @cached_property
    def _firsts(self) -> list[int]:
        """Gives the number of each training source's first record, counting through them all, and then the total."""
        return list(
            accumulate((self._survey("train", each).stats.records for each in self._chosen("train", None)), initial=0)
        )

    @cached_property
    def _available(self) -> list[int]:
        counts = np.diff(self._firsts) - list(map(len, self._held_out))
        return (counts - self.dropped.copies - self.dropped.scored if self.dropped else counts).tolist()

    @cached_property
    def _quotas(self) -> list[int]:
        """Gives each training source's part of `data.max_records`, in proportion to its size."""
        total, most = sum(self._available), self._settings.max_records
        if most is None or most >= total:
            return self._available
        ends = [end * most // total for end in accumulate(self._available, initial=0)]
        return [end - start for start, end in pairwise(ends)]

    def _in_sample(self, numbers: Ints, total: int, most: int) -> NDArray[np.bool_]:
        return permute(numbers, total, key_of(self._seed, total)) < most

    def _blocks(self, split: Split, source: int) -> Iterator[tuple[int, int, int]]:
        """Yields a shard's number, and where some of its records start and end among the source's."""
        for number, (first, last) in enumerate(
            pairwise(accumulate(self._survey(split, source).shard_records, initial=0))
        ):
            for start in range(first, last, _FLAGS_AT_ONCE):
                yield number, start, min(start + _FLAGS_AT_ONCE, last)

    def _is_trained_on(self, source: int, start: int, end: int) -> NDArray[np.bool_]:
        held_out, flags = (
            self._candidates[source].numbers[self._held_out[source]],
            np.ones(end - start, bool),
        )
        flags[held_out[(start <= held_out) & (held_out < end)] - start] = False
        return flags

    def _write_dropped(self, folder: Path) -> None:
        def contents(split: Split, source: int) -> Iterator[tuple[int, int, Hashes]]:
            firsts = list(accumulate(self._survey(split, source).shard_records, initial=0))
            for number, start, end in self._blocks(split, source):
                hashes = Survey(self.shards(split, source)[number].survey_folder).contents
                yield start, end, hashes[start - firsts[number] : end - firsts[number]]

        def training() -> Iterator[tuple[Ints, Hashes]]:
            for source in sources:
                for start, end, hashes in contents("train", source):
                    places = np.flatnonzero(self._is_trained_on(source, start, end))
                    yield self._firsts[source] + start + places, hashes[places]

        sources = self._chosen("train", None)
        given = (each for split in SPLITS[1:] for at in self._named(split) for *_, each in contents(split, at))
        total = sum(self.stats(split).records for split in SPLITS)
        scored = chain(map(self._held_out_hashes, sources), given)
        write_dropped(folder, scored, training(), np.diff(self._firsts).tolist(), total)

    def _records(self, split: Split, source: int) -> Iterator[Record]:
        if (files := self.token_files(split, source)) is not None:
            return iter(files)
        if self.is_held_out(split):
            return (self._candidates[source].candidates[place] for place in self._validated[source].tolist())
        self._survey(split, source)  # which finds any fault before a record is given out
        flags = chain.from_iterable(each.tolist() for _, each in self.kept(split, source))
        return compress(self._reader.records(split, source), chain(flags, repeat(False)))


def find_corpus(settings: Settings, budget: Budget | None = None) -> Corpus:
    """Returns the run's data, which is the built-in sample in a demo that names none. A `budget` overrules its own."""
    require_secrets(settings, DATA_KEYS)
    data, task = settings.data, TASKS[settings.task.name]
    try:
        data.cache.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"data.cache_dir={data.cache} cannot be made: {error.strerror}. Give another folder.") from None
    if not data.train:
        if not settings.demo:
            raise UserError("data.train is not given. Add data.train=PATH, or demo=true for the built-in sample.")
        data = data.model_copy(update={"train": [str(sample_folder(data.cache) / task.sample)]})
    workers, budget = Workers(settings.prepare, settings.plugins), budget or Budget.of(settings, task.schema)
    return Corpus(data, task.schema, settings.seed, workers=workers, budget=budget)


def find_held_out(settings: Settings) -> Corpus:
    """Returns the corpus for scoring the records that training held out. It does without test data that has gone.

    Test data that is still there counts, since its files were left out of the training folders.
    """
    has_folders = settings.data.test and not all(search(entry, "data.train").is_named for entry in settings.data.train)
    test = list(filter(_is_there, settings.data.test)) if has_folders else []
    return find_corpus(settings.replacing(data={"test": test}, prepare={"executor": "local"}))  # a model outlives Ray


def _is_there(entry: str) -> bool:
    try:
        return bool(search(entry, "data.test").files)
    except UserError:
        return False

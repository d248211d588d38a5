"""Makes the token cache of a split's source: an index over the shards, which are tokenised unless they are cached."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import numpy as np

from accel_train.data.cache_folder import note_parts
from accel_train.data.corpus import Corpus, Split
from accel_train.data.progress import Meter
from accel_train.data.records import chunks
from accel_train.data.shards import ShardJob
from accel_train.data.tokens.building import Encoding, write_shard
from accel_train.data.tokens.cache import VERSION, TokenCache
from accel_train.data.tokens.index import IndexWriter
from accel_train.files import fingerprint


class Preparation:
    """Tokenises one split. All its sources' shards are made together, since the held-out records depend on them all."""

    def __init__(self, corpus: Corpus, split: Split, encoding: Encoding) -> None:
        self._corpus, self._split = corpus, split
        self._encoding = replace(encoding, keep_records=split != "train")
        self._key = fingerprint([VERSION, encoding.key, self._encoding.keep_records])
        self._jobs = cache(self._find_jobs)

    def tokens(self, source: int | None) -> TokenCache:
        """Returns the cache of one source or, with None, of all end to end."""
        corpus, split, encoding = self._corpus, self._split, self._encoding
        origin = f"{', '.join(corpus.names(split, source))} ({encoding.purpose})"
        folder = corpus.workers.entry(
            corpus.cache,
            "tokens",
            [self._key, corpus.key(split, source)],
            origin,
            partial(self._index_held_out if corpus.is_held_out(split) else self._index, source),
            lambda: [job for each in range(len(corpus.sources(split))) for job in self._jobs(each)],
            f"Tokenising the {split} records",
            tool=encoding,
        )
        return TokenCache.open(folder)

    def _find_jobs(self, source: int) -> list[ShardJob]:
        jobs = [ShardJob(shard, self._key) for shard in self._corpus.shards(self._split, source)]
        return list(self._sampled(jobs, source)) if self._corpus.is_sampled(self._split, source) else jobs

    def _sampled(self, jobs: list[ShardJob], source: int) -> Iterator[ShardJob]:
        """Narrows the jobs to the sample, which may be a tiny part of the corpus."""
        for number, blocks in groupby(self._corpus.kept(self._split, source), itemgetter(0)):
            if (kept := np.concatenate([flags for _, flags in blocks])).any():
                yield replace(jobs[number], only=np.packbits(kept).tobytes())

    def _index(self, source: int | None, draft: Path) -> None:
        corpus, split, index, used = self._corpus, self._split, IndexWriter(draft), []
        for each in range(len(corpus.sources(split))) if source is None else [source]:
            shards = [job.folders[0] for job in self._jobs(each)]
            if corpus.is_sampled(split, each):
                for shard in shards:
                    index.begin(shard)
                    index.take()
            else:
                for number, blocks in groupby(corpus.kept(split, each), itemgetter(0)):
                    index.begin(shards[number])
                    for _, flags in blocks:
                        index.take(flags)
            used += shards
        index.finish()
        note_parts(draft, used, needed=True)

    def _index_held_out(self, source: int | None, draft: Path) -> None:
        """These few records are tokenised apart from their shards, since a task may score otherwise than it trains."""
        (shard := draft / "shard").mkdir()
        write_shard(shard, chunks(self._corpus.records(self._split, source)), self._encoding, Meter(0))
        index = IndexWriter(draft)
        index.begin(shard)
        index.take()
        index.finish()
        note_parts(draft, [], needed=True)

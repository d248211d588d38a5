"""Pads a batch to one of a few sizes, since a CUDA graph is recorded anew for each."""

from dataclasses import replace

import numpy as np

from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged


def in_buckets(batch: Batch) -> Batch:
    """Adds unlabelled sequences at the end, none longer than its longest, until sequences and tokens fill buckets."""
    sides, count = [each for each in (batch.tokens, batch.source) if each], len(batch.tokens.lengths)
    added = _bucket(count) - count
    while any(_shortfall(side, added) > added * side.lengths.max() for side in sides):
        added = _bucket(count + added + 1) - count
    if not added:
        return batch
    tokens = _filled(batch.tokens, added)

    def extended(values: Ints) -> Ints:
        return np.pad(values, (0, len(tokens.values) - len(values)))

    return replace(
        batch,
        tokens=tokens,
        source=batch.source and _filled(batch.source, added),
        positions=None if batch.positions is None else extended(batch.positions),
        token_types=None if batch.token_types is None else extended(batch.token_types),
    )


def bucketed_tokens(batch: Batch, *, padded: bool) -> int:
    """Counts the tokens that it takes memory for in its buckets. If `padded`, each sequence takes the longest's."""
    batch = in_buckets(batch)
    if not padded:
        return batch.token_count
    sides = (each.lengths for each in (batch.tokens, batch.source) if each)
    return sum(len(lengths) * 2 ** int(lengths.max() - 1).bit_length() for lengths in sides)


def _bucket(size: int) -> int:
    """Rounds up to a power of two, or to one and a half times one."""
    power = 2 ** (size - 1).bit_length()
    return power * 3 // 4 if size <= power * 3 // 4 else power


def _shortfall(side: Ragged, sequences: int) -> int:
    """Returns how many tokens fill its bucket, with at least one for each of these sequences."""
    return _bucket(len(side.values) + sequences) - len(side.values)


def _filled(side: Ragged, sequences: int) -> Ragged:
    tokens = _shortfall(side, sequences)
    lengths = (tokens + np.arange(sequences)) // sequences
    return Ragged(np.pad(side.values, (0, tokens)), np.concatenate([side.lengths, lengths]))

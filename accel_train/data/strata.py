"""Holds out the same share of each class, so that chance cannot leave a rare one unscored."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accel_train.data import survey
from accel_train.data.hashing import Bits, Ints
from accel_train.data.labels import class_key
from accel_train.data.records import Record, Schema, chunks

_SMALLEST_CLASS = 10
"""Rarer labels, such as scores, are pooled: one record from each would be a large part of the data."""


def has_classes(schema: Schema) -> bool:
    return any(each.name == "label" and each.kind in ("label", "labels") and not each.are_tags for each in schema)


def write_held_out(folder: Path, sources: Sequence[Callable[[], Iterator[Record]]], fraction: float) -> None:
    """Writes a survey for each source, whose candidates are its held-out records. It reads them twice."""
    keys, strata, hashes, sizes = dict[object, int](), array("q"), array("Q"), []
    for read in sources:
        for chunk in chunks(read()):
            labels = (class_key(each.label_name or each.values.get("label")) for each in chunk.records)
            strata.extend(keys.setdefault(label, len(keys)) for label in labels)
            hashes.frombytes(chunk.hashes().tobytes())
        sizes.append(len(strata))
    every = np.frombuffer(hashes, np.uint64)
    chosen = _lowest_of_each(every, np.frombuffer(strata, np.int64), min(fraction, survey.MOST_HELD_OUT / len(every)))
    parts = zip(sources, np.split(chosen, sizes[:-1]), np.split(every, sizes[:-1]), strict=True)
    for number, (read, flags, own) in enumerate(parts):
        survey.write_chosen(folder / str(number), list(compress(read(), flags)), own[flags], np.flatnonzero(flags))


def _lowest_of_each(hashes: Bits, strata: Ints, fraction: float) -> NDArray[np.bool_]:
    """Copies share a hash, so they count as one record, and stay on one side."""
    hashes, firsts, copies = np.unique(hashes, return_index=True, return_inverse=True)
    strata = strata[firsts]
    strata = np.where(np.bincount(strata)[strata] < _SMALLEST_CLASS, -1, strata)
    _, strata, sizes = np.unique(strata, return_inverse=True, return_counts=True)
    wanted = np.maximum(np.rint(fraction * sizes), sizes >= _SMALLEST_CLASS).astype(np.int64).clip(max=sizes - 1)
    limits = hashes[np.lexsort((hashes, strata))][sizes.cumsum() - sizes + wanted]
    return (hashes < limits[strata])[copies]

"""Records a chunk at a time, so that a pass over any corpus takes little memory."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from accel_train.data.hashing import Bits
from accel_train.data.schema import Record, Value
from accel_train.garbage import rarely_collected

CHARACTERS = 1 << 20  # enough to keep the tokenizer's threads busy, at some 100 MB of its objects
RECORDS = 8192


class Chunk(NamedTuple):
    records: list[Record]
    characters: int

    def hashes(self, *, by_group: bool = False) -> Bits:
        """Of each record's content or, `by_group`, of its group if it has one."""
        texts = (
            each.group if by_group and each.group is not None else "\0".join(map(_spelled, each.values.values()))
            for each in self.records
        )
        digests = [hashlib.sha256(text.encode("utf-8", "surrogatepass")).digest() for text in texts]
        return np.frombuffer(b"".join(digests), ">u8")[::4].astype(np.uint64)


def chunks(records: Iterable[Record]) -> Iterator[Chunk]:
    """A record that fills a chunk has it to itself."""
    with rarely_collected():  # which halves the time to read
        yield from _chunks(records)


def _chunks(records: Iterable[Record]) -> Iterator[Chunk]:
    held: list[Record] = []
    total = 0
    for record in records:
        size = 0
        for value in record.values.values():
            size += len(value if type(value) is str else _spelled(value))
        if held and (total + size > CHARACTERS or len(held) == RECORDS):
            yield Chunk(held, total)
            held, total = [], 0
        held.append(record)
        total += size
    if held:
        yield Chunk(held, total)


def _spelled(value: Value) -> str:
    return value if isinstance(value, str) else json.dumps(value)

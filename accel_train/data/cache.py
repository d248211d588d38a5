"""Records as token ids on disk: written once, then memory-mapped."""

import json
import mmap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged, spans
from accel_train.data.schema import Record
from accel_train.files import read_json, write_json

Encode = Callable[[Sequence[Record]], Mapping[str, Ragged]]

VERSION = 1
"""Part of every cache key. Raise it when the files change their layout."""
_CHARACTERS_PER_CHUNK = 2_000_000  # enough to keep the tokenizer's threads busy, at some 200 MB of its objects
_RECORDS_PER_CHUNK = 20_000


class TokenColumn:
    """One row of ids for each record. End to end they are also a stream, to be cut anywhere."""

    def __init__(self, folder: Path, name: str, dtype: str) -> None:
        self.stream = _mapped(folder / f"{name}.ids", dtype)
        self.offsets = _mapped(folder / f"{name}.offsets", "<i8")  # [records + 1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def lengths(self, indices: Ints) -> Ints:
        return self.offsets[indices + 1] - self.offsets[indices]

    def rows(self, indices: Ints, most: Ints | int) -> Ragged:
        """The first `most` ids of these records."""
        return self.cut(self.offsets[indices], np.minimum(self.lengths(indices), most))

    def cut(self, starts: Ints, lengths: Ints) -> Ragged:
        return Ragged(self.stream[spans(starts, lengths)].astype(np.int64), lengths)


class TokenCache:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        facts = read_json(folder / "cache.json")
        self.columns = {name: TokenColumn(folder, name, facts["dtype"]) for name in facts["columns"]}

    def __getitem__(self, name: str) -> TokenColumn:
        return self.columns[name]

    def records(self) -> list[Record]:
        """The records as they were read, if they were kept."""
        with (self.folder / "records.jsonl").open("rb") as lines:
            return [Record(*json.loads(line)) for line in lines]


def write_cache(folder: Path, records: Iterable[Record], encode: Encode, vocab_size: int, keep_records: bool) -> None:
    dtype = "<u2" if vocab_size <= 2**16 else "<u4"
    written: dict[str, int] = {}
    for chunk in _chunks(records):
        for name, rows in encode(chunk).items():
            ends = written.get(name, 0) + np.cumsum(rows.lengths if name in written else [0, *rows.lengths])
            _append(folder / f"{name}.ids", rows.values.astype(dtype).tobytes())
            _append(folder / f"{name}.offsets", ends.astype("<i8").tobytes())
            written[name] = int(ends[-1])
        if keep_records:
            _append(folder / "records.jsonl", "".join(json.dumps(record) + "\n" for record in chunk).encode())
    write_json(folder / "cache.json", {"dtype": dtype, "columns": list(written)})


def _chunks(records: Iterable[Record]) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    size = 0
    for record in records:
        chunk.append(record)
        size += sum(len(value) for value in record.values.values() if not isinstance(value, int))
        if size >= _CHARACTERS_PER_CHUNK or len(chunk) >= _RECORDS_PER_CHUNK:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _append(path: Path, content: bytes) -> None:
    with path.open("ab") as file:
        file.write(content)


def _mapped(path: Path, dtype: str) -> NDArray[Any]:
    if path.stat().st_size == 0:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    with path.open("rb") as file:
        return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), dtype)

"""Keeps records as token ids on disk, which are written once and then memory-mapped."""

import json
import mmap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged, fits_dtype, span_indices
from accel_train.data.records import Record
from accel_train.errors import UserError
from accel_train.files import read_json

VERSION = 4
"""This is part of every cache key. Raise it when the files change their layout."""
SKIPS_SHOWN = 5
_RECORDS = "kept-records"
_WIDER = ("<i4", "<i8", "<f8")
_VALUES_AT_ONCE = 1 << 22


class TokenColumn:
    """Holds one row of ids for each record. End to end they are also a stream, to be cut anywhere."""

    def __init__(self, folder: Path, name: str, dtype: str) -> None:
        self._ids, self._offsets = _mapped(folder / f"{name}.ids"), _mapped(folder / f"{name}.offsets")
        self.stream: NDArray[Any] = np.frombuffer(self._ids, dtype)
        self.offsets: Ints = np.frombuffer(self._offsets, "<i8")  # [records + 1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def lengths(self, indices: Ints) -> Ints:
        return self.offsets[indices + 1] - self.offsets[indices]

    def rows(self, indices: Ints, most: Ints | int) -> Ragged:
        """Returns the first `most` ids of these records."""
        return self.cut(self.offsets[indices], np.minimum(self.lengths(indices), most))

    def cut(self, starts: Ints, lengths: Ints) -> Ragged:
        values = self.stream[span_indices(starts, lengths)]
        return Ragged(values if values.dtype.kind == "f" else values.astype(np.int64), lengths)

    def prefetch_rows(self, indices: Ints, most: int) -> None:
        """Asks the kernel for what `rows` will read. It waits only for the offsets, which are fetched together."""
        _will_need(self._offsets, indices * 8, (indices + 2) * 8)
        self.prefetch_cut(self.offsets[indices], np.minimum(self.lengths(indices), most))

    def prefetch_cut(self, starts: Ints, lengths: Ints) -> None:
        _will_need(self._ids, starts * self.stream.itemsize, (starts + lengths) * self.stream.itemsize)


class ColumnWriter:
    """Writes a column as `dtype`, and goes over to a wider type at the first value that it would wrap or round."""

    def __init__(self, folder: Path, name: str, dtype: str) -> None:
        self._ids, self._offsets, self.dtype = folder / f"{name}.ids", folder / f"{name}.offsets", dtype
        self._ids.write_bytes(b"")
        self._offsets.write_bytes(bytes(8))
        self._end = 0

    def append(self, rows: Ragged) -> None:
        values = np.asarray(rows.values)
        if not fits_dtype(self.dtype, values):
            self._widen_for(values)
        with self._ids.open("ab") as ids, self._offsets.open("ab") as offsets:
            ids.write(values.astype(self.dtype).data)
            offsets.write((self._end + np.cumsum(rows.lengths)).astype("<i8").data)
        self._end += len(values)

    def _widen_for(self, values: NDArray[Any]) -> None:
        written = np.frombuffer(_mapped(self._ids), self.dtype)
        blocks = np.split(written, range(_VALUES_AT_ONCE, len(written), _VALUES_AT_ONCE))
        dtype = next((each for each in _WIDER if all(fits_dtype(each, block) for block in [values, *blocks])), None)
        if dtype is None:
            raise UserError(
                f"The task's column {self._ids.stem} has values that neither int64 nor float64 holds exactly. "
                "Scale them down in `encode`."
            )
        wider = self._ids.with_suffix(".wider")
        with wider.open("wb") as file:
            file.writelines(block.astype(dtype).data for block in blocks)
        wider.replace(self._ids)
        self.dtype = dtype


class StoredRecords(Sequence[Record]):
    """Holds records on disk as they were read. Each is parsed only when it is asked for."""

    def __init__(self, folder: Path) -> None:
        self._column = TokenColumn(folder, _RECORDS, "u1")

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        start, end = self._column.offsets[place : place + 2]
        return Record(*json.loads(self._column.stream[start:end].tobytes()))


class RecordWriter:
    """Writes the files that `StoredRecords` reads."""

    def __init__(self, folder: Path) -> None:
        self._column = ColumnWriter(folder, _RECORDS, "u1")

    def append(self, records: Sequence[Record]) -> None:
        lines = [json.dumps(record, ensure_ascii=False).encode("utf-8", "surrogatepass") + b"\n" for record in records]
        self._column.append(Ragged(np.frombuffer(b"".join(lines), "u1"), np.fromiter(map(len, lines), np.int64)))


class TokenCache:
    """A token cache holds, by name, the columns that a task's `encode` made of a source's records."""

    def __init__(self, folder: Path) -> None:
        """Maps every file now, so that clearing the cache takes nothing from a run."""
        self.folder = folder
        facts = read_json(folder / "cache.json")
        self.columns = {name: TokenColumn(folder, name, dtype) for name, dtype in facts["columns"].items()}
        self._records = StoredRecords(folder)
        self.skipped: Ints = np.load(folder / "skipped.npy")
        """These are the numbers of the bad records, which have no row."""
        self.first_skips: list[str] = facts["first_skips"]

    def __getitem__(self, name: str) -> TokenColumn:
        return self.columns[name]

    def records(self) -> Sequence[Record]:
        """Returns the records as they were read, if they were kept."""
        return self._records


def _mapped(path: Path) -> mmap.mmap | bytes:
    if path.stat().st_size == 0:  # an empty file cannot be mapped
        return b""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _will_need(file: mmap.mmap | bytes, starts: Ints, ends: Ints) -> None:
    if isinstance(file, mmap.mmap):
        wanted = starts < np.minimum(ends, len(file))
        pages = starts[wanted] // mmap.PAGESIZE * mmap.PAGESIZE
        for start, size in zip(pages.tolist(), (ends[wanted] - pages).tolist(), strict=True):
            file.madvise(mmap.MADV_WILLNEED, start, size)

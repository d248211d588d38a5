"""Keeps records as token ids on disk: in shards, which are written once, under an index that makes them one."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from accel_train.data.cache_folder import hold
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged, fits_dtype, span_indices
from accel_train.data.records import Record
from accel_train.data.tokens.stream import Content, HeldStream, StoredArray, Stream, has_room_to_map, mapped, will_need
from accel_train.errors import UserError
from accel_train.files import read_json

VERSION = 5
"""This is part of every cache key. Raise it when the files change their layout."""
SKIPS_SHOWN = 5
PARTS = "parts"
"""A task that makes several rows of a record has this column, with a value for each of them."""
RECORDS = "kept-records"
_WIDER = ("<i4", "<i8", "<f8")
_VALUES_AT_ONCE = 1 << 22


class TokenColumn:
    """Holds one row of ids for each record. End to end they are also a stream, to be cut anywhere."""

    def __init__(self, stream: Stream, offsets: Content) -> None:
        self.stream, self._offsets = stream, offsets
        self.offsets: Ints = np.frombuffer(offsets, "<i8")  # [records + 1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def lengths(self, indices: Ints) -> Ints:
        """Returns the length of each of these records' rows."""
        return self.offsets[indices + 1] - self.offsets[indices]

    def rows(self, indices: Ints, most: Ints | int) -> Ragged:
        """Returns the first `most` values of each of these records, as a `Ragged`."""
        return self.cut(self.offsets[indices], np.minimum(self.lengths(indices), most))

    def cut(self, starts: Ints, lengths: Ints) -> Ragged:
        return Ragged(self.stream.read(starts, lengths), lengths)

    def row_starts(self, starts: Ints, lengths: Ints) -> NDArray[np.bool_]:
        """Tells, for each token of these spans, whether a row begins with it."""
        firsts = np.searchsorted(self.offsets, starts)
        counts = np.searchsorted(self.offsets, starts + lengths) - firsts
        flags = np.zeros(lengths.sum(), bool)
        flags[self.offsets[span_indices(firsts, counts)] + (lengths.cumsum() - lengths - starts).repeat(counts)] = True
        return flags

    def prefetch_rows(self, indices: Ints, most: int) -> None:
        """Asks the kernel for what `rows` will read. It waits only for the offsets, which are fetched together."""
        for index in indices.tolist():
            will_need(self._offsets, index * 8, 16)
        self.stream.prefetch(self.offsets[indices], np.minimum(self.lengths(indices), most))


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
        written = np.frombuffer(mapped(self._ids), self.dtype)
        blocks = np.split(written, range(_VALUES_AT_ONCE, len(written), _VALUES_AT_ONCE))
        dtype = next((each for each in _WIDER if all(fits_dtype(each, block) for block in [values, *blocks])), None)
        if dtype is None:
            raise inexact_column(self._ids.stem)
        wider = self._ids.with_suffix(".wider")
        with wider.open("wb") as file:
            file.writelines(block.astype(dtype).data for block in blocks)
        wider.replace(self._ids)
        self.dtype = dtype


class StoredRecords(Sequence[Record]):
    """Holds records on disk as they were read. Each is parsed only when it is asked for."""

    def __init__(self, column: TokenColumn) -> None:
        self._column = column

    @classmethod
    def written_in(cls, folder: Path) -> Self:
        """Opens what one `RecordWriter` wrote."""
        array, offsets = StoredArray(str(folder / f"{RECORDS}.ids"), np.dtype("u1")), folder / f"{RECORDS}.offsets"
        bounds = np.array([0, Path(array.path).stat().st_size])
        return cls(TokenColumn(Stream([array], bounds, np.zeros((1, 2), np.int64), "u1", kept=True), mapped(offsets)))

    def __len__(self) -> int:
        return len(self._column)

    def __getitem__(self, index: Any) -> Any:
        place = range(len(self))[index]
        if isinstance(place, range):
            return [self[each] for each in place]
        return Record(*json.loads(self._column.rows(np.array([place]), 2**62).values.tobytes()))


class RecordWriter:
    """Writes the files that `StoredRecords` reads."""

    def __init__(self, folder: Path) -> None:
        self._column = ColumnWriter(folder, RECORDS, "u1")

    def append(self, records: Sequence[Record]) -> None:
        lines = [json.dumps(record, ensure_ascii=False).encode("utf-8", "surrogatepass") + b"\n" for record in records]
        self._column.append(Ragged(np.frombuffer(b"".join(lines), "u1"), np.fromiter(map(len, lines), np.int64)))


class TokenCache:
    """A token cache holds the columns that a task's `encode` made. `cache[name]` is a `TokenColumn`."""

    def __init__(self, folder: Path, columns: dict[str, TokenColumn], records: Sequence[Record]) -> None:
        self.folder, self.columns, self._records = folder, columns, records
        self.skipped: Ints = np.empty(0, np.int64)
        """These are the numbers of the bad records, which have no row."""
        self.first_skips: list[str] = []
        self.stored_in: list[Path] = []
        """These folders of the cache hold it. Token files need none."""

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Opens an index. Clearing the cache takes nothing from a run: a few shards are mapped, and more are held."""
        facts = read_json(folder / "index.json")
        shards, kept = facts["shards"], has_room_to_map(len(facts["shards"]) * len(facts["columns"]))
        columns = {name: _indexed(folder, name, shards, dtypes, kept) for name, dtypes in facts["columns"].items()}
        records = columns.pop(RECORDS, None)
        cache = cls(folder, columns, () if records is None else StoredRecords(records))
        cache.skipped, cache.first_skips = np.load(folder / "skipped.npy"), facts["first_skips"]
        cache.stored_in = [folder, *(folder / each for each in shards)]
        if not kept:
            hold(folder, cache)
        return cache

    @classmethod
    def in_memory(cls, columns: Mapping[str, Ragged]) -> Self:
        """Holds what a task's `encode` has just made."""
        held = {
            name: TokenColumn(HeldStream(rows.values), np.append(0, rows.lengths).cumsum().astype("<i8").tobytes())
            for name, rows in columns.items()
        }
        return cls(Path(), held, ())

    def __getitem__(self, name: str) -> TokenColumn:
        return self.columns[name]

    def records(self) -> Sequence[Record]:
        """Returns the records as they were read, if they were kept."""
        return self._records


def inexact_column(name: str) -> UserError:
    return UserError(
        f"The task's column {name} has values that neither int64 nor float64 holds exactly. "
        "Scale them down in `encode`."
    )


def _indexed(folder: Path, name: str, shards: list[str], dtypes: list[str], kept: bool) -> TokenColumn:
    root = folder.absolute()
    arrays = [StoredArray(f"{root}/{each}/{name}.ids", np.dtype(own)) for each, own in zip(shards, dtypes, strict=True)]
    bounds, origins = (np.frombuffer(mapped(folder / f"{name}.{each}"), "<i8") for each in ("bounds", "origins"))
    dtype = "u1" if name == RECORDS else np.float64 if "<f8" in dtypes else np.int64
    stream = Stream(arrays, bounds, origins.reshape(-1, 2), dtype, kept=kept)
    return TokenColumn(stream, mapped(folder / f"{name}.offsets"))

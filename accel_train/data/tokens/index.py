"""Writes the index that makes one token cache of many shards, less the records that a split leaves out."""

import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from accel_train.data.hashing import Ints
from accel_train.data.ragged import fits_dtype
from accel_train.data.tokens.cache import PARTS, SKIPS_SHOWN, inexact_column
from accel_train.data.tokens.stream import mapped
from accel_train.errors import UserError
from accel_train.files import read_json, write_json

Flags = NDArray[np.bool_]


class IndexWriter:
    """Takes the shards in order. It copies no token: only each record's offset, and where each run of records lies."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._shards, self._columns = folder, list[str](), dict[str, _ColumnIndex]()
        self._records, self._skipped, self._first_skips = 0, [np.empty(0, np.int64)], list[str]()
        self._shard: _Shard | None = None

    def begin(self, shard: Path) -> None:
        self._shard = _Shard(shard)
        if not self._shard.dtypes:  # it has no records
            return
        if self._columns and self._columns.keys() != self._shard.dtypes.keys():
            raise UserError("The task made other columns for some records. Have `encode` always return the same.")
        self._columns = self._columns or {name: _ColumnIndex(self._folder, name) for name in self._shard.dtypes}
        self._shards.append(os.path.relpath(shard, self._folder))

    def take(self, kept: Flags | None = None) -> None:
        """Goes through the shard's next records, with a flag for each, or else takes all of them."""
        assert self._shard is not None
        shard, start = self._shard, self._shard.position
        kept = np.ones(shard.records, bool) if kept is None else kept
        shard.position += len(kept)
        before, after = np.searchsorted(shard.skipped, [start, shard.position]).tolist()
        bad = shard.skipped[before:after] - start
        self._skipped.append(self._records + kept.cumsum()[bad[kept[bad]]] - 1)
        told = [text for text, place in zip(shard.first_skips[before:], bad, strict=False) if kept[place]]
        self._first_skips = [*self._first_skips, *told][:SKIPS_SHOWN]
        self._records += int(kept.sum())
        for name, dtype in shard.dtypes.items():
            offsets, flags = shard.rows(name, start - before, np.delete(kept, bad))
            self._columns[name].append(len(self._shards) - 1, dtype, offsets, flags)

    def finish(self) -> None:
        for name, column in self._columns.items():
            self._refuse_inexact(name, column.dtypes)
        np.save(self._folder / "skipped.npy", np.concatenate(self._skipped))
        columns = {name: list(column.dtypes.values()) for name, column in self._columns.items()}
        facts = {"shards": self._shards, "columns": columns, "first_skips": self._first_skips}
        write_json(self._folder / "index.json", facts)

    def _refuse_inexact(self, name: str, dtypes: dict[int, str]) -> None:
        """A column with a fraction in any shard is read as float64."""
        wide = [number for number, dtype in dtypes.items() if dtype == "<i8"] if "<f8" in dtypes.values() else []
        for number in wide:
            if not fits_dtype("<f8", np.frombuffer(mapped(self._folder / self._shards[number] / f"{name}.ids"), "<i8")):
                raise inexact_column(name)


class _Shard:
    def __init__(self, folder: Path) -> None:
        facts = read_json(folder / "shard.json")
        self.records: int = facts["records"]
        self.dtypes: dict[str, str] = facts["columns"]
        self.first_skips: list[str] = facts["first_skips"]
        self.skipped, self.position = np.array(facts["skipped"], np.int64), 0
        self._offsets = {name: np.frombuffer(mapped(folder / f"{name}.offsets"), "<i8") for name in self.dtypes}

    def rows(self, name: str, first: int, kept: Flags) -> tuple[Ints, Flags]:
        """Returns a column's offsets for some records, from the `first` good one on, and a flag for each row."""
        offsets, last = self._offsets[name], first + len(kept)
        if len(offsets) - 1 == self.records - len(self.skipped):
            return offsets[first : last + 1], kept
        if PARTS in self._offsets and len(offsets) - 1 == self._offsets[PARTS][-1]:
            parts = self._offsets[PARTS][first : last + 1]
            return offsets[parts[0] : parts[-1] + 1], kept.repeat(np.diff(parts))
        raise UserError(
            f"The task made {len(offsets) - 1:,} rows of the column {name} from {self.records - len(self.skipped):,} "
            "records. Have `encode` return one row for each record."
        )


class _ColumnIndex:
    def __init__(self, folder: Path, name: str) -> None:
        self._paths = [folder / f"{name}.{ending}" for ending in ("offsets", "bounds", "origins")]
        for path, content in zip(self._paths, [bytes(8), bytes(8), b""], strict=True):
            path.write_bytes(content)
        self._end = 0
        self.dtypes: dict[int, str] = {}

    def append(self, shard: int, dtype: str, offsets: Ints, kept: Flags) -> None:
        self.dtypes[shard] = dtype
        edges = offsets[np.flatnonzero(np.diff(kept, prepend=False, append=False))]
        starts, sizes = edges[::2], edges[1::2] - edges[::2]
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        origins = np.column_stack([np.full(len(starts), shard), starts])
        tables = self._end + np.diff(offsets)[kept].cumsum(), self._end + sizes.cumsum(), origins
        for path, table in zip(self._paths, tables, strict=True):
            with path.open("ab") as file:
                file.write(table.astype("<i8").tobytes())
        self._end += int(sizes.sum())

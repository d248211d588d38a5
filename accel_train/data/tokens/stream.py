"""Reads spans of many files as one long array, however many files there are."""

import mmap
import os
import resource
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from accel_train.data.hashing import Ints
from accel_train.data.ragged import span_indices
from accel_train.errors import RunError

SMALLEST_MAPPED = 1 << 16
MOST_MAPPED = 1024
_maps: "weakref.WeakSet[mmap.mmap]" = weakref.WeakSet()

Content = mmap.mmap | bytes


class StoredArray(NamedTuple):
    """This locates an array in a file."""

    path: str
    dtype: np.dtype[Any]
    offset: int = 0


class Stream:
    """This is a series of segments, each a span of one of the arrays.

    Segment `n` is `bounds[n]` to `bounds[n + 1]` of the stream, and `origins[n]` gives its array and its start there.
    Unless the files are `kept` mapped, each is open only while it is read.
    """

    def __init__(
        self, arrays: Sequence[StoredArray], bounds: Ints, origins: Ints, dtype: DTypeLike, *, kept: bool
    ) -> None:
        self._arrays, self._bounds, self._origins, self._dtype = arrays, bounds, origins, dtype
        self._contents = [mapped(Path(each.path)) for each in arrays] if kept else None

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, places: Ints) -> NDArray[Any]:
        return self.read(places, np.ones_like(places))

    def read(self, starts: Ints, lengths: Ints) -> NDArray[Any]:
        """Returns these spans, end to end."""
        parts = [self._read(*each) for each in self.spans(starts, lengths)]
        return np.concatenate(parts, dtype=self._dtype, casting="unsafe") if parts else np.empty(0, self._dtype)

    def prefetch(self, starts: Ints, lengths: Ints) -> None:
        """Asks the kernel for what `read` will read."""
        for number, start, count in self.spans(starts, lengths):
            path, dtype, offset = self._arrays[number]
            first, size = offset + start * dtype.itemsize, count * dtype.itemsize
            if self._contents:
                will_need(self._contents[number], first, size)
            elif hasattr(os, "posix_fadvise"):  # macOS has none
                with _opened(path) as file:
                    os.posix_fadvise(file, first, size, os.POSIX_FADV_WILLNEED)

    def spans(self, starts: Ints, lengths: Ints) -> Iterator[tuple[int, int, int]]:
        """Yields an array's number, a start in it and a length, for each part of each of these spans."""
        starts, ends = starts[lengths > 0], (starts + lengths)[lengths > 0]
        firsts = np.searchsorted(self._bounds, starts, side="right") - 1
        counts = np.searchsorted(self._bounds, ends) - firsts
        segments = span_indices(firsts, counts)
        bounds, origins = self._bounds[segments], self._origins[segments]
        low, high = (
            np.maximum(starts.repeat(counts), bounds),
            np.minimum(ends.repeat(counts), self._bounds[segments + 1]),
        )
        return zip(origins[:, 0].tolist(), (origins[:, 1] + low - bounds).tolist(), (high - low).tolist(), strict=True)

    def _read(self, number: int, start: int, count: int) -> NDArray[Any]:
        path, dtype, offset = self._arrays[number]
        first, size = offset + start * dtype.itemsize, count * dtype.itemsize
        if self._contents:
            return np.frombuffer(self._contents[number], dtype, count, first)
        with _opened(path) as file:
            content = os.pread(file, size, first)
        if len(content) < size:
            raise RunError(f"{path} was cut short while the run read it. Restore it, and run the same command again.")
        return np.frombuffer(content, dtype)


class HeldStream(Stream):
    """It reads one array in memory, in the types that a cache on disk would give."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._values = values.astype(np.float64 if values.dtype.kind == "f" else np.int64)
        super().__init__([], np.array([0, len(values)]), np.zeros((1, 2), np.int64), self._values.dtype, kept=False)

    def _read(self, number: int, start: int, count: int) -> NDArray[Any]:
        return self._values[start : start + count]


def mapped(path: Path) -> Content:
    """Returns a file's content. A map takes a file descriptor, so a small file is read instead."""
    if path.stat().st_size < SMALLEST_MAPPED:
        return path.read_bytes()
    with path.open("rb") as file:
        _maps.add(content := mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return content


def has_room_to_map(files: int) -> bool:
    """Maps may take a quarter of the descriptors that the process is allowed."""
    allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return len(_maps) + files <= (MOST_MAPPED if allowed == resource.RLIM_INFINITY else min(MOST_MAPPED, allowed // 4))


def will_need(content: Content, start: int, size: int) -> None:
    if isinstance(content, mmap.mmap) and start < len(content):
        content.madvise(mmap.MADV_WILLNEED, start - start % mmap.PAGESIZE, size + start % mmap.PAGESIZE)


@contextmanager
def _opened(path: str) -> Iterator[int]:
    try:
        file = os.open(path, os.O_RDONLY)
    except OSError as error:
        raise RunError(f"{path} can no longer be read: {error.strerror}. Run the same command again.") from None
    try:
        yield file
    finally:
        os.close(file)

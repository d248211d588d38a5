"""Tells whether a cached file is as it was written, at a cost that does not grow with its size."""

import os
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

SAMPLES, SAMPLE_BYTES = 32, 1 << 14


class Checksum(NamedTuple):
    size: int
    mtime_ns: int
    sampled: int
    """The CRC of a few blocks, read at every use. It finds what a crash or a file system zeroes, unseen by mtime."""
    whole: int
    """The CRC of it all, read only once the file has another mtime, as a copy has too."""

    @classmethod
    def of(cls, path: Path) -> Self:
        """Dates the file back to a whole second: a write within the same tick then shows, and `tar` keeps the time."""
        second = int(path.stat().st_mtime) - 2
        with suppress(OSError):  # some mounts have no times to set
            os.utime(path, (second, second))
        stat = path.stat()
        return cls(stat.st_size, stat.st_mtime_ns, _sampled_crc(path, stat.st_size), _crc(path))

    def confirmed(self, path: Path, *, in_full: bool) -> Self | None:
        """This checksum with the file's present mtime, or None if the file differs."""
        stat = path.stat()
        if stat.st_size != self.size or _sampled_crc(path, self.size) != self.sampled:
            return None
        if stat.st_mtime_ns == self.mtime_ns or not in_full:
            return self
        return self._replace(mtime_ns=stat.st_mtime_ns) if _crc(path) == self.whole else None


def _sampled_crc(path: Path, size: int) -> int:
    """Of evenly spread blocks, the first and the last among them. They cover all of a small file."""
    last = max(0, size - SAMPLE_BYTES)
    starts = sorted({last * number // (SAMPLES - 1) for number in range(SAMPLES)})
    with path.open("rb") as file:
        return zlib.crc32(b"".join(os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts))


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        for block in iter(partial(file.read, 1 << 20), b""):
            crc = zlib.crc32(block, crc)
    return crc

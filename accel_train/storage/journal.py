"""A file of JSON lines, each with its step, that can be wound back to a checkpoint."""

import json
import math
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, starmap, takewhile
from pathlib import Path
from typing import Any

from accel_train.console import counted, warn
from accel_train.errors import DISK_FULL, UserError
from accel_train.files import write_text


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._unwritten: list[bytes] = []
        self._torn_at: int | None = None

    def append(self, step: int, values: Mapping[str, Any]) -> None:
        """While the disk is full the lines wait in memory, since a log is not worth the training."""
        # JSON has no NaN, and a strict reader would refuse the whole file.
        finite = {
            key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in values.items()
        }
        self._unwritten.append(json.dumps({"step": step, **finite}).encode() + b"\n")
        if not self._flush() and len(self._unwritten) == 1:
            warn(f"The disk under {self._path} is full. The run goes on, and writes its lines when there is room.")

    def close(self) -> None:
        """Tries a last time to write the lines that are waiting."""
        if self._unwritten and not self._flush():
            warn(f"The disk is still full, so {self._path} lacks its last {counted(len(self._unwritten), 'line')}.")

    def _flush(self) -> bool:
        """Writes all the lines that are waiting, or none. Returns whether there was room."""
        try:
            self._mend()
            with self._path.open("ab") as file:
                self._torn_at = file.tell() if self._path.is_file() else None
                file.writelines(self._unwritten)
        except OSError as error:
            if error.errno not in DISK_FULL:
                raise
            with suppress(OSError):  # where even that takes room, it is done before the next write
                self._mend()
            return False
        self._unwritten, self._torn_at = [], None
        return True

    def _mend(self) -> None:
        """Cuts off what a failed write has left."""
        if self._torn_at is not None:
            os.truncate(self._path, self._torn_at)
            self._torn_at = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return chain(starmap(self._row, self._lines()), map(json.loads, self._unwritten))

    def last_step(self) -> int:
        """0 if there is no line yet."""
        last = deque(self._lines(), maxlen=1)
        return self._row(*last[0])["step"] if last else 0

    def rows(self) -> list[dict[str, Any]]:
        return list(self)

    def keep(self, wanted: Callable[[dict[str, Any]], bool]) -> None:
        if self._path.is_file():
            write_text(self._path, "".join(json.dumps(row) + "\n" for row in self if wanted(row)))

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Whole lines only: the last may be half written, or cut short by a kill."""
        if self._path.is_file():
            with self._path.open("rb") as file:
                yield from enumerate(takewhile(lambda line: line.endswith(b"\n"), file), 1)

    def _row(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            return json.loads(line.decode())
        except ValueError:
            raise UserError(f"{self._path}:{number} is not a line of JSON. Remove that line.") from None

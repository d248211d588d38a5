"""A file of JSON lines, each with its step, that can be wound back to a checkpoint."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from itertools import starmap, takewhile
from pathlib import Path
from typing import Any

from accel_train.errors import UserError
from accel_train.files import write_text


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path

    def append(self, step: int, values: Mapping[str, Any]) -> None:
        # JSON has no NaN, and a strict reader would refuse the whole file.
        finite = {
            key: None if isinstance(each, float) and not math.isfinite(each) else each for key, each in values.items()
        }
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"step": step, **finite}) + "\n")

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return starmap(self._row, self._lines())

    def last_step(self) -> int:
        """0 if there is no line yet."""
        last = deque(self._lines(), maxlen=1)
        return self._row(*last[0])["step"] if last else 0

    def rows(self) -> list[dict[str, Any]]:
        return list(self)

    def keep(self, wanted: Callable[[dict[str, Any]], bool]) -> None:
        if self._path.exists():
            write_text(self._path, "".join(json.dumps(row) + "\n" for row in self if wanted(row)))

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """Whole lines only: the last may be half written, or cut short by a kill."""
        if self._path.exists():
            with self._path.open("rb") as file:
                yield from enumerate(takewhile(lambda line: line.endswith(b"\n"), file), 1)

    def _row(self, number: int, line: bytes) -> dict[str, Any]:
        try:
            return json.loads(line.decode())
        except ValueError:
            raise UserError(f"{self._path}:{number} is not a line of JSON. Remove that line.") from None

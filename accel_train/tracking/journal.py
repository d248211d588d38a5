"""A file of JSON lines, each with its step, that can be wound back to a checkpoint."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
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
        """Whole lines only: the last may be half written, or cut short by a kill."""
        if not self._path.exists():
            return
        with self._path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if not line.endswith(b"\n"):
                    return
                try:
                    yield json.loads(line.decode())
                except ValueError:
                    raise UserError(f"{self._path}:{number} is not a line of JSON. Remove that line.") from None

    def rows(self) -> list[dict[str, Any]]:
        return list(self)

    def keep(self, wanted: Callable[[dict[str, Any]], bool]) -> None:
        if self._path.exists():
            write_text(self._path, "".join(json.dumps(row) + "\n" for row in self if wanted(row)))

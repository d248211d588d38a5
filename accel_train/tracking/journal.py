"""A file of JSON lines, each with its step, that can be wound back to a checkpoint."""

import json
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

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

    def rows(self) -> list[dict[str, Any]]:
        """Whole lines only: a kill may have cut the last one short."""
        lines = self._path.read_bytes().split(b"\n")[:-1] if self._path.exists() else []
        return [json.loads(line) for line in lines]

    def keep(self, wanted: Callable[[dict[str, Any]], bool]) -> None:
        if self._path.exists():
            write_text(self._path, "".join(json.dumps(row) + "\n" for row in self.rows() if wanted(row)))

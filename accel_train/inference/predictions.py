"""Writes a model's predictions in the format that a file's name asks for."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from accel_train.files import write_output

SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv")
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@－＋＝＠]")
_NEGATIVE = re.compile(r"-[0-9.]+(e[-+]?[0-9]+)?")


def write_predictions(file: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    match file.suffix.lower():
        case ".csv":
            write_output(file, _as_csv(rows))
        case ".json":
            write_output(file, json.dumps(rows, indent=2) + "\n")
        case _:
            write_output(file, "".join(f"{json.dumps(row)}\n" for row in rows))


def _as_csv(rows: Sequence[Mapping[str, Any]]) -> str:
    """Has a column for each class's probability. The byte-order mark tells Excel that it is UTF-8."""
    cells = [
        {key: _cell(key, value) for key, value in row.items() if key != "scores"}
        | {f"score:{label}": score for label, score in row.get("scores", {}).items()}
        for row in rows
    ]
    columns = list(dict.fromkeys(key for row in cells for key in row))
    writer = csv.DictWriter(text := io.StringIO(), columns, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows(cells)
    return "\ufeff" + text.getvalue().encode(errors="backslashreplace").decode()


def _cell(column: str, value: Any) -> Any:
    """Puts an apostrophe before a text that a spreadsheet would run. A score or a label of -1 stays a number."""
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
    is_number = column in ("output", "reference") and _NEGATIVE.fullmatch(value)
    return f"'{value}" if _FORMULA.match(value) and not is_number else value

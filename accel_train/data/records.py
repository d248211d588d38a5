"""The records of a source, as a task's schema asks for them."""

import json
from collections.abc import Callable, Iterator

from accel_train.config.reading import ReadingSettings
from accel_train.data.schema import Record, Schema
from accel_train.data.sources import Source


def read_records(
    source: Source, schema: Schema, settings: ReadingSettings, on_skip: Callable[[str], None]
) -> Iterator[Record]:
    for file in source.files:
        with file.open(encoding=settings.encoding) as lines:
            for number, line in enumerate(lines, 1):
                if not line.strip():
                    continue
                if file.suffix in (".json", ".jsonl"):
                    row = json.loads(line)
                    values = {c.name: row[key] for c in schema for key in (*c.aliases[::-1], c.name) if key in row}
                else:
                    cells = line.rstrip("\n").split("\t", len(schema) - 1)
                    values = {column.name: cell for column, cell in zip(schema, cells, strict=False)}
                yield Record(values, f"{file}:{number}")

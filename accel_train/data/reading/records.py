"""Reads the records of a source, as a task's schema asks for them."""

import reprlib
from collections.abc import Callable, Iterator, Sequence

from accel_train.config.settings import ReadingSettings
from accel_train.data.reading.fields import Fields
from accel_train.data.reading.formats.detect import read_rows
from accel_train.data.reading.sources import Source
from accel_train.data.records import BadRecord, Record, Schema
from accel_train.errors import UserError


def read_records(
    source: Source, schema: Schema, settings: ReadingSettings, on_skip: Callable[[str], None]
) -> Iterator[Record]:
    """Streams the records. A bad one stops the reading or, if the settings say so, goes to `on_skip`."""
    record = first_problem = None
    for file in source.files:
        name, fields = file.name, Fields(schema, settings)
        for line, row in fields.review(read_rows(file, fields, settings)):
            if type(row) is str and fields.bare:
                yield (record := Record({fields.bare: row}, f"{name}:{line}"))
                continue
            if isinstance(row, dict) and _is_blank(row):
                continue
            try:
                record = fields.record(_columns(row), f"{name}:{line}")
            except BadRecord as bad:
                if settings.on_bad_record == "stop":
                    raise bad.unskipped(f"{name}:{line}") from None
                problem = f"{name}:{line}: {bad.reason}"
                first_problem = first_problem or f"{problem}. {bad.remedy}."
                on_skip(problem)
            else:
                yield record
    if record is None:
        why = f"All were skipped, the first at {first_problem}" if first_problem else "Check that it was saved whole."
        raise UserError(f"{source.name} holds no records. {why}")


def saved_class_names(source: Source, schema: Schema, settings: ReadingSettings) -> Sequence[str]:
    """Returns all the classes that the source's first file lists, whether or not a record has them."""
    fields = Fields(schema, settings)
    next(read_rows(source.files[0], fields, settings), None)
    return fields.label_names


def _is_blank(row: dict[str, object]) -> bool:
    for value in row.values():  # noqa: SIM110 (`all` over a generator takes three times as long)
        if value is not None and (type(value) is not str or value.strip()):
            return False
    return True


def _columns(row: object) -> dict[str, object]:
    if isinstance(row, dict):
        return row
    raise row if isinstance(row, BadRecord) else BadRecord(f"{reprlib.repr(row)} is not an object with named fields")

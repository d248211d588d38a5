"""Reads a file of inputs: one like the training data, with its references or without, or an input a line."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from accel_train.config.settings import ReadingSettings
from accel_train.console import say
from accel_train.data.reading.fields import FieldMap
from accel_train.data.reading.reader import read_records, read_rows
from accel_train.data.reading.sources import Source
from accel_train.data.records import Record, Schema
from accel_train.errors import UserError
from accel_train.tasks.base import Task


class _Layout(NamedTuple):
    """Describes one way to read a file."""

    schema: Schema
    settings: ReadingSettings


def read_inputs(source: Source, task: Task, typed: frozenset[str]) -> list[Record]:
    """Returns a file's inputs. It keeps to one layout, since under another a file with a bad row may read wrongly."""
    own = ReadingSettings(
        **{name: getattr(task.data, name) for name in ReadingSettings.model_fields if f"data.{name}" in typed}
    )
    as_trained = task.data.model_copy(update={"on_bad_record": own.on_bad_record, "group_field": None})
    inputs = task.input_schema()
    labelled = _Layout((*inputs, *_references(task)), as_trained)
    layout = _choose(source, task, labelled, [_Layout(inputs, as_trained), _Layout(inputs, own)])
    try:
        return [_question(task, each) for each in read_records(source, *layout, lambda why: say(f"Skipped {why}"))]
    except UserError as error:
        if layout is labelled and _has_lines_of_text(source, _Layout(inputs, own)):
            raise UserError(f"{error} If each whole line is an input, add data.format=text.") from None
        raise


def _choose(source: Source, task: Task, labelled: _Layout, unlabelled: list[_Layout]) -> _Layout:
    if found := _readable(source, task, labelled):
        # Where columns have names, some rows may do without a reference.
        without = _readable(source, task, unlabelled[0])
        return unlabelled[0] if all(without.get(place) == values for place, values in found.items()) else labelled
    layout = next((each for each in unlabelled[:-1] if _readable(source, task, each)), unlabelled[-1])
    return labelled if task.reference and _takes_a_table_for_text(source, layout) else layout


def _readable(source: Source, task: Task, layout: _Layout) -> dict[str, object]:
    """Returns the inputs in the rows that fit the layout, by place."""
    found: dict[str, object] = {}
    lenient = layout.settings.model_copy(update={"on_bad_record": "skip"})
    with suppress(UserError):
        for record in read_records(source, layout.schema, lenient, lambda _: None):
            found[record.place] = _question(task, record).values
    return found


def _takes_a_table_for_text(source: Source, layout: _Layout) -> bool:
    return any("\t" in line.strip() for line in _lines(source, layout))


def _has_lines_of_text(source: Source, layout: _Layout) -> bool:
    """Returns whether whole lines could be the inputs, as they could not in JSON or under a header."""
    with suppress(UserError):
        return any(_lines(source, layout))
    return False


def _lines(source: Source, layout: _Layout) -> Iterator[str]:
    fields = FieldMap(*layout)
    files = source.files if layout.settings.format == "auto" else ()
    return (row for file in files for _, row in read_rows(file, fields, layout.settings) if isinstance(row, str))


def _references(task: Task) -> Schema:
    """Returns the columns that training needs and that are not inputs."""
    inputs = {column.name for column in task.input_schema()}
    return tuple(column for column in task.schema if column.required and column.name not in inputs)


def _question(task: Task, record: Record) -> Record:
    answers = {task.reference, *(column.name for column in _references(task))}
    return record if answers.isdisjoint(record.values) else task.question(record)[0]

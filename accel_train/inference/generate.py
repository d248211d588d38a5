"""Runs a trained model on prompts, and on files like the training data or with an input a line.

Torch is imported only once the data is found.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from accel_train.config.settings import ReadingSettings
from accel_train.console import say, warn
from accel_train.data.reading.fields import FieldMap
from accel_train.data.reading.reader import read_records, read_rows
from accel_train.data.reading.sources import Source, find_source
from accel_train.data.records import BadRecord, Record, Schema
from accel_train.errors import UserError, explained
from accel_train.gc_tuning import reduced_gc
from accel_train.inference.saved_model import SavedModel, find_saved_model
from accel_train.registry import TASKS
from accel_train.tasks.base import Task

if TYPE_CHECKING:
    from accel_train.distributed.backend import Backend
    from accel_train.tasks.base import Task
    from accel_train.tasks.outputs import Output

_FOR_SCORING = ("eval.", "data.train", "data.validation", "data.test", "data.weights", "data.max_records")


def find_generator(run: str, words: Sequence[str], checkpoint: str | None) -> SavedModel:
    """Finds a model to generate with. It runs in fp32 by default, so that no output depends on its batch."""
    saved = find_saved_model(run, words, checkpoint, defaults=["train.precision=fp32"])
    saved.warn_of(_FOR_SCORING, "here: only `eval` reads a run's data, and `generate` takes --input FILE")
    return saved


def generate_outputs(saved: SavedModel, prompts: Sequence[str], file: str | None) -> list[tuple[str, Output]]:
    """Returns each input as text, with its output."""
    for number, text in enumerate(prompts, 1):
        with explained(f"--prompt {number} is not UTF-8 text", "Convert it, or give --input FILE and data.encoding."):
            text.encode()  # Python keeps a command line's other bytes as lone surrogates, which no tokenizer takes
    source = find_source(file, "--input") if file else None
    if not (prompts or source):
        if TASKS[saved.settings.task.name].reference:
            raise UserError("There is no input. Give --prompt TEXT or --input FILE.")
        prompts = [""]
    with reduced_gc():
        from accel_train.inference.loading import load_model
        from accel_train.plan.model import build_task
        from accel_train.training.evaluation import input_text, predict

    backend = load_model(saved)
    task = build_task(backend.spec, saved.settings)
    inputs = [task.prompt(text, f"--prompt {number}") for number, text in enumerate(prompts, 1)]
    inputs += _usable_inputs(source, backend, task, saved) if source else []
    outputs, cut = predict(saved.settings, backend, task, inputs, range(len(inputs)))
    too_long = f"{cut} of {len(inputs)} inputs are longer than data.max_length={task.data.max_length}"
    if cut and task.data.on_too_long == "stop":
        raise UserError(f"{too_long}. Raise that, or add data.on_too_long=truncate.")
    if cut:
        warn(f"{too_long}, and were truncated.")
    return [(input_text(task, record), output) for record, output in zip(inputs, outputs, strict=True)]


def _usable_inputs(source: Source, backend: Backend, task: Task, saved: SavedModel) -> Iterator[Record]:
    """Yields the inputs that pass a dry run, so that a bad one is found before the model has run on any."""
    from accel_train.inference.dry_run import DryRunPredictor

    typed = saved.request.typed
    for record in read_inputs(source, task, typed):
        try:
            DryRunPredictor(backend.network, backend.hardware.device, saved.settings.generation, [0]).run(task, record)
        except BadRecord as bad:
            if "data.on_bad_record" not in typed or task.data.on_bad_record == "stop":
                raise bad.unskipped(record.place) from None
            say(f"Skipped {record.place}: {bad.reason}")
        else:
            yield record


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

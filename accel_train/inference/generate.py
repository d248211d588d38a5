"""Runs a trained model on prompts and files. Torch is imported only once the data is found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from accel_train.console import say, warn
from accel_train.data.reading.sources import Source, find_source
from accel_train.data.records import BadRecord, Record
from accel_train.errors import UserError, explained
from accel_train.gc_tuning import reduced_gc
from accel_train.inference.inputs import read_inputs
from accel_train.inference.saved_model import SavedModel, find_saved_model
from accel_train.registry import TASKS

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

"""Scores a trained model, and runs it on prompts and files. Torch is imported only once the data is found."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from accel_train.config.privacy import WITHHELD
from accel_train.console import say, warn
from accel_train.data.corpus import SPLITS, Corpus, Split
from accel_train.data.schema import BadRecord, Record
from accel_train.data.sources import Source, find_source
from accel_train.errors import UserError, explained
from accel_train.registry import TASKS
from accel_train.serving.inputs import read_inputs
from accel_train.training.naming import find_corpus
from accel_train.training.trained import Trained

if TYPE_CHECKING:
    from accel_train.tasks.base import Task
    from accel_train.training.engine import Engine
    from accel_train.training.evaluation import Evaluation

EXACT = ("train.precision=fp32",)
"""Defaults under which no output depends on its batch."""
_GIVE_DATA = "Give data.validation=FILE or data.test=FILE."


def load_engine(trained: Trained) -> Engine:
    from accel_train.models.loading import silence_transformers
    from accel_train.training.engine import Engine

    silence_transformers()
    return Engine.of_trained(trained)


def evaluate(trained: Trained, *, predict_all: bool) -> Evaluation:
    """On the test set if one was typed, and else on the validation set."""
    split: Split = "test" if "data.test" in trained.request.typed else "validation"
    corpus = _corpus_with(split, trained)
    engine = load_engine(trained)
    from accel_train.training.evaluation import Evaluator
    from accel_train.training.material import load_material
    from accel_train.training.plan import report_overflows, report_skips

    material = load_material(engine.blueprint, trained.settings, corpus, split)
    if material is None:
        raise UserError(f"This model has no validation records. {_GIVE_DATA}")
    corpus.report_skips([split])
    report_skips(material)
    report_overflows(material, corpus)
    return Evaluator(engine, material.task).evaluate(material, predict_all=predict_all)


def generate(trained: Trained, prompts: Sequence[str], file: str | None) -> list[tuple[str, str]]:
    """Each input as text, with its output."""
    for number, text in enumerate(prompts, 1):
        with explained(f"--prompt {number} is not UTF-8 text", "Convert it, or give --input FILE and data.encoding."):
            text.encode()  # Python keeps a command line's other bytes as lone surrogates, which no tokenizer takes
    source = find_source(file, "--input") if file else None
    if not (prompts or source):
        if TASKS[trained.settings.task.name].reference:
            raise UserError("There is no input. Give --prompt TEXT or --input FILE.")
        prompts = [""]
    engine = load_engine(trained)
    from accel_train.training.prediction import input_text, predict

    task = engine.blueprint.task(trained.settings)
    inputs = [task.prompt(text, f"--prompt {number}") for number, text in enumerate(prompts, 1)]
    inputs += _usable_inputs(source, engine, task, trained.request.typed) if source else []
    outputs, cut = predict(engine, task, inputs, range(len(inputs)))
    too_long = f"{cut} of {len(inputs)} inputs are longer than data.max_length={task.data.max_length}"
    if cut and task.data.on_too_long == "stop":
        raise UserError(f"{too_long}. Raise that, or add data.on_too_long=truncate.")
    if cut:
        warn(f"{too_long}, and were truncated.")
    return [(input_text(task, record), output) for record, output in zip(inputs, outputs, strict=True)]


def _usable_inputs(source: Source, engine: Engine, task: Task, typed: frozenset[str]) -> Iterator[Record]:
    """Each is tried alone, so that a bad one is found before the model has run on any."""
    from accel_train.serving.answers import check_input

    for record in read_inputs(source, task, typed):
        try:
            check_input(engine, task, record)
        except BadRecord as bad:
            if "data.on_bad_record" not in typed or task.data.on_bad_record == "stop":
                raise bad.unskipped(record.place) from None
            say(f"Skipped {record.place}: {bad.reason}")
        else:
            yield record


def _corpus_with(split: Split, trained: Trained) -> Corpus:
    """Looks for no data that the split does not need, since a model outlives its training files."""
    settings = trained.settings
    given = getattr(settings.data, split)
    if any(entry.startswith(WITHHELD) for entry in given or settings.data.train):
        raise UserError(f"This model was exported without the location of its data. {_GIVE_DATA}")
    if not given:
        return find_corpus(settings.replacing(data={"test": []}))
    data = settings.data.model_copy(update={other: [] for other in SPLITS if other != split})
    return Corpus(data, TASKS[settings.task.name].schema, settings.seed)

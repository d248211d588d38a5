"""The commands that use a trained model."""

import json
from contextlib import suppress
from pathlib import Path

import click

from accel_train.cli.common import command_with_settings, import_transformers, print_json
from accel_train.config.reading import ReadingSettings
from accel_train.console import printable, say, warn
from accel_train.data.corpus import Corpus, Split
from accel_train.data.records import read_records
from accel_train.data.schema import Record
from accel_train.data.sources import Source, find_source
from accel_train.errors import UserError
from accel_train.registry import TASKS
from accel_train.tasks.base import Task
from accel_train.training.naming import find_corpus
from accel_train.training.trained import Trained, find_trained

_run_argument = click.argument("run")
_checkpoint_option = click.option("--checkpoint", metavar="best|last|STEP", help="Other weights than the final ones.")


@command_with_settings
@_run_argument
@_checkpoint_option
@click.option(
    "--predictions",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    help="Write every input, output and reference here.",
)
def eval(run: str, words: tuple[str, ...], checkpoint: str | None, predictions: Path | None) -> None:
    """Print a model's validation metrics as JSON or, with data.test=FILE, its test metrics."""
    if predictions and not predictions.parent.is_dir():
        raise UserError(f"--predictions {predictions}: there is no folder {predictions.parent}. Make it first.")
    trained = find_trained(run, words, checkpoint)
    split: Split = "test" if "data.test" in trained.request.typed else "validation"
    corpus = _corpus_with(split, trained)
    import_transformers()
    from accel_train.training.curriculum import load_material
    from accel_train.training.engine import Engine
    from accel_train.training.evaluation import Evaluator
    from accel_train.training.plan import report_overflows

    engine = Engine.of_trained(trained)
    material = load_material(engine.blueprint, trained.settings, corpus, split)
    if material is None:
        raise UserError(f"{run} has no validation records. Give data.validation=FILE or data.test=FILE.")
    corpus.report_skips([split])
    report_overflows(material, corpus)
    evaluation = Evaluator(engine, material.task).evaluate(material, predict_all=predictions is not None)
    print_json(evaluation.metrics)
    if predictions:
        predictions.write_text("".join(json.dumps(each._asdict()) + "\n" for each in evaluation.predictions))


@command_with_settings
@_run_argument
@_checkpoint_option
@click.option("--prompt", "prompts", multiple=True, help="An input; give it again for more.")
@click.option("--input", "file", metavar="FILE", help="Inputs in any format that training reads.")
@click.option("--json", "as_json", is_flag=True, help='Print {"input", "output"} a line.')
def generate(
    run: str, words: tuple[str, ...], checkpoint: str | None, prompts: tuple[str, ...], file: str | None, as_json: bool
) -> None:
    """Run the task on new inputs. RUN may also be a Hub id, with recipe=NAME."""
    trained = find_trained(run, words, checkpoint, defaults=["train.precision=fp32"])  # so that no batch matters
    source = find_source(file, "--input") if file else None
    import_transformers()
    from accel_train.training.engine import Engine
    from accel_train.training.evaluation import input_text, predict

    engine = Engine.of_trained(trained)
    task = engine.blueprint.task(trained.settings)
    records = _read_inputs(source, task, trained.request.typed) if source else []
    if not (prompts or records):
        if task.reference:
            raise UserError("There is no input. Give --prompt TEXT or --input FILE.")
        prompts = ("",)
    inputs = [*(task.prompt(text, f"--prompt {number}") for number, text in enumerate(prompts, 1)), *records]
    outputs, cut = predict(engine, task, inputs, range(len(inputs)))
    too_long = f"{cut} of {len(inputs)} inputs are longer than data.max_length={task.data.max_length}"
    if cut and task.data.on_too_long == "stop":
        raise UserError(f"{too_long}. Raise that, or add data.on_too_long=truncate.")
    for record, output in zip(inputs, outputs, strict=True):
        if as_json:
            print_json({"input": input_text(task, record), "output": output})
        else:
            print(printable(output))
    if cut:
        warn(f"{too_long}, and were truncated.")


def _corpus_with(split: Split, trained: Trained) -> Corpus:
    """Looks for no data that the split does not need, since a model outlives its training files."""
    settings = trained.settings
    if not getattr(settings.data, split):
        return find_corpus(settings.replacing(data={"test": []}))
    others = {key: [] for key in ("train", "validation", "test") if key != split}  # type: ignore[var-annotated]
    return Corpus(settings.data.model_copy(update=others), TASKS[settings.task.name].schema, settings.seed)


def _read_inputs(source: Source, task: Task, typed: frozenset[str]) -> list[Record]:
    """A file like the training data, with or without its references; or else one of nothing but inputs."""
    inputs = task.input_schema()
    labelled = (*inputs, *(column for column in task.schema if column.name == task.reference))
    as_trained = task.data.model_copy(update={"on_bad_record": "stop", "group_field": None})
    for schema in (labelled, inputs):
        with suppress(UserError):
            records = read_records(source, schema, as_trained, say)
            return [task.question(each)[0] if task.reference in each.values else each for each in records]
    own = {name: getattr(task.data, name) for name in ReadingSettings.model_fields if f"data.{name}" in typed}
    return list(read_records(source, inputs, ReadingSettings(**own), lambda why: say(f"Skipped {why}")))


COMMANDS = [eval, generate]

"""Defines the command that scores a trained model."""

import json
import os
from pathlib import Path

import click

from accel_train.cli.common import (
    checkpoint_option,
    command_with_settings,
    noting_secrets,
    output_option,
    print_json,
    refuse_overwriting,
)
from accel_train.cli.harness import harness_options
from accel_train.errors import UserError
from accel_train.files import expanded, write_output
from accel_train.inference.evaluate import evaluate
from accel_train.inference.harness import Benchmark, find_benchmarked, score_benchmark
from accel_train.inference.predictions import SUFFIXES, write_predictions
from accel_train.inference.saved_model import find_saved_model
from accel_train.inference.significance import compare
from accel_train.tracking.scores import say_scores


@command_with_settings
@click.argument("run", metavar="RUN [OTHER]")
@checkpoint_option
@output_option(
    "--predictions",
    suffixes=SUFFIXES,
    help="Write each record's place, texts, loss and probabilities to this .jsonl, .json or .csv file.",
)
@output_option("--scores", suffixes=(".json",), help="Write the intervals, baselines and worst records to this file.")
@harness_options
def eval(
    run: str,
    words: tuple[str, ...],
    checkpoint: str | None,
    predictions: Path | None,
    scores: Path | None,
    benchmark: Benchmark | None,
) -> None:
    """Print a model's validation metrics as JSON or, with data.test=FILE, its test metrics.

    With two runs, say whether their difference is more than noise.
    """
    outputs = {option: path for option, path in {"--predictions": predictions, "--scores": scores}.items() if path}
    other = words[0] if words and _names_a_model(words[0]) else None
    if outputs and (benchmark or other):
        raise UserError(f"{min(outputs)} has no effect with {'two runs' if other else '--harness'}. Remove it.")
    if benchmark and other:
        raise UserError("--harness scores one model. Run it for each, and compare the standard errors that it prints.")
    if benchmark:
        print_json(score_benchmark(noting_secrets(find_benchmarked(run, words, checkpoint)), benchmark))
    elif other == run:
        raise UserError(f"{run} is given twice. To compare its checkpoints, name one: {run}/checkpoints/step-NNNNNN.")
    elif other:
        models = {each: noting_secrets(find_saved_model(each, words[1:], checkpoint)) for each in (run, other)}
        print_json(compare(models))
    else:
        _score(run, words, checkpoint, outputs)


def _names_a_model(word: str) -> bool:
    return ("=" not in word and not word.startswith("-")) or os.path.isdir(expanded(word))  # noqa: PTH112


def _score(run: str, words: tuple[str, ...], checkpoint: str | None, outputs: dict[str, Path]) -> None:
    saved = noting_secrets(find_saved_model(run, words, checkpoint))
    inputs = {"RUN": str(saved.folder or run), **saved.settings.model_dump(mode="json")}
    for option, path in outputs.items():
        refuse_overwriting(option, path, words, inputs)
    if len({path.resolve() for path in outputs.values()}) < len(outputs):
        raise UserError("--predictions and --scores name one file. Give each its own.")
    evaluated = evaluate(saved)
    print_json(evaluated.evaluation.metrics)
    if "--predictions" in outputs:
        write_predictions(outputs["--predictions"], evaluated.predictions())
    if card := evaluated.scorecard(with_worst="--scores" in outputs):
        say_scores(card)
        if "--scores" in outputs:
            write_output(outputs["--scores"], json.dumps(card.model_dump(), indent=2) + "\n")


COMMANDS = [eval]

"""Defines the command that scores a trained model."""

import json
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
from accel_train.files import write_output
from accel_train.inference.evaluate import evaluate
from accel_train.inference.harness import Benchmark, find_benchmarked, score_benchmark
from accel_train.inference.saved_model import find_saved_model


@command_with_settings
@click.argument("run")
@checkpoint_option
@output_option(
    "--predictions",
    suffixes=(".jsonl", ".json", ".ndjson"),
    help="Write every input, output and reference to this .jsonl or .json file.",
)
@harness_options
def eval(
    run: str, words: tuple[str, ...], checkpoint: str | None, predictions: Path | None, benchmark: Benchmark | None
) -> None:
    """Print a model's validation metrics as JSON or, with data.test=FILE, its test metrics."""
    if benchmark:
        if predictions:
            raise UserError("--predictions has no effect with --harness. Remove one of them.")
        print_json(score_benchmark(noting_secrets(find_benchmarked(run, words, checkpoint)), benchmark))
        return
    saved = noting_secrets(find_saved_model(run, words, checkpoint))
    if predictions:
        inputs = {"RUN": str(saved.folder or run), **saved.settings.model_dump(mode="json")}
        refuse_overwriting("--predictions", predictions, words, inputs)
    evaluation = evaluate(saved, predict_all=predictions is not None)
    print_json(evaluation.metrics)
    if predictions:
        rows = [each.as_texts() | each.output.as_json() for each in evaluation.predictions]
        lines = [json.dumps(rows, indent=2)] if predictions.suffix.lower() == ".json" else map(json.dumps, rows)
        write_output(predictions, "".join(f"{line}\n" for line in lines))


COMMANDS = [eval]

"""Defines the command that measures speed."""

from functools import partial
from pathlib import Path

import click

from accel_train.cli.common import command_with_settings, import_transformers, output_option, refuse_overwriting
from accel_train.config.recipes import read_recipe, read_words
from accel_train.config.resolving import import_plugins


@partial(command_with_settings, usage="[RECIPE]... [SETTINGS]")
@click.option("--quick", is_flag=True, help="A quarter of the batch and few steps; by default, only bert_mlm.")
@click.option("--laps", type=click.IntRange(1), help="How many turns each takes: a step on a CPU, 25 on a GPU.")
@click.option("--ablate", is_flag=True, help="Also add one technique at a time to the stock model.")
@click.option("--compile/--no-compile", "compiled", default=None, help="Also try torch.compile; by default on a GPU.")
@output_option("--json", "file", suffixes=(".json",), help="Save the figures.")
def bench(
    words: tuple[str, ...], quick: bool, laps: int | None, ablate: bool, compiled: bool | None, file: Path | None
) -> None:
    """Measure throughput beside the Transformers Trainer or, under `accelerate launch`, beside one process.

    It needs no network and no data. data.train=PATH measures your own text, and model.name=NAME another model.
    """
    typed = [word for word in words if "=" in word or word.startswith("-")]
    recipes = [word for word in words if word not in typed]
    given = import_plugins(read_words(typed)[0])
    for recipe in recipes:  # a mistyped one is refused before torch is imported
        read_recipe(recipe, with_plugins="plugins" not in given)
    if file:
        refuse_overwriting("--json", file, typed, {"recipe": recipes})
    import_transformers()
    from accel_train.bench.benchmark import Options, run_benchmarks

    run_benchmarks(recipes, typed, Options(quick, laps, ablate, compiled, file))


COMMANDS = [bench]

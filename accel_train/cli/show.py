"""Defines the commands that show what a run would do, or has done."""

from pathlib import Path

import click
import yaml

from accel_train.api import Run
from accel_train.cli.common import command_with_settings, import_transformers, print_json
from accel_train.config.identity import as_recipe
from accel_train.config.recipes import read_recipe, read_words
from accel_train.config.resolving import import_plugins, resolve
from accel_train.console import printable, warn
from accel_train.data.corpus import find_corpus
from accel_train.distributed.launcher import require_library
from accel_train.errors import UserError, suggest
from accel_train.files import shipped
from accel_train.registry import RECIPES
from accel_train.runs.folder import RunFolder


@command_with_settings
def recipes(words: tuple[str, ...]) -> None:
    """List the recipes, with those of installed plugins and of plugins=[...]."""
    typed, problems = read_words(words)
    problems += [f"{key} has no bearing on the list of recipes. Remove it." for key in typed if key != "plugins"]
    if problems:
        raise UserError(*problems)
    import_plugins(typed)
    for name in RECIPES.names():
        try:
            print(printable(f"{name:<20} {' '.join(read_recipe(name).description.split())}"))
        except UserError as error:
            warn(f"The recipe {name} is left out. {error}")


@command_with_settings
def config(words: tuple[str, ...]) -> None:
    """Print the resolved settings, as a recipe file."""
    print(as_recipe(resolve(words, demo_by_default=False).settings), end="")


@command_with_settings
def records(words: tuple[str, ...]) -> None:
    """Print the training records as they are read, as JSON lines."""
    corpus = find_corpus(resolve(words).settings)
    for record in corpus.records("train"):
        print_json(record.values)
    corpus.report_skips(["train"])


@command_with_settings
@click.option("--count", type=click.IntRange(0), default=3, show_default=True, help="How many examples.")
@click.option("--json", "as_json", is_flag=True, help="Print only the examples, as the stock model takes them.")
def preview(words: tuple[str, ...], count: int, as_json: bool) -> None:
    """Show the first examples exactly as training will see them."""
    request = resolve(words)
    corpus = find_corpus(request.settings)
    import_transformers()
    from accel_train.plan.plan import make_plan
    from accel_train.plan.preview import Preview

    shown = Preview(make_plan(request.settings, corpus))
    if as_json:
        for example in shown.examples(count):
            print_json(example)
    else:
        shown.show(count, request)


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
def status(run: Path) -> None:
    """Say where a run stands. Exits 0 only if it has finished."""
    found = Run(run)
    folder, state, step = RunFolder(found.folder), found.status, found.step
    saved = ", ".join(map(str, folder.checkpoints.steps())) or "none"
    early = " early" * folder.metadata().get("stopped_early", False)
    print(f"{state}{early} at step {step} of {folder.metadata()['total_steps']}; checkpoints: {saved}")
    raise SystemExit(state != "finished")


@click.command()
@click.argument("name")
def launch_config(name: str) -> None:
    """Print the path of a config for `accelerate launch --config_file`."""
    configs = shipped("accelerate_configs")
    if name not in configs:
        raise UserError(f"There is no launch config {name!r}. {suggest(name, configs)}")
    print(configs[name])
    try:  # the launcher would fail before it starts a process that could name the extra
        require_library(name, yaml.safe_load(configs[name].read_bytes()))
    except UserError as error:
        warn(str(error))


COMMANDS = [recipes, config, records, preview, status, launch_config]

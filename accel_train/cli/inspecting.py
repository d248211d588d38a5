"""The commands that show what a run would do, or has done."""

from pathlib import Path

import click

from accel_train.cli.common import command_with_settings, import_transformers, print_json
from accel_train.config.identity import as_recipe
from accel_train.config.recipes import read_recipe
from accel_train.config.resolving import resolve
from accel_train.errors import UserError, suggest
from accel_train.files import shipped
from accel_train.training.naming import find_corpus
from accel_train.training.run_folder import RunFolder


@click.command()
def recipes() -> None:
    """List the recipes."""
    for name in shipped("recipes"):
        print(f"{name:<20} {read_recipe(name).description}")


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
    from accel_train.cli.previewing import Preview

    shown = Preview(request, corpus)
    if as_json:
        for example in shown.examples(count):
            print_json(example)
    else:
        shown.show(count)


@click.command()
@click.argument("run", type=click.Path(path_type=Path))
def status(run: Path) -> None:
    """Say where a run stands. Exits 0 only if it has finished."""
    folder = RunFolder(run)
    if not (facts := folder.facts()):
        raise UserError(f"{run} is not a run folder: it has no run.json. Give one of the folders in runs/.")
    state = "interrupted" if facts["status"] == "running" and not folder.is_claimed() else facts["status"]
    step = max([facts["step"], *(row["step"] for row in folder.metrics.rows()[-1:])])
    saved = ", ".join(map(str, folder.checkpoints.steps())) or "none"
    print(f"{state} at step {step} of {facts['total_steps']}; checkpoints: {saved}")
    raise SystemExit(state != "finished")


@click.command()
@click.argument("name")
def launch_config(name: str) -> None:
    """Print the path of a config for `accelerate launch --config_file`."""
    configs = shipped("accelerate_configs")
    if name not in configs:
        raise UserError(f"There is no launch config {name!r}. {suggest(name, configs)}")
    print(configs[name])


COMMANDS = [recipes, config, records, preview, status, launch_config]

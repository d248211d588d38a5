"""Defines the commands that show what a run would do, and how it went."""

import json
from pathlib import Path

import click
import yaml

from accel_train.api import Run
from accel_train.cli.common import command_with_settings, import_transformers, output_option, print_json
from accel_train.config.identity import as_recipe
from accel_train.config.privacy import shown_settings
from accel_train.config.recipes import read_recipe, read_words
from accel_train.config.resolving import import_plugins, resolve
from accel_train.config.settings import LogSettings
from accel_train.console import printable, warn
from accel_train.data.corpus import find_corpus
from accel_train.distributed.launcher import require_library
from accel_train.errors import UserError, suggest
from accel_train.files import expanded, shipped, write_output
from accel_train.registry import RECIPES
from accel_train.runs.folder import RunFolder
from accel_train.runs.scorecard import read_scorecards
from accel_train.tracking.report import SIGNATURE, History, render
from accel_train.tracking.scores import verdicts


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
    for card in read_scorecards(folder.scores) if state == "finished" else ():
        for sentence in verdicts(card):
            print(printable(sentence))
    if folder.awaits_verdict():
        print("Its baselines have not been scored yet.")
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


@click.command()
@click.argument("runs", metavar="RUN...", nargs=-1, required=True, type=click.Path(path_type=Path))
@output_option(
    "-o", "--output", suffixes=(".html", ".htm"), default="report.html", show_default=True, help="The page to write."
)
def report(runs: tuple[Path, ...], output: Path) -> None:
    """Write one HTML page of curves, samples and settings."""
    if output.exists() and not (output.is_file() and output.read_bytes().startswith(SIGNATURE.encode())):
        raise UserError(f"{output} exists, and is not an earlier report. Give another --output.")
    typed = {expanded(run).resolve(): run for run in runs}
    names = [path.name for path in typed]
    page = render(
        [_history(run, path.name if names.count(path.name) == 1 else str(run)) for path, run in typed.items()]
    )
    write_output(output, page)
    print(printable(str(output)))


def _history(run: Path, label: str) -> History:
    folder = RunFolder(expanded(run))
    metadata = folder.metadata() | {"status": Run(run).status}
    try:
        settings = yaml.safe_load(folder.config.read_bytes()) if folder.config.exists() else {}
    except yaml.YAMLError:
        raise UserError(f"{folder.config} is not YAML. Restore it, or remove it to do without settings.") from None
    cards = read_scorecards(folder.scores) if metadata["status"] == "finished" else []
    return History.read(label, metadata, shown_settings(settings or {}), folder.metrics, folder.samples, cards)


@click.command()
@click.option("--project", help="By default WANDB_PROJECT, or else accel-train.")
@click.option("--entity", help="The user or team that owns it; by default the login's own.")
@click.option("--print", "only_print", is_flag=True, help="Print the workspace's spec as JSON, with no network.")
def dashboard(project: str | None, entity: str | None, only_print: bool) -> None:
    """Create the W&B workspace for a project."""
    from accel_train.tracking.dashboard import create_workspace, workspace_spec

    project = project or LogSettings().wandb_project
    print(json.dumps(workspace_spec(project), indent=2) if only_print else create_workspace(entity, project))


COMMANDS = [recipes, config, records, preview, status, launch_config, report, dashboard]

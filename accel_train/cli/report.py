"""Defines the commands that show how runs went."""

import json
from pathlib import Path

import click
import yaml

from accel_train.api import Run
from accel_train.cli.common import output_option
from accel_train.config.privacy import shown_settings
from accel_train.config.settings import LogSettings
from accel_train.console import printable
from accel_train.errors import UserError
from accel_train.files import expanded, write_output
from accel_train.runs.folder import RunFolder
from accel_train.tracking.report import SIGNATURE, History, render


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
    return History.read(label, metadata, shown_settings(settings or {}), folder.metrics, folder.samples)


@click.command()
@click.option("--project", help="By default WANDB_PROJECT, or else accel-train.")
@click.option("--entity", help="The user or team that owns it; by default the login's own.")
@click.option("--print", "only_print", is_flag=True, help="Print the workspace's spec as JSON, with no network.")
def dashboard(project: str | None, entity: str | None, only_print: bool) -> None:
    """Create the W&B workspace for a project."""
    from accel_train.tracking.dashboard import create_workspace, workspace_spec

    project = project or LogSettings().wandb_project
    print(json.dumps(workspace_spec(project), indent=2) if only_print else create_workspace(entity, project))


COMMANDS = [report, dashboard]

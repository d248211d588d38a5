"""The commands that take a model out of its run."""

import click

from accel_train.cli.common import command_with_settings
from accel_train.cli.using import checkpoint_option
from accel_train.console import printable
from accel_train.serving import exporting


@command_with_settings
@click.argument("run")
@click.argument("dest")
@checkpoint_option
@click.option("--public", is_flag=True, help="Make the Hub repository public, or a folder fit to be published.")
def export(run: str, dest: str, words: tuple[str, ...], checkpoint: str | None, public: bool) -> None:
    """Write a model with its card to DEST: a new folder, s3://bucket/prefix or hf://user/name."""
    print(printable(exporting.export(run, dest, words, checkpoint, public=public)))


COMMANDS = [export]

"""The commands that take a model out of its run."""

import click

COMMANDS: list[click.Command] = []

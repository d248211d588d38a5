"""The command that looks after the cache."""

import click

COMMANDS: list[click.Command] = []

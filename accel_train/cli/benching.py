"""The command that measures speed."""

import click

COMMANDS: list[click.Command] = []

"""The commands that show how runs went."""

import click

COMMANDS: list[click.Command] = []

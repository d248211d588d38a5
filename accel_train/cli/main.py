"""Groups the commands, and turns their errors into messages and exit codes."""

import errno
import os
import time
from collections.abc import Sequence
from typing import Any

import click

from accel_train import __version__
from accel_train.cli import bench, cache, compare, evaluate, inference, plan, show, train
from accel_train.console import plain_console, printable, redact_diagnostics
from accel_train.errors import RunError, UserError
from accel_train.urls import redacted

_MODULES = (train, plan, show, compare, evaluate, inference, cache, bench)


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        redact_diagnostics()
        try:
            return super().invoke(ctx)
        except click.UsageError as error:  # it quotes the word that it did not expect
            if (message := redacted(error.format_message())) == error.format_message():
                raise
            raise click.UsageError(message, error.ctx) from None
        except (UserError, RunError) as error:
            _fail(ctx, error.args, status=2 if isinstance(error, UserError) else 1, shared=error.is_on_every_rank)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            remedy = "Make room where the run folder and the cache are, then run the same command again."
            _fail(ctx, [f"The disk is full: {error}. The checkpoints are intact. {remedy}"], status=1)


def _fail(ctx: click.Context, problems: Sequence[str], status: int, *, shared: bool = False) -> None:
    if os.environ.get("LOCAL_RANK", "0") != "0":
        time.sleep(5)  # if the first rank has the same error, the launcher ends this one before it repeats it
        problems = () if shared else problems
    for problem in problems:
        plain_console(stderr=True).print(f"Error: {printable(problem)}", style="red")
    ctx.exit(status)


@click.group(cls=_Commands, commands=[command for module in _MODULES for command in module.COMMANDS])
@click.version_option(__version__)
def main() -> None:
    """Fast, exact and resumable training of Transformers models.

    SETTINGS are dotted.key=value words, one of them recipe=NAME. Try: accel-train train recipe=bert_mlm
    """

"""Gives `eval` its options for lm-evaluation-harness."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import click

from accel_train.errors import UserError
from accel_train.inference.harness import Benchmark

_OPTIONS = (
    click.option(
        "--harness",
        metavar="TASK,…",
        multiple=True,
        help="Score tasks of lm-evaluation-harness instead: names, task files or folders of them.",
    ),
    click.option("--shots", type=click.IntRange(0), metavar="N", help="With --harness: few-shot examples a prompt."),
    click.option("--limit", type=click.IntRange(1), metavar="N", help="With --harness: each task's first N records."),
    click.option("--chat-template", is_flag=True, help="With --harness: put the prompts in the chat template."),
    click.option(
        "--trust-task-code",
        is_flag=True,
        help="With --harness: run a task file's Python, a metric from the Hub, or code that the model writes.",
    ),
)


def harness_options(function: Callable[..., None]) -> Callable[..., None]:
    """Adds the options, and hands them to the command as `benchmark`, which is None without `--harness`."""

    @wraps(function)
    def command(*, harness: tuple[str, ...], **others: Any) -> None:
        own = {name: others.pop(name) for name in ("shots", "limit", "chat_template", "trust_task_code")}
        tasks = [task.strip() for listed in harness for task in listed.split(",") if task.strip()]
        if harness and not tasks:
            raise UserError("--harness names no task. Give some, as in --harness hellaswag,arc_easy.")
        if not tasks and (idle := [name for name, value in own.items() if value is not None and value is not False]):
            raise UserError(f"--{idle[0].replace('_', '-')} has no effect without --harness TASK. Remove it.")
        function(benchmark=Benchmark(tasks, **own) if tasks else None, **others)

    decorated: Callable[..., None] = command
    for option in reversed(_OPTIONS):
        decorated = option(decorated)
    return decorated

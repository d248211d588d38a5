"""Defines `chat`, which reads messages from the terminal or a pipe and prints the answers."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from accel_train.cli.common import checkpoint_option, command_with_settings, noting_secrets
from accel_train.console import printable, say
from accel_train.errors import UserError, explained
from accel_train.gc_tuning import reduced_gc
from accel_train.inference.generate import find_generator
from accel_train.registry import TASKS
from accel_train.tasks.base import overrides

if TYPE_CHECKING:
    from accel_train.inference.chat import Conversation

_HELP = (
    "/new starts afresh, /system TEXT does so with a system prompt, and /exit or Ctrl-D leaves. "
    "Ctrl-C ends an answer. A line that ends in \\ goes on."
)


@command_with_settings
@click.argument("run")
@checkpoint_option
@click.option("--system", metavar="TEXT", help="The system prompt.")
def chat(run: str, words: tuple[str, ...], checkpoint: str | None, system: str | None) -> None:
    """Talk to a chat model in the terminal. From a pipe, each line is a message."""
    saved = noting_secrets(find_generator(run, words, checkpoint))
    if not overrides(TASKS[name := saved.settings.task.name], "conversation"):
        raise UserError(
            f"{run} is a model for the task {name}, which holds no chats. "
            "Give it a prompt with `accel-train generate`, or train a chat model with recipe=sft."
        )
    system = system and _checked(system, "--system")
    with reduced_gc():
        from accel_train.inference.chat import conversation_with

    with conversation_with(saved, system) as conversation:
        _talk(conversation, is_typed=sys.stdin.isatty())


def _talk(conversation: Conversation, *, is_typed: bool) -> None:
    was_interrupted = False
    for line in _typed_lines() if is_typed else _piped_lines():
        try:
            match _checked(line, "The message").split(maxsplit=1):
                case []:
                    pass
                case ["/exit" | "/quit" | "/bye"]:
                    return
                case ["/help"]:
                    say(_HELP, "dim")
                case ["/new" | "/clear" | "/reset"]:
                    conversation.clear()
                    say("This is a new conversation.", "dim")
                case ["/system", *text]:
                    conversation.set_system("".join(text))
                    say(f"This is a new conversation, with {'that' if text else 'no'} system prompt.", "dim")
                case _:
                    _answer(conversation, line)
                    was_interrupted = False
        except KeyboardInterrupt:
            if was_interrupted and not is_typed:  # nothing else would stop a long file
                raise
            was_interrupted = True
            say("The answer was stopped.", "dim")
        except UserError as error:
            if not is_typed:
                raise
            say(f"Error: {error}", "red")


def _answer(conversation: Conversation, text: str) -> None:
    try:
        notice = conversation.answer(text, lambda piece: print(printable(piece), end="", flush=True))
    except KeyboardInterrupt:
        print(flush=True)
        raise
    print(flush=True)
    if notice:
        say(notice, "dim")


def _typed_lines() -> Iterator[str]:
    import readline  # noqa: F401  # it gives `input` editing, and the arrow keys' history

    say(_HELP, "dim")
    opening, going_on = ("> ", "… ") if sys.stdout.isatty() else ("", "")
    while True:
        try:
            text = input(opening)
            while text.endswith("\\"):
                text = f"{text[:-1]}\n{input(going_on)}"
        except KeyboardInterrupt:
            say("\n/exit or Ctrl-D leaves.", "dim")
        except EOFError:
            say("")
            return
        else:
            yield text


def _piped_lines() -> Iterator[str]:
    for line in sys.stdin.buffer:
        yield line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")


def _checked(text: str, what: str) -> str:
    with explained(f"{what} is not UTF-8 text", "Convert it."):
        text.encode()  # other bytes are kept as lone surrogates, which no tokenizer takes
    return text

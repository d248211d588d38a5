"""Defines the two failures that are reported as a message, without a traceback."""

import difflib
import errno
import shlex
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from accel_train.urls import redacted

DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""A write fails with these when there is no room: on the disk, in a quota, or under a limit on a file's size."""


class UserError(Exception):
    """The settings or the data are wrong (exit status 2).

    Each problem names the key or `file:line`, the value, and the remedy. Credentials in it are hidden.
    """

    is_on_every_rank = False

    def __init__(self, *problems: str) -> None:
        self.problems = tuple(map(redacted, problems))
        super().__init__(*self.problems)

    def __str__(self) -> str:
        return "\n".join(self.problems)


class RunError(Exception):
    """A run cannot go on, for a known reason (exit status 1)."""

    is_on_every_rank = False

    def __init__(self, *problems: str) -> None:
        super().__init__(*map(redacted, problems))


@contextmanager
def explained(problem: str, remedy: str) -> Iterator[None]:
    """Turns any error inside into a `UserError`, since stores, clients and decompressors share no class of error."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        told = "".join(traceback.format_exception(error))  # a caller in Python would be shown it
        raise UserError(f"{problem} ({cause}). {remedy}") from (error if redacted(told) == told else None)


def suggest(wrong: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest of `known`, or all of them if none is near."""
    names = sorted(known)
    nearest = difflib.get_close_matches(wrong, names, n=1)
    return f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(names)}."


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Refuses `purpose` unless the modules, which `extra` installs, are there. It does not import them."""
    if missing := [module for module in modules if find_spec(module) is None]:
        root = Path(__file__).parents[1]
        # Only once it is installed does pip take the name for this package, and ask no index about it.
        target = ["-e", f"{root}[{extra}]"] if (root / "pyproject.toml").is_file() else [f"accel-train[{extra}]"]
        command = shlex.join(["pip", "install", *target])
        raise UserError(f"{purpose} needs {' and '.join(missing)}. Install the extra {extra}: {command}")


def first_line(error: Exception) -> str:
    """Returns the gist of a library's error, to stand in a sentence."""
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__

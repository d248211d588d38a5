"""Keeps the one-process launcher from killing a run that is saving. It runs as a script: `watchdog.py LAUNCHER_PID`.

On SIGTERM or Ctrl-C the launcher sends SIGTERM to all its descendants, and SIGKILL five seconds later. Nothing changes
that time, so this one of them suspends the launcher until the run is done. A run that escaped the launcher instead
would still end with its job, which lasts only as long as the launcher does.

It is a process because the run handles no signal in the midst of a long kernel, and could not resume the launcher if
it were killed itself.
"""

import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_SECONDS_BEFORE_SUSPENDING = 3
"""A quicker save leaves the launcher alone, since a shell reports a suspended one and shows its prompt."""
_SECONDS_FOR_LAST_WORDS = 1


@contextmanager
def holding_back(launcher: int) -> Iterator[None]:
    """The launcher with this process id kills nothing until the block has ended."""
    command = [sys.executable, "-I", "-S", __file__, str(launcher)]
    pipe = subprocess.PIPE
    watchdog = subprocess.Popen(command, bufsize=0, stdin=pipe, stdout=pipe, start_new_session=True)
    assert watchdog.stdout is not None
    watchdog.stdout.read(1)  # it is listening
    try:
        yield
    finally:
        # A byte rather than the pipe's end, which a forked child would hold open.
        threading.Thread(target=watchdog.communicate, args=[b"."], daemon=True).start()


def _watch(launcher: int) -> None:
    """Standard input becomes readable when the run is done, or dead."""
    signalled, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup)
    signal.signal(signal.SIGTERM, lambda *_: None)
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1):  # a scheduler may signal every process of a job
        signal.signal(number, signal.SIG_IGN)
    os.write(1, b".")

    select.select([0, signalled], [], [])
    if select.select([0], [], [], _SECONDS_BEFORE_SUSPENDING)[0]:
        return
    with suppress(ProcessLookupError):
        os.kill(launcher, signal.SIGSTOP)
        select.select([0], [], [])
        time.sleep(_SECONDS_FOR_LAST_WORDS)
        os.kill(launcher, signal.SIGCONT)


if __name__ == "__main__":
    _watch(int(sys.argv[1]))

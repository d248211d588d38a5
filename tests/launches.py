"""Shares one `accelerate launch` for each backend among many tests, since starting costs more than their runs do."""

import functools
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import pytest
from support import PATIENCE, Run, free_port, launched, train, train_in_plain_pytorch, write_lines


@dataclass(frozen=True)
class Backend:
    name: str
    processes: int
    kind: str  # as a run records it
    config: str = ""  # a file of the user's own, in place of the shipped one of that name
    nodes: int = 1  # each has a launcher of its own, on loopback


@dataclass(frozen=True, eq=False)
class Case:
    """A run to make on each of `backends`. Its `settings` are a function of the `job` fixture."""

    name: str
    settings: Callable
    backends: tuple
    files: dict = field(default_factory=dict)  # lines by name, written to the working folder
    fast_path: bool = True
    resumes_at: int = 0  # the step at which a second copy of the run stops and resumes
    takes_over: tuple = ()  # the steps between which the launch has a run that one process began
    remedy: str = ""  # of a run that is refused; it ends the launch, so a backend has one such case at most


def on_their_backends(*cases):
    """Repeats a test for each case on each of its backends."""
    rows = [
        pytest.param(backend, case, id=f"{backend.name}-{case.name}", marks=pytest.mark.launch)
        for case in cases
        for backend in case.backends
    ]
    return pytest.mark.parametrize(("backend", "case"), rows)


class Launches:
    """The runs of some (backend, case) pairs and their references, each made once, when a test first asks for it.

    They all lie in the working folder, and no test may change them.
    """

    def __init__(self, pairs, job):
        self.pairs = list(dict.fromkeys(pairs))
        self._settings = functools.cache(lambda case: case.settings(job))
        for _, case in self.pairs:
            for name, lines in case.files.items():
                write_lines(name, lines)
        self.outcome = functools.cache(self._launch)
        self.alone = functools.cache(lambda case: train(f"alone/{case.name}", self._settings(case)))
        self.plain_pytorch = functools.cache(lambda case: train_in_plain_pytorch(self._settings(case)))

    def cases(self, backend):
        return sorted((case for each, case in self.pairs if each == backend), key=lambda case: bool(case.remedy))

    def settings(self, backend, case):
        """With a cache for each backend, so that each has to fill one."""
        return self._settings(case) | {"data.cache_dir": f"{backend.name}/cache"}

    def run(self, backend, case, resumed=False):
        _, log = self.outcome(backend)
        run = Run(_folder(backend, case, resumed))
        ending = run.facts["status"] if (run.folder / "run.json").exists() else "not begun"
        assert ending == ("stopped" if case.takes_over else "finished"), log
        return run

    def _launch(self, backend):
        """Returns its exit status, or None if it hung, and what it printed."""
        runs = {}
        for case in self.cases(backend):
            runs |= self._prepare(backend, case)
        config, flags = ("ddp", ["--config_file", backend.config]) if backend.config else (backend.name, [])
        flags += ["--num_machines", backend.nodes, "--main_process_ip", "127.0.0.1"] if backend.nodes > 1 else []
        status, port = None, free_port()
        with ExitStack() as stack, suppress(psutil.TimeoutExpired):
            nodes = [
                stack.enter_context(launched(runs, config, backend.processes, [*flags, "--machine_rank", rank], port))
                for rank in range(backend.nodes)
            ]
            status = max((each.wait(PATIENCE) for each in nodes), key=abs)
        return status, "".join(each.log.read_text() for each in nodes)

    def _prepare(self, backend, case):
        """Returns the settings of the case's commands by folder, in which ./ names a folder for the second time."""
        settings, folder = self.settings(backend, case), _folder(backend, case)
        if case.takes_over:
            first, last = case.takes_over
            train(folder, settings | {"train.stop_after": first})
            return {folder: settings | {"train.stop_after": last}}
        if case.resumes_at:
            copy = _folder(backend, case, resumed=True)
            return {folder: settings, copy: settings | {"train.stop_after": case.resumes_at}, f"./{copy}": settings}
        return {folder: settings}


def _folder(backend, case, resumed=False):
    return Path(backend.name, f"{case.name}-resumed" if resumed else case.name)

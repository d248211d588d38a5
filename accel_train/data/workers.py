"""Shares out the jobs that fill the cache: among processes, among the ranks of a launch, or over a Ray cluster.

A job builds entries under their locks and returns nothing. So it does not matter who runs it, or how often.
"""

import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import psutil

from accel_train.config.plugins import import_installed, import_listed
from accel_train.config.settings import PrepareSettings
from accel_train.console import redact_diagnostics, say
from accel_train.data.cache_folder import Kind, absent, cached_folder, entry_folder, is_being_built, is_built
from accel_train.data.progress import DataProgress, Meter
from accel_train.data.ray_cluster import ray_tasks
from accel_train.errors import RunError, UserError, first_line

BYTES_A_PROCESS = 64 << 20
"""A process takes seconds to import Transformers, which less text does not repay. The tokenizer has threads anyway."""
_MEMORY_A_PROCESS = 1 << 30
_LIGHT_THREADS = 8
_LIGHT_BYTES_FOR_RAY = 4 << 30


class Job(Protocol):
    """A job makes entries of the cache."""

    @property
    def size(self) -> int:
        """It reads this many bytes."""

    @property
    def folders(self) -> list[Path]: ...

    def run(self, tool: Any, meter: Meter) -> None:
        """`tool` is what all the jobs share, and is costly to send."""


class _Pool(NamedTuple):
    submit: Callable[[Job, int], Future[int]]
    width: Callable[[], int]
    """This tells how many jobs to have under way."""
    reports: bool = False
    """Its jobs tell their progress themselves."""


@dataclass(frozen=True)
class Workers:
    """Runs jobs as the `prepare` settings say."""

    settings: PrepareSettings = PrepareSettings()  # noqa: RUF009 (it is frozen)
    plugins: Sequence[str] = ()

    def entry(
        self,
        cache_dir: Path,
        kind: Kind,
        key: object,
        origin: str,
        assemble: Callable[[Path], object],
        find_jobs: Callable[[], Sequence[Job]],
        description: str,
        *,
        tool: object = None,
        is_light: bool = False,
    ) -> Path:
        """Returns an entry that `assemble` makes of what the jobs make. Light jobs only wait for disks and networks.

        The ranks of a launch exchange no message. Each runs its share of the jobs; then the first to get the entry's
        lock runs all that are left, which on a node with a cache of its own are the other nodes' shares.
        """
        jobs, ranks = cache(find_jobs), int(os.environ.get("WORLD_SIZE", 1))
        if ranks > 1 and self.settings.executor == "local" and not is_built(entry_folder(cache_dir, kind, key)):
            own, on_node = jobs()[int(os.environ.get("RANK", 0)) :: ranks], int(os.environ.get("LOCAL_WORLD_SIZE", 1))
            self._run(own, f"{description} (the first rank's share)", cache_dir, tool, is_light, on_node)

        def build(draft: Path) -> None:
            self._run(jobs(), description, cache_dir, tool, is_light)
            unfinished = (job for job in jobs() if not all(map(is_built, job.folders)))
            for job in unfinished:  # another process has it in hand, or died with it
                job.run(tool, Meter(job.size))
            assemble(draft)

        return cached_folder(cache_dir, kind, key, origin, build)

    def _run(
        self, jobs: Sequence[Job], description: str, cache_dir: Path, tool: object, is_light: bool, sharers: int = 1
    ) -> None:
        """Runs the jobs that are neither done nor in other hands. `sharers` processes share this machine."""
        lacking = absent([folder for job in jobs for folder in job.folders])
        jobs = [job for job in jobs if not lacking.isdisjoint(job.folders)]
        if not jobs:
            return
        total = sum(job.size for job in jobs)
        with (
            DataProgress(description, total) as progress,
            self._pool(jobs, cache_dir, tool, is_light, sharers, progress) as pool,
        ):
            if pool:
                _run_in(pool, jobs, total, progress)
            else:
                for job in jobs:
                    _run_job(job, tool, Meter(job.size, total * (job is jobs[0]), progress.advance))

    @contextmanager
    def _pool(
        self, jobs: Sequence[Job], cache_dir: Path, tool: object, is_light: bool, sharers: int, progress: DataProgress
    ) -> Iterator[_Pool | None]:
        """Yields None where this process had better run the jobs itself."""
        total, given = sum(job.size for job in jobs), self.settings.workers
        on_ray = self.settings.executor == "ray" and (not is_light or total > _LIGHT_BYTES_FOR_RAY)
        count = 0 if on_ray or is_light else _process_count(given, len(jobs), total, sharers)
        if len(jobs) == 1 and not (on_ray and total > BYTES_A_PROCESS):
            yield None
        elif is_light and not on_ray:
            with _threads(_LIGHT_THREADS, tool, progress) as pool:
                yield pool
        elif on_ray and (shipment := _Shipment.of(tool, jobs[0], self.plugins)):
            with ray_tasks(_run_shipped, shipment, given, cache_dir) as (submit, width):
                _start([submit(None, 0) for _ in range(min(given or 0, len(jobs)))])
                yield _Pool(lambda job, ahead: submit(_pickled(job), ahead), width)
        elif count and (shipment := _Shipment.of(tool, jobs[0], self.plugins)):
            with _processes(count, sharers, shipment) as pool:
                yield pool
        else:
            yield None


def _process_count(given: int | None, jobs: int, total: int, sharers: int) -> int:
    """Returns how many processes to start. One would be no better than this one, so that is 0."""
    count = given // sharers if given else total // BYTES_A_PROCESS
    if not given and count > 1:
        count = min(count, min(_cores(), psutil.virtual_memory().available // _MEMORY_A_PROCESS) // sharers)
    return min(count, jobs) if count > 1 else 0


def _cores() -> int:
    import loky

    return loky.cpu_count()  # which heeds a container's limit


def _run_in(pool: _Pool, jobs: Sequence[Job], total: int, progress: DataProgress) -> None:
    running: dict[Future[int], Job] = {}

    def finish_some() -> None:
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            size, tokens = running.pop(future).size, future.result()
            if not pool.reports:
                progress.advance(size, tokens)

    for job in jobs:
        while len(running) >= pool.width():
            finish_some()
        running[pool.submit(job, total * (job is jobs[0]))] = job
    while running:
        finish_some()


def _run_job(job: Job, tool: object, meter: Meter) -> int:
    if not any(map(is_being_built, job.folders)):
        job.run(tool, meter)
    meter.add_bytes(job.size)
    return meter.tokens


@contextmanager
def _threads(count: int, tool: object, progress: DataProgress) -> Iterator[_Pool]:
    def submit(job: Job, ahead: int) -> Future[int]:
        return threads.submit(_run_job, job, tool, Meter(job.size, ahead, progress.advance))

    with ThreadPoolExecutor(count, "digests") as threads:
        yield _Pool(submit, lambda: count, reports=True)


class _Shipment(NamedTuple):
    """This is what another process needs before it can run jobs. The plugins have to precede any unpickling."""

    folder: str
    import_path: tuple[str, ...]
    plugins: tuple[str, ...]
    tool: bytes

    @classmethod
    def of(cls, tool: object, job: Job, plugins: Sequence[str]) -> "_Shipment | None":
        try:
            _pickled(job)
            return cls(str(Path.cwd()), tuple(sys.path), tuple(plugins), _pickled(tool))
        except (pickle.PicklingError, TypeError) as error:
            say(f"The task cannot be sent to other processes ({first_line(error)}), so this one prepares the data.")
            return None


@contextmanager
def _processes(count: int, sharers: int, shipment: _Shipment) -> Iterator[_Pool]:
    """Loky's are fresh interpreters, as a fork would not be, and do not run the user's script again."""
    import loky

    env = {"RAYON_NUM_THREADS": str(-(-_cores() // (count * sharers))), "OMP_NUM_THREADS": "1"}
    pool = loky.ProcessPoolExecutor(count, initializer=_follow_parent, initargs=(os.getpid(),), env=env)
    try:
        _start([pool.submit(_run_shipped, shipment, None, 0) for _ in range(count)])
        yield _Pool(lambda job, ahead: pool.submit(_run_shipped, shipment, _pickled(job), ahead), lambda: 2 * count)
    except BrokenExecutor as error:
        raise RunError(
            f"A process that prepared data has died ({first_line(error)}). If it ran out of memory, lower "
            f"prepare.workers from {count}. The shards that are finished are kept."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _start(workers: Sequence[Future[int]]) -> None:
    """Waits until they have all imported the task, so that one that cannot fails before any work is shared out."""
    for each in workers:
        each.result()


def _follow_parent(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends with it even if it is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def _pickled(thing: object) -> bytes:
    import cloudpickle

    return cloudpickle.dumps(thing)


def _run_shipped(shipment: _Shipment, pickled_job: bytes | None, ahead: int) -> int:
    tool = _unpacked(shipment)
    if pickled_job is None:
        return 0
    job = pickle.loads(pickled_job)
    try:
        return _run_job(job, tool, Meter(job.size, ahead))
    except UserError as error:  # a subclass may not come back from a pickle as it was
        raise UserError(*error.problems) from None


@lru_cache(maxsize=1)
def _unpacked(shipment: _Shipment) -> object:
    redact_diagnostics()
    with suppress(OSError):  # another machine needs it only for relative paths
        os.chdir(shipment.folder)
    sys.path += [each for each in shipment.import_path if each not in sys.path]
    import_installed()
    import_listed(shipment.plugins)
    return pickle.loads(shipment.tool)

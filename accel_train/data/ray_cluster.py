"""Runs a function as Ray tasks, on the cluster that `RAY_ADDRESS` names or on a private one on loopback."""

import logging
import os
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from accel_train.errors import RunError, UserError, explained, first_line, require_extra
from accel_train.files import Unwritable

_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_worker_niceness": "0"}
"""Despite its name, the second keeps Ray on loopback on Linux too. Without the third, any busy program starves it."""


@contextmanager
def ray_tasks(
    function: Callable[..., int], shared: object, workers: int | None, cache: Path
) -> Iterator[tuple[Callable[..., Future[int]], Callable[[], int]]]:
    """Yields what starts `function(shared, *arguments)`, and what tells how many to have under way.

    Ray places the tasks, and runs one again if its process or its node dies.
    """
    require_extra("ray", "prepare.executor=ray", "ray")
    import ray

    with _mark_in(cache) as mark, _connected(workers):
        task = ray.remote(num_cpus=1)(_checked)
        stored, started = ray.put(shared), {}

        def submit(*arguments: object) -> Future[int]:
            reference = task.remote(mark, function, stored, *arguments)
            future = reference.future()
            started[future] = reference
            future.add_done_callback(started.pop)
            return future

        try:
            # A queue makes a cluster that can grow do so.
            yield submit, lambda: workers or 2 * int(ray.cluster_resources().get("CPU", 0)) + 2
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, UserError | RunError | OSError):
                raise error.cause from None
            raise
        except ray.exceptions.RayError as error:
            raise RunError(
                f"Ray could not finish a shard ({first_line(error)}). The shards that are finished are kept."
            ) from None
        finally:
            for reference in list(started.values()):
                ray.cancel(reference, force=True)


@contextmanager
def private_nodes() -> Iterator[None]:
    """Ray nodes that are started inside listen on loopback alone, and contact nothing.

    Even with the dashboard and the reports off, Ray starts the dashboard's process, which asks the metadata services of
    three clouds where it runs. No option stops that, so the process is not started.
    """
    from unittest.mock import patch

    from ray._private import node, ray_constants

    with (
        patch.dict(os.environ, _PRIVATE),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server"),
    ):
        yield


@contextmanager
def _connected(workers: int | None) -> Iterator[None]:
    import ray

    with ExitStack() as stack:
        if not ray.is_initialized():  # else the caller's own program has a cluster
            if threading.current_thread() is threading.main_thread():  # Ray sets its own
                stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
            stack.callback(ray.shutdown)
            quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            if address := os.environ.get("RAY_ADDRESS"):
                with explained(f"RAY_ADDRESS={address} cannot be joined", "Check it, or unset it to use this machine."):
                    ray.init(address, **quiet)
            else:
                stack.enter_context(private_nodes())
                ray.init("local", num_cpus=workers, num_gpus=0, include_dashboard=False, **quiet)
        yield


@contextmanager
def _mark_in(cache: Path) -> Iterator[str]:
    """Yields a file by which a node can tell that it has this very cache."""
    with ExitStack() as stack:
        try:
            mark = stack.enter_context(tempfile.NamedTemporaryFile(dir=cache.absolute(), prefix=".ray-"))
        except OSError as error:
            raise Unwritable(f"The cache {cache} cannot be written: {error.strerror}. {Unwritable.REMEDY}") from None
        yield mark.name


def _checked(mark: str, function: Callable[..., int], *arguments: object) -> int:
    if not Path(mark).exists():
        raise UserError(
            f"The Ray node {os.uname().nodename} does not share the cache {Path(mark).parent}. "
            "Give a data.cache_dir that every node has mounted at the same path."
        )
    os.environ["RAYON_NUM_THREADS"] = "1"  # in a `runtime_env`, it would keep Ray from using its ready workers
    return function(*arguments)

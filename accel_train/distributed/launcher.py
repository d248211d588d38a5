"""Reads what `accelerate launch` tells a process, and allows for what it does unasked. This needs no torch."""

import os
import re
import socket
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from ipaddress import ip_address
from pathlib import Path
from typing import Any

import psutil

from accel_train.errors import DISK_FULL, require_extra

_PRECISION = "ACCELERATE_MIXED_PRECISION"
"""Every launch sets it, if only to `no`."""
_COMMAND = re.compile(r"accelerate([ -]|\.commands\.)launch")
_LOCAL = re.compile("lo|docker|virbr|br-")
_PREFIXES = ("RANK", "WORLD_SIZE", "LOCAL_", "MASTER_", "TORCHELASTIC_", "ACCELERATE_")


def asks(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def precision() -> str:
    return os.environ.get(_PRECISION, "no")


def compile_options() -> dict[str, str]:
    """For `torch.compile`. It has a `backend` only if the launcher asks for compiling."""
    backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
    options = {"backend": backend, "mode": os.environ.get("ACCELERATE_DYNAMO_MODE", "default")}
    return {name: value for name, value in options.items() if value not in ("no", "default")}


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def processes_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def grace_seconds() -> float | None:
    """How long the launcher waits between SIGTERM and SIGKILL. None if there is none, or it is made to wait."""
    if _is_torchrun():
        return float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30)) if _reads_timeout() else 30
    return 5 if parent_id() == 1 else None


def how_to_wait_longer() -> str:
    """The advice for a run that needs more than `grace_seconds`."""
    if not _is_torchrun():
        return "It is the container's first process: start it under an init (`docker run --init`)."
    if _reads_timeout():
        return "Raise TORCH_ELASTIC_SHUTDOWN_TIMEOUT."
    return "Signal one of the run's own processes instead, or set TORCH_ELASTIC_SHUTDOWN_TIMEOUT under PyTorch 2.12."


def suspendable_id() -> int | None:
    """The one-process launcher's id, unless it is a container's first process, which ignores SIGSTOP from within."""
    return None if _is_torchrun() or (parent := parent_id()) == 1 else parent


def _is_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _reads_timeout() -> bool:
    """Whether torchrun knows TORCH_ELASTIC_SHUTDOWN_TIMEOUT."""
    return tuple(map(int, version("torch").split(".")[:2])) >= (2, 12)


def relayed_log() -> Path | None:
    """Where the one-process launcher copies our standard error to. It dies if that disk is full."""
    parent = None if _is_torchrun() else parent_id()
    return Path(os.path.realpath(f"/proc/{parent}/fd/2")) if parent else None


def bypass_relay() -> None:
    """Writes messages straight to the launcher's log where standard output is that file too, as in a batch job."""
    with suppress(OSError):
        if (log := relayed_log()) and not os.isatty(1) and os.path.samestat(log.stat(), os.fstat(1)):
            os.dup2(1, 2)


def is_full(log: Path) -> bool:
    """Only a write can tell, since a quota may be the limit. It adds an empty line."""
    try:
        with os.fdopen(
            os.open(log, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY), "wb", buffering=0
        ) as file:
            file.write(b"\n")
    except OSError as error:
        return error.errno in DISK_FULL
    return False


def parent_id() -> int | None:
    """The launcher's process id, if it started this process itself."""
    try:
        parent = psutil.Process(os.getppid())
        return parent.pid if _PRECISION in os.environ and _COMMAND.search(" ".join(parent.cmdline())) else None
    except psutil.Error:
        return None


def chose_one_thread() -> bool:
    """It sets OMP_NUM_THREADS=1 unless it is told otherwise, however many cores there are."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or _PRECISION not in os.environ:
        return False
    try:
        parent = psutil.Process(os.getppid())
        flags = " ".join(parent.cmdline()).replace("-", "_")
        return "OMP_NUM_THREADS" not in parent.environ() and "threads_per_process" not in flags
    except psutil.Error:
        return False


def forget() -> None:
    """For a child of a launched process that is to run alone."""
    for variable in [each for each in os.environ if each.startswith(_PREFIXES)]:
        del os.environ[variable]


def require_library(name: str, launch_config: Mapping[str, Any]) -> None:
    if launch_config["distributed_type"] == "DEEPSPEED":
        require_extra("deepspeed", name, "deepspeed")


def interface_towards(host: str) -> str | None:
    """Names the network interface that leads to the first node. Gloo goes by its own host name, often a loopback."""
    addresses = {each.address: name for name, own in psutil.net_if_addrs().items() for each in own}
    try:
        family, *_, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # which only looks up the route
            own = probe.getsockname()[0]
    except OSError:
        return None
    if not ip_address(own).is_loopback or host in ("localhost", address[0]):
        return addresses.get(own)
    # This is the first node, and only its own table of hosts takes its name for a loopback.
    usable = (name for name, state in psutil.net_if_stats().items() if state.isup and not _LOCAL.match(name))
    with_ipv4 = {name for address, name in addresses.items() if "." in address}
    return next((name for name in usable if name in with_ipv4), None)


def ready_to_connect(*, on_cpu: bool) -> dict[str, Any]:
    """Readies the launched backend's library, and returns the arguments for Accelerate's `PartialState`."""
    if processes() > processes_on_node() and (interface := interface_towards(os.environ.get("MASTER_ADDR", ""))):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if not on_cpu and "PYTORCH_CUDA_ALLOC_CONF" not in os.environ:  # batches of every size would fragment the memory
        os.environ.setdefault("PYTORCH_ALLOC_CONF", "expandable_segments:True")
    if on_cpu:  # or DeepSpeed, which Accelerate imports wherever it is installed, warns on standard output
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if asks("ACCELERATE_USE_DEEPSPEED"):
        require_extra("deepspeed", "A ZeRO launch", "deepspeed")
        if on_cpu:
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a first start compiles it, for a minute
            # With no GPU, Accelerate connects the processes only if it is told `cpu`; but that turns DeepSpeed off.
            return {"cpu": False, "backend": "gloo"}
    return {"cpu": on_cpu}

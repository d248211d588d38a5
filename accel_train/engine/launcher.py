"""What `accelerate launch` tells a process, and what it does to it unasked."""

import os
import re

import psutil

_PRECISION = "ACCELERATE_MIXED_PRECISION"
"""Every launch sets it, if only to `no`."""
_COMMAND = re.compile(r"accelerate([ -]|\.commands\.)launch")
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
    """How long the launcher waits between SIGTERM and SIGKILL, if there is one."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return float(os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", 30))
    return 5 if _PRECISION in os.environ else None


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

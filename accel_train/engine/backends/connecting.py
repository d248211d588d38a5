"""What a backend's library needs before the processes connect."""

import os
from collections.abc import Mapping
from typing import Any

from accel_train.engine import launcher
from accel_train.errors import require_extra


def require_library(name: str, launch_config: Mapping[str, Any]) -> None:
    if launch_config["distributed_type"] == "DEEPSPEED":
        require_extra("deepspeed", name, "deepspeed")


def ready_to_connect(*, on_cpu: bool) -> dict[str, Any]:
    """Readies the launched backend's library, and returns the arguments for Accelerate's `PartialState`."""
    if on_cpu:  # or DeepSpeed, which Accelerate imports wherever it is installed, warns on standard output
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    if launcher.asks("ACCELERATE_USE_DEEPSPEED"):
        require_extra("deepspeed", "A ZeRO launch", "deepspeed")
        if on_cpu:
            import deepspeed

            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # or a first start compiles it, for a minute
            # With no GPU, Accelerate connects the processes only if it is told `cpu`; but that turns DeepSpeed off.
            return {"cpu": False, "backend": "gloo"}
    return {"cpu": on_cpu}

"""The backend that the launcher's config asks for."""

from accel_train.engine import launcher
from accel_train.engine.backends.base import Backend
from accel_train.engine.backends.replicated import Replicated


def launched_backend() -> type[Backend]:
    """Each sharding backend is imported only if it is used: they take seconds, and DeepSpeed is an extra."""
    if launcher.asks("ACCELERATE_USE_DEEPSPEED"):
        from accel_train.engine.backends.zero import ZeRO

        return ZeRO
    if launcher.asks("ACCELERATE_USE_FSDP"):
        from accel_train.engine.backends.fsdp import FSDP2

        return FSDP2
    return Replicated

"""The backend that the launcher's config asks for."""

from accel_train.training.backends.base import Backend
from accel_train.training.backends.launching import launcher_asks
from accel_train.training.backends.replicated import Replicated


def launched_backend() -> type[Backend]:
    """Each sharding backend is imported only if it is used: they take seconds, and DeepSpeed is an extra."""
    if launcher_asks("ACCELERATE_USE_DEEPSPEED"):
        from accel_train.training.backends.zero import ZeRO

        return ZeRO
    if launcher_asks("ACCELERATE_USE_FSDP"):
        from accel_train.training.backends.fsdp import FSDP2

        return FSDP2
    return Replicated

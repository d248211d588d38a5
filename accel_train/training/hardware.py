"""What is decided by the machine: precision, threads, libraries and the size of a micro-batch."""

import ctypes
import os
import platform
import resource
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import torch
from transformers import PreTrainedConfig

from accel_train.config.settings import Precision, Settings
from accel_train.console import say
from accel_train.errors import UserError
from accel_train.files import Unwritable, built_once, fingerprint, read_json, write_json
from accel_train.kernels import products
from accel_train.training.host_memory import host_memory

_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5", "gemma3_text")
"""Their forward pass overflows, where loss scaling cannot help."""


class Shares(NamedTuple):
    """The part of each that one device holds."""

    weights: float = 1
    gradients: float = 1
    optimizer: float = 1


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: Precision

    @classmethod
    def choose(cls, device: torch.device, settings: Settings, config: PreTrainedConfig) -> Self:
        precision, launcher = settings.train.precision, os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
        if precision == "tf32" and not (device.type == "cuda" and _has_bf16(device)):  # the two came together
            raise UserError("train.precision=tf32 needs an NVIDIA GPU from Ampere on. Give fp32, or leave it at auto.")
        if precision != "auto":
            return cls(device, precision)
        if launcher not in ("no", "bf16", "fp16"):
            raise UserError(f"The launcher's --mixed_precision={launcher} is not supported. Give bf16 or fp16.")
        fp16_is_safe = config.model_type not in _OVERFLOW_IN_FP16
        if launcher == "fp16" and fp16_is_safe:
            return cls(device, "fp16")
        if launcher == "fp16":
            say(f"The launcher's fp16 is set aside, since {config.model_type} overflows in it.")
        if launcher == "bf16" or _has_bf16(device):
            return cls(device, "bf16")
        return cls(device, "fp16" if device.type == "cuda" and fp16_is_safe else "fp32")

    @property
    def dtype(self) -> torch.dtype:
        return _DTYPES[self.precision]

    @property
    def is_half(self) -> bool:
        return self.dtype != torch.float32

    def autocast(self, *, cache_weights: bool = True) -> torch.autocast:
        dtype = self.dtype if self.is_half else None
        return torch.autocast(self.device.type, dtype, enabled=self.is_half, cache_enabled=cache_weights)

    def choose_kernels(self, *, onednn: bool) -> None:
        """For this whole process."""
        products.use_onednn(onednn)
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if self.precision == "tf32" else "highest")
            torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length

    def describe(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        return f"CPU, {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() > 1)}"

    def prefers_onednn(self, cache: Path) -> bool:
        """Measured once for each machine: the two libraries round differently, and noise must not pick."""
        if self.device.type != "cpu" or self.precision != "fp32":
            return False
        machine = [platform.node(), torch.backends.cpu.get_cpu_capability(), torch.__version__, torch.get_num_threads()]
        folder = cache / "machines" / fingerprint(machine)
        try:
            built_once(folder, lambda draft: write_json(draft / "onednn.json", products.onednn_is_faster()))
        except Unwritable:  # a run keeps its choice all the same
            return products.onednn_is_faster()
        return read_json(folder / "onednn.json")

    def peak_memory_mb(self) -> float:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if psutil.MACOS else 2**10)

    def memory(self) -> int:
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return host_memory().total // _processes_on_node()


def tune_process(device: torch.device) -> None:
    """Undoes two defaults that each slow a run on a CPU."""
    use_all_cores(device)
    keep_freed_memory(device)


def use_all_cores(device: torch.device) -> None:
    if device.type == "cpu" and _launcher_chose_one_thread():
        cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)) if psutil.LINUX else 2**16)
        torch.set_num_threads(max(1, cores // _processes_on_node()))


def keep_freed_memory(device: torch.device) -> None:
    """glibc hands each large tensor back to the kernel, and then faults it in again."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)


def _launcher_chose_one_thread() -> bool:
    """`accelerate launch` sets OMP_NUM_THREADS=1 unless it is told otherwise, however many cores there are."""
    if os.environ.get("OMP_NUM_THREADS") != "1" or "ACCELERATE_MIXED_PRECISION" not in os.environ:
        return False
    try:
        launcher = psutil.Process(os.getppid())
        told = "OMP_NUM_THREADS" in launcher.environ() or "threads_per_process" in " ".join(launcher.cmdline()).replace(
            "-", "_"
        )
    except psutil.Error:
        return False
    return not told


def _processes_on_node() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _has_bf16(device: torch.device) -> bool:
    """In hardware: emulated, it is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()

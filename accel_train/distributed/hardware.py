"""The hardware decides the precision, the libraries, the threads and the memory, and nothing else of a run."""

import ctypes
import os
import platform
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple, Self

import psutil
import torch
from transformers import PreTrainedConfig

from accel_train import __version__
from accel_train.config.settings import Precision, Settings
from accel_train.console import counted, say
from accel_train.data.cache_folder import cached_json
from accel_train.distributed import launcher
from accel_train.errors import RunError, UserError
from accel_train.kernels import matmul

_DTYPES = {"fp32": torch.float32, "tf32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_OVERFLOW_IN_FP16 = ("t5", "mt5", "umt5", "longt5", "gemma3_text")
"""Their forward pass overflows, where loss scaling cannot help."""
_OWN_OVERHEAD = 0.1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_OUT_OF_MEMORY = re.compile("out of memory|DefaultCPUAllocator|CUBLAS_STATUS_ALLOC_FAILED|Failed to CUDA c?alloc")
"""cuBLAS and NCCL allocate for themselves, and fail in their own words."""


@dataclass(frozen=True)
class Hardware:
    """It describes one process's device, and the precision that the run computes in."""

    device: torch.device
    precision: Precision

    @classmethod
    def choose(cls, device: torch.device, settings: Settings, config: PreTrainedConfig) -> Self:
        return cls.imagine(device, settings, config, has_bf16=_has_bf16(device))

    @classmethod
    def imagine(cls, device: torch.device, settings: Settings, config: PreTrainedConfig, *, has_bf16: bool) -> Self:
        """Chooses the precision without asking the device, which need not be there."""
        precision, asked = settings.train.precision, launcher.precision()
        if precision == "tf32" and not (device.type == "cuda" and has_bf16):  # the two came together
            raise UserError("train.precision=tf32 needs an NVIDIA GPU from Ampere on. Give fp32, or leave it at auto.")
        lacks_bf16 = device.type == "cuda" and not has_bf16
        if precision == "bf16" and lacks_bf16:
            raise UserError("train.precision=bf16 needs an NVIDIA GPU from Ampere on. Give fp16, or leave it at auto.")
        if precision != "auto":
            return cls(device, precision)
        if asked not in ("no", "bf16", "fp16"):
            raise UserError(f"The launcher's --mixed_precision={asked} is not supported. Give bf16 or fp16.")
        fp16_is_safe = config.model_type not in _OVERFLOW_IN_FP16
        if asked == "fp16" and fp16_is_safe:
            return cls(device, "fp16")
        if asked == "fp16":
            say(f"The launcher's fp16 is set aside, since {config.model_type} overflows in it.")
        if asked == "bf16" and lacks_bf16:
            say("The launcher's bf16 is set aside, since this GPU does not have it.")
        elif asked == "bf16" or has_bf16:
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
        """Chooses them for this whole process."""
        matmul.use_onednn(onednn)
        if self.device.type == "cuda":
            torch.set_float32_matmul_precision("high" if self.precision == "tf32" else "highest")
            torch.backends.cuda.enable_cudnn_sdp(False)  # it builds a plan for each new length

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def describe(self) -> str:
        if self.device.type == "cuda":
            return torch.cuda.get_device_name(self.device)
        if self.device.type == "mps":
            return "the Mac's GPU"
        return f"CPU, {counted(torch.get_num_threads(), 'thread')}"

    def prefers_onednn(self, cache: Path) -> bool:
        """Measures once for each machine, since the two libraries round differently and noise must not pick."""
        if self.device.type != "cpu" or self.precision != "fp32":
            return False
        machine = [platform.node(), torch.backends.cpu.get_cpu_capability(), torch.__version__, torch.get_num_threads()]
        return cached_json(cache, machine, "the faster library for products here", matmul.onednn_is_faster)

    def peak_memory_mb(self) -> float:
        if self.device.type == "cuda":
            return torch.cuda.max_memory_allocated(self.device) / 2**20
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if psutil.MACOS else 2**10)

    def memory(self) -> int:
        """Returns the bytes that this process can count on."""
        if self.device.type == "cuda":
            free, total = torch.cuda.mem_get_info(self.device)
            taken = total - free - torch.cuda.memory_reserved(self.device)
            # What the driver and NCCL take varies, and must not change the micro-batches of a resumed run.
            return total if taken < _OWN_OVERHEAD * total else (total - taken) // 2**28 * 2**28
        if self.device.type == "mps":
            return torch.mps.recommended_max_memory()
        return host_memory().total // launcher.processes_on_node()


@contextmanager
def explaining_oom(examples: int, otherwise: str = "") -> Iterator[None]:
    """Says what to set, if a pass of this many examples does not fit in memory."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not _OUT_OF_MEMORY.search(str(error)):
            raise
        remedy = f"Add train.micro_batch_size={examples // 2}, which leaves the result as it is"
        if examples == 1:
            remedy = "Add train.gradient_checkpointing=true, lower data.max_length, or launch with the fsdp2 config"
        raise RunError(f"Out of memory, with {examples} in a micro-batch. {remedy}{otherwise}.") from error


def library_versions() -> dict[str, str]:
    libraries = ("torch", "transformers", "accelerate", "tokenizers")
    return {"accel-train": __version__} | {name: version(name) for name in libraries}


def _has_bf16(device: torch.device) -> bool:
    """Asks for it in hardware, since emulated it is many times slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and (torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


class ShardFractions(NamedTuple):
    """One device holds this part of each."""

    weights: float = 1
    gradients: float = 1
    optimizer: float = 1


class HostMemory(NamedTuple):
    """This job may use so many bytes of the host's memory. A container or SLURM allows less than the machine has."""

    total: int
    available: int


def host_memory(groups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> HostMemory:
    machine = psutil.virtual_memory()
    total, available = machine.total, machine.available
    own = Path(membership.read_text().rpartition("0::/")[2].strip() if membership.exists() else "")
    for group in (groups / each for each in (own, *own.parents)):
        with suppress(OSError, ValueError):  # no such group, or no limit on it
            limit = int((group / "memory.max").read_text())
            used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
            total, available = min(total, limit), min(available, limit - int(used))
    return HostMemory(total, available)


def tune_process(device: torch.device) -> None:
    use_all_cores()
    keep_freed_memory(device)


def use_all_cores() -> None:
    """Beside a GPU too, where the host draws the weights and may step an offloaded optimizer."""
    if launcher.chose_one_thread():
        cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)) if psutil.LINUX else 2**16)
        torch.set_num_threads(max(1, cores // launcher.processes_on_node()))


def keep_freed_memory(device: torch.device) -> None:
    """glibc hands each large tensor back to the kernel, and then faults it in again."""
    if device.type == "cpu":
        _tune_malloc({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def return_freed_memory() -> None:
    """Undoes that for a sharded model. Its layers pass through one by one, and each would leave a hole in the heap."""
    _tune_malloc({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**19})


def _tune_malloc(options: dict[int, int]) -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in options.items():
            ctypes.CDLL(None).mallopt(option, value)

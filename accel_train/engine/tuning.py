"""Undoes two defaults that each slow a run on a CPU."""

import ctypes
import os
import platform

import psutil
import torch

from accel_train.engine import launcher


def tune_process(device: torch.device) -> None:
    use_all_cores(device)
    keep_freed_memory(device)


def use_all_cores(device: torch.device) -> None:
    if device.type == "cpu" and launcher.chose_one_thread():
        cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)) if psutil.LINUX else 2**16)
        torch.set_num_threads(max(1, cores // launcher.processes_on_node()))


def keep_freed_memory(device: torch.device) -> None:
    """glibc hands each large tensor back to the kernel, and then faults it in again."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_max, 0)
        libc.mallopt(trim_threshold, -1)

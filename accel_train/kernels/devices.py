"""Tells how much of a kernel a device can run at once."""

import torch


def multiprocessors(device: torch.device) -> int:
    """Returns 0 for any device but a CUDA one."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 0

"""Turns on what a device can do faster, one thing at a time, and each only once it has passed a check on every rank."""

from collections.abc import Callable
from functools import partial

import torch

from accel_train.console import warn
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.world import World
from accel_train.errors import first_line
from accel_train.kernels.checks import Workload, drop_flash_3, halves_stream, kernel_checks, offers_flash_3, use_flash_3
from accel_train.kernels.switches import Kernels, kernels_on, use_kernels
from accel_train.models.fast_path import DeviceCheck
from accel_train.models.fused_modules import WorkingWeights
from accel_train.models.kinds import ModelKind
from accel_train.models.networks.base import Network

_NAMES = {
    "flash_attention": "Flash attention",
    "padded_attention": "T5's attention in one group",
    "fused_loss": "The fused loss",
    "fp32_products": "Writing products straight to fp32",
    "fused_gelu": "GELU's fused gradient",
    "fused_norm": "The fused LayerNorm",
}


def prove_device(network: Network, kind: ModelKind, world: World, hardware: Hardware) -> Hardware:
    """Returns the hardware to run on, which is the CPU if a Mac's GPU cannot run this network."""
    if hardware.device.type != "mps":
        return hardware
    check = DeviceCheck(network, kind, hardware.device, hardware.dtype)
    if _passes(world, "The Mac's GPU", check.as_it_is, instead="The CPU does the work."):
        return hardware
    return Hardware(torch.device("cpu"), hardware.precision)


def prove_kernels(network: Network, world: World, hardware: Hardware) -> None:
    """Chooses them for this whole process. A padded network calls none of them."""
    device = hardware.device
    widths = (each.normalized_shape[-1] for each in network.modules() if isinstance(each, torch.nn.LayerNorm))
    work = Workload.of(network.model.config, device, hardware.dtype)._replace(norm_width=max(widths, default=0))
    drop_flash_3()
    checks = {} if network.pads else dict(kernel_checks(work))
    offers = world.gather(list(checks))  # the nodes' GPUs may differ
    shared = [name for name in checks if all(name in each for each in offers)]
    use_kernels(device, Kernels(**{name: _passes(world, _NAMES[name], checks[name]) for name in shared}))
    is_offered = kernels_on(device).flash_attention and all(world.gather(offers_flash_3(work)))
    if is_offered and not _passes(world, "FlashAttention-3", partial(use_flash_3, work)):
        drop_flash_3()


def prove_half_precision(network: Network, kind: ModelKind, world: World, hardware: Hardware) -> bool:
    """Moves a GPU's residual stream to bf16, if that is the precision. Returns whether working weights may be used."""

    def halve(network: Network) -> None:
        if halves_stream(hardware.device, hardware.dtype):
            network.cast_stream(hardware.dtype)

    def tried(network: Network) -> None:
        halve(network)
        WorkingWeights(network.model, hardware.dtype)

    if network.pads or not hardware.is_half:
        return False
    check = DeviceCheck(network, kind, hardware.device, hardware.dtype)
    if passed := _passes(world, "Keeping tensors in half precision between layers", partial(check.changed, tried)):
        halve(network)
    return passed


def fault_on_any_rank(world: World, check: Callable[[], object]) -> str | None:
    fault = None
    try:
        with torch.random.fork_rng([]):
            check()
    except Exception as error:  # a kernel can fail to build or to run in any way
        fault = first_line(error)
    return next(filter(None, world.gather(fault)), None)


def _passes(
    world: World, name: str, check: Callable[[], object], instead: str = "That costs only speed and memory."
) -> bool:
    if fault := fault_on_any_rank(world, check):
        warn(f"{name} is turned off, since it failed its check here: {fault}. {instead}")
    return not fault

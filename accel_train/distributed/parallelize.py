"""Puts a model on its devices: it is built on `meta`, sharded, and then filled one tensor at a time."""

import torch
from transformers import PreTrainedModel

from accel_train.config.settings import Settings, Switch
from accel_train.distributed import launcher
from accel_train.distributed.backend import Backend
from accel_train.distributed.ddp import DDP
from accel_train.distributed.hardware import Hardware, explaining_oom, return_freed_memory
from accel_train.distributed.proving import prove_device, prove_half_precision, prove_kernels
from accel_train.distributed.world import World
from accel_train.models.fast_path import choose_network
from accel_train.models.kinds import ModelKind
from accel_train.models.lora import halve_base
from accel_train.models.networks.base import Network
from accel_train.models.spec import ModelSpec
from accel_train.models.structure import Tensors
from accel_train.models.weights import assign, open_weights
from accel_train.optim.optimizers import optimizer_of


def backends() -> dict[str, type[Backend]]:
    """Returns them by their configs' names, in the order in which a plan breaks ties. DeepSpeed may be missing."""
    from accel_train.distributed import fsdp, zero

    sharding = [zero.ZeRO1, zero.ZeRO2, fsdp.FSDP2, fsdp.HSDP, zero.ZeRO3]
    return {"ddp": DDP, **{each.name: each for each in sharding}, "zero3_offload": zero.OffloadedZeRO3}


def launched_backend() -> type[Backend]:
    """Returns the backend that the launcher's config asks for. Those that shard take seconds to import."""
    if launcher.asks("ACCELERATE_USE_DEEPSPEED"):
        from accel_train.distributed import zero

        return zero.launched()
    if launcher.asks("ACCELERATE_USE_FSDP"):
        from accel_train.distributed import fsdp

        return fsdp.launched()
    return DDP


def parallelize(
    spec: ModelSpec,
    settings: Settings,
    world: World,
    hardware: Hardware,
    backend_type: type[Backend],
    *,
    custom_loss: bool = False,
) -> Backend:
    """Returns a backend that holds the spec's weights. Only the first rank reads or draws them."""
    if backend_type.shards_weights:
        return_freed_memory()
    (opened, weights), train = open_on_main(spec, settings, world), settings.train
    network = _agreed_network(opened.build(hardware.dtype), spec.kind, train.fast_path, world).train()
    hardware = prove_device(network, spec.kind, world, hardware)
    prove_kernels(network, world, hardware)
    keeps_halves = prove_half_precision(network, spec.kind, world, hardware)
    if train.gradient_checkpointing:
        network.checkpoint_blocks(hardware.device)
    with explaining_oom(1):
        backend = backend_type(opened, network, optimizer_of(settings), world, hardware, custom_loss=custom_loss)
        backend.load(weights)
        if keeps_halves:
            backend.keep_working_weights()
    return backend


def replicate_frozen(spec: ModelSpec, settings: Settings, world: World, hardware: Hardware) -> Network:
    """Returns a network that is only run, whole on each device. In bf16 its matrices are held in that."""
    opened, weights = open_on_main(spec, settings, world)
    model = opened.build_stock().requires_grad_(False)
    if hardware.dtype == torch.bfloat16:
        halve_base(model)
    network = _agreed_network(model, spec.kind, settings.train.fast_path and "auto", world).eval()
    with explaining_oom(1, "; or give a smaller distill.teacher"):
        assign(model, world.broadcast(weights), hardware.device)
    return network


def open_on_main(spec: ModelSpec, settings: Settings, world: World) -> tuple[ModelSpec, Tensors]:
    """Returns what `open_weights` does, but with an empty stream on the other ranks."""
    weights: Tensors = ()

    def opened() -> ModelSpec:
        nonlocal weights
        completed, weights = open_weights(spec, settings, on_disk=launched_backend().shards_weights)
        return completed

    return world.on_main(opened), weights


def _agreed_network(model: PreTrainedModel, kind: ModelKind, fast_path: Switch, world: World) -> Network:
    verdicts = world.gather(choose_network(model, kind, fast_path))
    return max(verdicts, key=lambda each: each.pads)(model, fused=fast_path is not False)

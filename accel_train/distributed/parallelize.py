"""Puts a model on its devices: it is built on `meta`, sharded, and then filled one tensor at a time."""

from accel_train.config.settings import Settings
from accel_train.distributed import launcher
from accel_train.distributed.backend import Backend
from accel_train.distributed.ddp import DDP
from accel_train.distributed.hardware import Hardware, explaining_oom
from accel_train.distributed.proving import prove_device, prove_half_precision, prove_kernels
from accel_train.distributed.world import World
from accel_train.models.fast_path import choose_network
from accel_train.models.spec import ModelSpec
from accel_train.models.structure import Tensors
from accel_train.models.weights import open_weights
from accel_train.optim.optimizers import optimizer_of


def launched_backend() -> type[Backend]:
    """Returns the backend that the launcher's config asks for. Those that shard take seconds to import."""
    if launcher.asks("ACCELERATE_USE_DEEPSPEED"):
        from accel_train.distributed.zero import ZeRO

        return ZeRO
    if launcher.asks("ACCELERATE_USE_FSDP"):
        from accel_train.distributed.fsdp import FSDP2

        return FSDP2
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
    weights: Tensors = ()

    def open_on_main() -> ModelSpec:
        nonlocal weights
        opened, weights = open_weights(spec, settings)
        return opened

    opened, train = world.on_main(open_on_main), settings.train
    model = opened.build(hardware.dtype)
    verdicts = world.gather(choose_network(model, spec.kind, train.fast_path))
    network = max(verdicts, key=lambda each: each.pads)(model, fused=train.fast_path is not False).train()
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

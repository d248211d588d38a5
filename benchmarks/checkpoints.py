"""How long a checkpoint of BERT-base with AdamW holds up training, against Accelerate's `save_state`."""

import tempfile
from pathlib import Path

import torch
from common import describe, seconds, workload

from accel_train.distributed.ddp import DDP
from accel_train.distributed.hardware import Hardware, tune_process
from accel_train.distributed.world import World
from accel_train.files import sync
from accel_train.models.transformers_log import relay_warnings
from accel_train.runs.checkpoints import Checkpoints, TrainState, damage
from accel_train.training.checkpointing import CheckpointWriter
from accel_train.training.engine import Engine
from accel_train.training.loop import Loop
from accel_train.training.meter import Meter


def main(scratch: Path) -> None:
    world, state = World(), TrainState(identity={})
    blueprint, plan = workload("bert_mlm", "train.batch_size=1").prepare(world)
    hardware = Hardware.choose(world.device, blueprint.settings, blueprint.config)
    tune_process(world.device)
    describe(hardware)
    engine = Engine(blueprint, hardware, world, DDP)
    Loop(engine, plan, state, Meter(state, world)).run([])
    checkpoints = Checkpoints(scratch / "ours")
    writer = CheckpointWriter(checkpoints, engine)

    accelerator, model = world.accelerator(), blueprint.model()
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()

    def ours(step: int) -> list[float]:
        state.step = step
        works = (lambda: writer.begin(state), lambda: writer.seal(wait=True), lambda: damage(checkpoints.path(step)))
        return list(map(seconds, works))

    def theirs(step: int) -> list[float]:
        folder = scratch / f"theirs-{step}"
        return [seconds(lambda: accelerator.save_state(folder)), seconds(lambda: list(map(sync, folder.iterdir())))]

    held, rest, verified, stock, synced = map(min, zip(*[ours(step) + theirs(step) for step in (1, 2, 3)], strict=True))
    print(f"Training waits {held:.2f} s against {stock:.2f} s: {stock / held:.1f} times less")
    print(f"On the disk after {held + rest:.2f} s, with its digests, against {stock + synced:.2f} s without")
    print(f"Verified, before a resume, in {verified:.2f} s")


if __name__ == "__main__":
    relay_warnings()
    with tempfile.TemporaryDirectory(dir=".") as folder:
        main(Path(folder))

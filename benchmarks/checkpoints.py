"""How long a checkpoint of BERT-base with AdamW holds up training, against Accelerate's `save_state`."""

import tempfile
from pathlib import Path

import torch
from common import describe, seconds, workload

from accel_train.distributed.ddp import DDP
from accel_train.distributed.hardware import Hardware, tune_process
from accel_train.distributed.parallelize import parallelize
from accel_train.distributed.world import World
from accel_train.files import sync
from accel_train.models.spec import random_model
from accel_train.models.transformers_log import relay_warnings
from accel_train.plan.memory import MemoryPlanner
from accel_train.runs.checkpoints import Checkpoints, TrainState, find_damage
from accel_train.training.checkpointing import CheckpointWriter
from accel_train.training.loop import Loop


def main(scratch: Path) -> None:
    world, state = World(), TrainState(identity={})
    plan = workload("bert_mlm", "train.batch_size=1").prepare(world)
    hardware = Hardware.choose(world.device, plan.settings, plan.spec.config)
    tune_process(world.device)
    describe(hardware)
    backend = parallelize(plan.spec, plan.settings, world, hardware, DDP)
    list(Loop(plan, backend, MemoryPlanner(plan.settings, backend), state).steps())
    checkpoints = Checkpoints(scratch / "ours")
    writer = CheckpointWriter(checkpoints, plan.settings, backend)

    accelerator, model = world.accelerator(), random_model(plan.spec.kind, plan.spec.config)
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()

    def ours(step: int) -> list[float]:
        state.step = step
        works = (
            lambda: writer.begin(state),
            lambda: writer.commit(),
            lambda: find_damage(checkpoints.path(step)),
        )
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

"""Counts the bytes of the frozen tensors in a LoRA run's layers, as they are held in fp32 and in four bits.

python benchmarks/qlora.py [SETTINGS]
"""

import sys

from accel_train.config.resolving import resolve
from accel_train.distributed.ddp import DDP
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.parallelize import parallelize
from accel_train.distributed.world import World
from accel_train.plan.model import new_spec


def frozen_bytes(world: World, *words: str) -> int:
    typed = ["recipe=sft", "model.lora.rank=16", "demo=false", "data.train=unread", *sys.argv[1:], *words]
    settings = resolve(typed).settings
    blocks = parallelize(new_spec(settings, None), settings, world, Hardware(world.device, "fp32"), DDP).network.blocks
    tensors = [each for block in blocks for each in (*block.parameters(), *block.buffers())]
    return sum(each.nbytes for each in tensors if not each.requires_grad)


if __name__ == "__main__":
    with World() as world:
        whole, packed = frozen_bytes(world), frozen_bytes(world, "model.quantize=nf4")
    print(f"{whole / 2**20:,.1f} MiB in fp32, and {packed / 2**20:,.1f} MiB in NF4: {packed / whole:.1%}")

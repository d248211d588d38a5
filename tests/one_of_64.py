"""Trains as the first of 64 ranks on PyTorch's fake process group, and prints what its fourth step sent and compiled.

Usage: `one_of_64.py ddp|fsdp2 key=value ...`. No data moves, so the run's values mean nothing.
"""

import json
import os
import sys
from collections import Counter

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="64", LOCAL_WORLD_SIZE="1", MASTER_PORT="0")
os.environ.update(ACCELERATE_USE_CPU="true", ACCELERATE_DYNAMO_BACKEND="AOT_EAGER")
if sys.argv[1] == "fsdp2":
    os.environ.update(ACCELERATE_USE_FSDP="true", FSDP_VERSION="2")

import torch
import torch.distributed as dist
from gpu_stand_ins import as_a_gpu
from torch._dynamo.utils import counters
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from accel_train.cli.main import main
from accel_train.distributed.world import World
from accel_train.kernels import checks
from accel_train.training import loop, metrics

counts, steps, side_groups, profile = Counter(), [], [], torch.profiler.profile()
new_group, all_reduce, wrap, train_step = (
    dist.new_group,
    dist.all_reduce,
    DistributedDataParallel.__init__,
    loop.train_step,
)


def fake_group(**_):
    side_groups.append(new_group(backend="fake"))
    return side_groups[-1]


def counted_all_reduce(tensor, *arguments, group=None, **options):
    if group in side_groups:
        counts["gloo messages"] += 1
        return None
    return all_reduce(tensor, *arguments, group=group, **options)


def reduce_bucket(_, bucket):
    """The fake group's futures hold no tensor, which DDP's own hook needs."""
    counts["buckets"] += 1
    (done := torch.futures.Future()).set_result(bucket.buffer())
    return done


def wrap_with_hook(module, *arguments, **options):
    wrap(module, *arguments, **options)
    module.register_comm_hook(None, reduce_bucket)


def watched_step(backend, objective, batches, *arguments):
    steps.append(len(batches))
    if len(steps) == 4:
        counts.clear()
        profile.start()
    if len(steps) == 5:
        profile.stop()
        counts.update(each.name[6:].strip("_") for each in profile.events() if each.name.startswith("c10d::"))
        compiled = {"graphs": counters["stats"]["unique_graphs"], "breaks": counters["graph_break"].total()}
        print(json.dumps({"micro-batches": steps[3], **counts, **compiled}), flush=True)
        os._exit(0)
    return train_step(backend, objective, batches, *arguments)


dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
dist.new_group, dist.all_reduce, DistributedDataParallel.__init__ = fake_group, counted_all_reduce, wrap_with_hook
World.gather = lambda world, value: [value] * world.size
loop.train_step, metrics.Meter._check = watched_step, lambda *_: None
metrics._SECONDS_BETWEEN_REFRESHES = 1e9
checks._check_fused_loss = checks._check_fp32_products = lambda _: 1 / 0  # Triton's interpreter is slow
with as_a_gpu():
    main(["train", *sys.argv[2:]])

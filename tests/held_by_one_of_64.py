"""Makes whole runs as the first of 64 ranks on PyTorch's fake process group, and prints the peak memory of each.

Usage: `held_by_one_of_64.py fsdp2|zero3 FILE`, with each run's words in that file. No data moves, so the runs' values
mean nothing.
"""

import gc
import json
import os
import sys
import threading
import time
from pathlib import Path

os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="64", LOCAL_WORLD_SIZE="1", MASTER_ADDR="127.0.0.1")
os.environ.update(MASTER_PORT="0", TORCHDYNAMO_DISABLE="1")
if sys.argv[1] == "fsdp2":
    os.environ.update(ACCELERATE_USE_CPU="true", ACCELERATE_USE_FSDP="true", FSDP_VERSION="2")
else:
    os.environ.update(ACCELERATE_USE_DEEPSPEED="true", ACCELERATE_DEEPSPEED_ZERO_STAGE="3")

import psutil
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from accel_train.cli.main import main
from accel_train.distributed.world import World
from accel_train.training import metrics

new_group = dist.new_group
dist.init_process_group("fake", rank=0, world_size=64, store=FakeStore())
dist.new_group = lambda *_, **__: new_group(backend="fake")
World.gather = lambda world, value: [value] * world.size
metrics.Meter._check, metrics.peak_flops = lambda *_: None, lambda *_: 1e12

peaks = [0]


def watch():
    process = psutil.Process()
    while True:
        memory = process.memory_info()
        peaks[-1] = max(peaks[-1], memory.rss - memory.shared)  # less mapped files, whose pages the kernel can drop
        time.sleep(0.01)


gc.set_threshold(100_000)  # as in the tests' own process
threading.Thread(target=watch, daemon=True).start()
for words in json.loads(Path(sys.argv[2]).read_text()):
    assert not main(["train", *words], standalone_mode=False)
    peaks.append(0)
print(json.dumps(peaks[:-1]))

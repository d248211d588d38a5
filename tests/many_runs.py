"""Launched in place of `accel_train`, to make several runs for the price of one start: `many_runs FILE`."""

import functools
import gc
import json
import sys
from pathlib import Path

from accel_train.cli.main import main

if __name__ == "__main__":
    gc.set_threshold(100_000)  # this and the cache save time, as they do in the tests' own process
    from accel_train.kernels import matmul

    matmul.peak_flops = functools.cache(matmul.peak_flops)
    for words in json.loads(Path(sys.argv[1]).read_text()):
        if status := main(["train", *words], standalone_mode=False):
            sys.exit(status)

"""What the benchmarks share."""

import time
from collections.abc import Callable

import torch

from accel_train.bench.job import Job, Timing
from accel_train.distributed.hardware import Hardware


def workload(recipe: str, *words: str, steps: int = 1) -> Job:
    """The model and the data on which `accel-train bench` measures this recipe."""
    return Job.plan(recipe, words, Timing(warm_up=0, laps=steps, lap_steps=1), batch_share=1)


def seconds(work: Callable[[], object]) -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def compare(name: str, ours: Callable[[], object], theirs: Callable[[], object], rounds: int) -> None:
    """Runs the two in turn, and prints the best time of each."""
    mine, other = map(min, zip(*[(seconds(ours), seconds(theirs)) for _ in range(rounds)], strict=True))
    print(f"{name:<52} {1e3 * mine:>9,.1f} ms against {1e3 * other:>9,.1f} ms: {other / mine:.1f} times as fast")


def describe(hardware: Hardware) -> None:
    print(f"{hardware.describe()}, in {hardware.precision}; torch {torch.__version__}")

"""Profiles a few steps of the real loop on a recipe's benchmark, after a warm-up, and saves a trace for Perfetto.

python benchmarks/profile_step.py causal_lm train.compile=true --trace gpt2.json.gz
"""

import argparse

import torch

from accel_train.bench.job import Job, Lap, Stopwatch, Timing
from accel_train.bench.ours import run_ours
from accel_train.distributed.world import World

STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe")
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--trace", default="trace.json.gz")
    options, profile, laps = parser.parse_intermixed_args(), torch.profiler.profile(), list[Lap]()

    def on_lap(lap: Lap) -> None:
        """The warm-up comes first, then the steps that are only timed, and then those that are profiled."""
        laps.append(lap)
        if len(laps) == 2:
            profile.start()

    with World() as world:
        on_gpu = world.device.type == "cuda"
        job = Job.plan(options.recipe, options.settings, Timing(10 if on_gpu else 2, 2, STEPS), batch_share=1)
        run_ours(job, Stopwatch(job.timing, on_lap), world)
    profile.stop()
    profile.export_chrome_trace(options.trace)
    print(profile.key_averages().table("self_device_time_total" if on_gpu else "self_cpu_time_total", row_limit=30))
    timed = laps[1]
    print(f"Without the profiler: {timed.tokens / timed.seconds:,.0f} tokens/s in {timed.peak_memory_mb:,.0f} MiB.")


if __name__ == "__main__":
    main()

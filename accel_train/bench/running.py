"""Runs each recipe's contest, and reports what it found."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from accel_train.bench.contest import Contest
from accel_train.bench.job import Job, Pace
from accel_train.bench.results import Result
from accel_train.bench.workloads import DEFAULT_RECIPES
from accel_train.console import say
from accel_train.engine.cluster import Cluster
from accel_train.errors import UserError
from accel_train.files import write_output
from accel_train.tracking.trackers import wandb


class Options(NamedTuple):
    """The flags of `accel-train bench`."""

    quick: bool
    laps: int | None
    ablate: bool
    compiled: bool | None
    file: Path | None


def run_benchmarks(recipes: Sequence[str], typed: Sequence[str], options: Options) -> None:
    with Cluster() as cluster:
        recipes = recipes or DEFAULT_RECIPES[: 1 if options.quick or cluster.size > 1 else None]
        if cluster.size > 1 and (options.ablate or options.compiled):
            raise UserError("--ablate and --compile measure one process. Run `accel-train bench` with no launcher.")
        if cluster.size > 1 and len(recipes) > 1:
            raise UserError("A launch measures one recipe, since its processes keep their memory. Launch each in turn.")
        pace = Pace.on(cluster.device, options.laps, quick=options.quick)
        jobs = [Job.plan(recipe, typed, pace, cluster.size / (4 if options.quick else 1)) for recipe in recipes]
        log = jobs[0].settings.log
        if others := [name for name in log.active_trackers if name != "wandb"]:
            raise UserError(f"log.trackers={others[0]}: a benchmark is logged only to wandb. Remove it, or add --json.")
        tracked, results = cluster.on_main(lambda: wandb.is_ready(log)), []
        for recipe, job in zip(recipes, jobs, strict=True):
            results.append(_measure(recipe, job, cluster, options))
            if cluster.is_main:
                results[-1].show()
                if options.file:  # after each recipe, so that an interruption loses only one
                    write_output(options.file, json.dumps([asdict(each) for each in results], indent=2) + "\n")
        if tracked and cluster.is_main:
            wandb.log_table(log, "bench", [line for result in results for line in result.lines()])


def _measure(recipe: str, job: Job, cluster: Cluster, options: Options) -> Result:
    say(f"Measuring {recipe}")
    contest = Contest(recipe, job, cluster)
    if cluster.size > 1:
        contest.against_one_process()
    else:
        on_gpu = cluster.device.type == "cuda"
        contest.against_trainer(also_compiled=on_gpu if options.compiled is None else options.compiled)
    if options.ablate:
        contest.ablate()
    return contest.result

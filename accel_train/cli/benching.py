"""The command that measures speed."""

from dataclasses import asdict
from functools import partial
from pathlib import Path

import click

from accel_train.bench.workloads import DEFAULT_RECIPES
from accel_train.cli.common import command_with_settings, import_transformers
from accel_train.console import plain_console, say
from accel_train.errors import UserError
from accel_train.files import write_json


@partial(command_with_settings, usage="[RECIPE]... [SETTINGS]")
@click.option("--quick", is_flag=True, help="A quarter of the batch and few steps; by default, only bert_mlm.")
@click.option("--laps", type=click.IntRange(1), help="How many turns each takes: a step on a CPU, 25 on a GPU.")
@click.option("--ablate", is_flag=True, help="Also add one technique at a time to the stock model.")
@click.option("--compile/--no-compile", "compiled", default=None, help="Also try torch.compile; by default on a GPU.")
@click.option(
    "--json", "file", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="Save the figures."
)
def bench(
    words: tuple[str, ...], quick: bool, laps: int | None, ablate: bool, compiled: bool | None, file: Path | None
) -> None:
    """Measure throughput beside the Transformers Trainer or, under `accelerate launch`, beside one process.

    It needs no network and no data. data.train=PATH measures your own text, and model.name=NAME another model.
    """
    typed = [word for word in words if "=" in word or word.startswith("-")]
    if file and not file.parent.is_dir():
        raise UserError(f"--json {file}: there is no folder {file.parent}. Make it first.")
    import_transformers()
    from accel_train.bench.contest import Contest
    from accel_train.bench.job import Job, Pace
    from accel_train.bench.results import table
    from accel_train.tracking.trackers import wandb
    from accel_train.training.cluster import Cluster

    with Cluster() as cluster:
        named = [word for word in words if word not in typed]
        recipes = named or DEFAULT_RECIPES[: 1 if quick or cluster.size > 1 else None]
        if cluster.size > 1 and (ablate or compiled):
            raise UserError("--ablate and --compile measure one process. Run `accel-train bench` with no launcher.")
        if cluster.size > 1 and len(recipes) > 1:
            raise UserError("A launch measures one recipe, since its processes keep their memory. Launch each in turn.")
        pace, console, results = Pace.on(cluster.device, laps, quick=quick), plain_console(stderr=False), []
        jobs = [Job.plan(recipe, typed, pace, cluster.size / (4 if quick else 1)) for recipe in recipes]
        log = jobs[0].settings.log
        if others := [name for name in log.active_trackers if name != "wandb"]:
            raise UserError(f"log.trackers={others[0]}: a benchmark is logged only to wandb. Remove it, or add --json.")
        tracked = cluster.on_main(lambda: wandb.is_ready(log))
        for recipe, job in zip(recipes, jobs, strict=True):
            say(f"Measuring {recipe}")
            contest = Contest(recipe, job, cluster)
            if cluster.size > 1:
                contest.against_one_process()
            else:
                contest.against_trainer(also_compiled=cluster.device.type == "cuda" if compiled is None else compiled)
            if ablate:
                contest.ablate()
            if cluster.is_main:
                results.append(result := contest.result)
                console.print(result.heading(), style="bold")
                console.print(*map(table, filter(None, [result.rows, result.ablation])), soft_wrap=False)
                console.print(*result.summary(), "", sep="\n")
                if file:  # after each recipe, so that an interruption loses only one
                    write_json(file, [asdict(each) for each in results])
        if tracked and cluster.is_main:
            wandb.log_table(log, "bench", [line for result in results for line in result.lines()])


COMMANDS = [bench]

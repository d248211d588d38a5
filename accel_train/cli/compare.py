"""Defines the commands that list runs, and search for the best settings."""

import shlex
import sys
from pathlib import Path

import click

from accel_train.api import Run
from accel_train.cli.common import command_with_settings, print_json
from accel_train.comparing.goal import Goal
from accel_train.comparing.listing import list_runs, ranked
from accel_train.comparing.space import combinations
from accel_train.comparing.sweep import Sweep
from accel_train.comparing.table import table, width_of
from accel_train.comparing.trials import plan_trials
from accel_train.console import counted, figure, printable, say
from accel_train.distributed import launcher
from accel_train.errors import RunError, UserError, suggest
from accel_train.runs.folder import RunFolder


@click.command()
@click.argument("folders", metavar="[FOLDER]...", nargs=-1)
@click.option("--sort", metavar="METRIC[:min|:max]", help="Put the best first. By default the newest is last.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a run, with its command and all scores.")
@click.option("--notes", metavar="TEXT", help="Replace the notes of the one run that is named.")
def runs(folders: tuple[str, ...], sort: str | None, as_json: bool, notes: str | None) -> None:
    """List and compare the runs in these folders, by default in runs/."""
    goal = Goal.parse(sort, "--sort") if sort else None
    if notes is not None:
        _annotate(folders, notes)
    rows = list_runs(folders or ["runs"] * Path("runs").exists())
    if not rows:
        say(f"There are no runs in {', '.join(folders) or 'runs/'}. To look elsewhere: accel-train runs FOLDER")
        return
    if goal:
        known = {name for row in rows for name in row.metrics}
        if known and goal.metric not in known:
            raise UserError(f"--sort {sort}: none of the runs has this metric. {suggest(goal.metric, known)}")
        rows = ranked(rows, goal)
    if as_json:
        for row in rows:
            print_json(row.model_dump() | row.model_dump(mode="json", include={"started", "ended"}))
    else:
        print(*table(rows, width_of(sys.stdout), goal and goal.metric), sep="\n")


def _annotate(folders: tuple[str, ...], notes: str) -> None:
    if len(folders) != 1:
        raise UserError("--notes is for one run. Name its folder: accel-train runs RUN --notes TEXT")
    if (run := Run(folders[0])).status == "running":  # both processes would rewrite its run.json
        raise UserError(f"{folders[0]} is being trained. Give it the notes once it has stopped or finished.")
    RunFolder(run.folder).annotate(notes)


@command_with_settings
@click.option(
    "--try",
    "tried",
    metavar="KEY=A,B,C",
    multiple=True,
    required=True,
    help="Values to try, such as 16,32 or [a,b],[c]; or a range such as 1e-5..1e-3. Give it once for each key.",
)
@click.option("--best", metavar="METRIC[:min|:max]", required=True, help="The validation metric to choose by.")
@click.option("--trials", type=click.IntRange(1), metavar="N", help="Draw N combinations, rather than trying all.")
@click.option("--no-drop", is_flag=True, help="Train every trial to its end.")
def sweep(words: tuple[str, ...], tried: tuple[str, ...], best: str, trials: int | None, no_drop: bool) -> None:
    """Search for the best settings, and print that run's folder. The same command resumes."""
    if launcher.processes() > 1:
        raise UserError("A sweep starts its own trials, each in one process. Run it as `accel-train sweep`.")
    goal = Goal.parse(best, "--best")
    planned = plan_trials(words, combinations(tried, trials), goal)
    extreme = "lowest" if goal.sign < 0 else "highest"
    say(f"A sweep of {counted(len(planned), 'trial')}, for the {extreme} {goal.metric}.")
    search = Sweep(planned, goal, drops=not no_drop)
    is_complete, rows = search.run(), search.rows()
    say("\n".join(["", *table(rows, width_of(sys.stderr), goal.metric), ""]))
    if not is_complete:
        raise RunError("The sweep has stopped with trials left to do. The same command goes on from here.")
    scored = [row for row in rows if row.status == "finished" and goal.merit(row.metrics) is not None]
    if not scored:
        raise RunError(f"No trial finished with a score for {goal.metric}. The messages above say why.")
    values = shlex.join(f"{key}={value}" for key, value in scored[0].settings.items())
    say(f"The best is {values}, with {goal.metric} {figure(scored[0].metrics[goal.metric] or 0.0)}.", style="bold")
    if unbeaten := scored[0].no_better_than:
        say(f"Even that one is no better than {' or '.join(unbeaten)}.", style="bold yellow")
    if len(scored) > 1:
        both = shlex.join(row.folder for row in scored[:2])
        say(f"To see whether its lead is more than noise: accel-train eval {both}")
    print(printable(scored[0].folder))


COMMANDS = [runs, sweep]

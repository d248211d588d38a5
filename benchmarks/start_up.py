"""From the command to the first step with a warm cache, against importing torch and loading the model alone."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from common import seconds, workload

from accel_train.bench.job import DEFAULT_RECIPES
from accel_train.distributed.world import World
from accel_train.models.spec import random_model
from accel_train.models.transformers_log import relay_warnings
from accel_train.runs.folder import JsonLinesLog

LOADING = """
import os, sys, torch, transformers
getattr(transformers, sys.argv[1]).from_pretrained(sys.argv[2]), transformers.AutoTokenizer.from_pretrained(sys.argv[2])
os._exit(0)
"""


def until_first_step(words: list[str]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        metrics, started = JsonLinesLog(Path(folder, "metrics.jsonl")), time.perf_counter()
        command = [sys.executable, "-m", "accel_train", *words, f"output_dir={folder}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            while not (rows := metrics.rows()):
                if process.poll() is not None:
                    raise click.ClickException(process.communicate()[1])
                time.sleep(0.02)
            waited = time.perf_counter() - started
            process.kill()
        return waited - rows[0]["perf/step_seconds"]


def measure(recipe: str, world: World, model: str) -> None:
    job = workload(recipe)
    spec = job.prepare(world).spec
    random_model(spec.kind, spec.config).save_pretrained(model)
    spec.tokenizer.save_pretrained(model)
    data = [f"data.train={job.settings.data.train[0]}", "data.validation_fraction=0.02"]
    words = [f"recipe={recipe}", f"model.name={model}", *data, "train.batch_size=1", "log.every=1", "log.trackers=[]"]
    loading = [sys.executable, "-c", LOADING, spec.kind.auto_class, model]
    rounds = [
        (until_first_step(words), seconds(lambda: subprocess.run(loading, check=True, capture_output=True)))
        for _ in range(3)
    ]
    ours, floor = map(min, zip(*rounds, strict=True))  # the first round fills the cache
    print(f"{recipe:<20} {ours:.1f} s against {floor:.1f} s: {ours - floor:.1f} s more")


@click.command(help=__doc__)
@click.argument("recipes", nargs=-1)
def main(recipes: tuple[str, ...]) -> None:
    relay_warnings()
    with World() as world:
        for recipe in recipes or DEFAULT_RECIPES:
            with tempfile.TemporaryDirectory() as model:
                measure(recipe, world, model)


if __name__ == "__main__":
    main()

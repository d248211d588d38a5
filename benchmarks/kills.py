"""Kills a run at random moments, and checks that it ends with the weights and losses of an unbroken one, bit for bit.

    python benchmarks/kills.py [--kills 50]

Each life is a fork of this process, so that it does not spend its seconds importing. It saves at every step, and most
of its time goes on that, so kills land in steps, saves, pruning and start-up alike.
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import accel_train.training.trainer  # noqa: F401
from accel_train.cli.main import main as accel_train_command

SETTINGS = [
    "recipe=bert_mlm",
    "model.config.hidden_dropout_prob=0.1",
    "train.batch_size=8",
    "eval.every=25",
    "eval.max_examples=8",
    "checkpoint.every=1",
    "checkpoint.keep=1",
    "log.every=3",
]
STEPS_PER_KILL = 8


def start(folder: Path, steps: int) -> multiprocessing.process.BaseProcess:
    def train() -> None:
        os.dup2(os.open(f"{folder}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
        accel_train_command(["train", *SETTINGS, f"train.steps={steps}", f"output_dir={folder}"])

    process = multiprocessing.get_context("fork").Process(target=train)
    process.start()
    return process


def finish(folder: Path, steps: int) -> None:
    process = start(folder, steps)
    process.join()
    if process.exitcode:
        sys.exit(Path(f"{folder}.log").read_text())


def saved_step(folder: Path) -> int:
    return max((int(path.name.removeprefix("step-")) for path in folder.glob("checkpoints/step-*")), default=0)


def losses(folder: Path) -> list[tuple[int, str, float]]:
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(row["step"], key, row[key]) for row in rows for key in ("train/loss", "eval/loss") if key in row]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    kills, chance, moments = parser.parse_args().kills, random.Random(0), Counter[str]()
    steps = STEPS_PER_KILL * kills
    with tempfile.TemporaryDirectory() as scratch:
        unbroken, killed = Path(scratch, "unbroken"), Path(scratch, "killed")
        started = time.monotonic()
        finish(unbroken, steps)
        step_seconds = (time.monotonic() - started) / steps

        for _ in range(kills):
            before, process, in_start_up = saved_step(killed), start(killed, steps), chance.random() < 0.2
            while not in_start_up and process.is_alive() and saved_step(killed) == before:
                time.sleep(0.005)
            time.sleep(chance.uniform(0, 1 if in_start_up else STEPS_PER_KILL * step_seconds))
            if not process.is_alive():
                sys.exit(f"The run ended before it was killed:\n{Path(f'{killed}.log').read_text()[-2000:]}")
            process.kill()
            process.join()
            saving = any(killed.glob("checkpoints/.step-*"))
            moments[
                "before any new checkpoint"
                if saved_step(killed) == before
                else "saving or pruning"
                if saving
                else "stepping"
            ] += 1
        reached = saved_step(killed)
        finish(killed, steps)

        weights = [(folder / "model/model.safetensors").read_bytes() for folder in (unbroken, killed)]
        same = weights[0] == weights[1] and losses(unbroken) == losses(killed)
    print(f"{kills} kills over the first {reached} of {steps} steps: {dict(moments)}")
    print("The weights and the losses are", "identical." if same else "DIFFERENT.")
    sys.exit(not same)


if __name__ == "__main__":
    main()

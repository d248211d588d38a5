"""Runs a recipe and another library's trainer on one job, each in a new process, and prints a table.

The peers come with `pip install ".[benchmarks]"`. Both sides have the same model, examples, batch size, optimizer,
schedule and precision. A job's seconds run from loading the model to saving it, so they include tokenising.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as tf
import yaml

import accel_train
from accel_train.config.resolving import resolve
from accel_train.config.settings import Settings
from accel_train.distributed.hardware import Hardware, keep_freed_memory

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL reports each trainer that is made
os.environ["WANDB_MODE"] = "offline"

_DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


class Trained(NamedTuple):
    model: Path
    step_seconds: float
    losses: list[float]


@dataclass(frozen=True)
class Job:
    """It is a recipe with the typed settings, from which the peer's arguments follow too."""

    recipe: str
    words: tuple[str, ...]
    folder: Path

    @cached_property
    def settings(self) -> Settings:
        return resolve([f"recipe={self.recipe}", *self.words]).settings

    @cached_property
    def hardware(self) -> Hardware:
        return Hardware.choose(_DEVICE, self.settings, tf.AutoConfig.from_pretrained(self.settings.model.name))

    def trainer_arguments(self) -> dict[str, Any]:
        settings = self.settings
        return {
            "output_dir": str(self.folder),
            "per_device_train_batch_size": settings.train.batch_size,
            "num_train_epochs": settings.train.epochs,
            "optim": "adamw_torch_fused",
            "learning_rate": settings.optimizer.lr,
            "weight_decay": settings.optimizer.weight_decay,
            "max_grad_norm": settings.optimizer.max_grad_norm,
            "lr_scheduler_type": settings.schedule.name,
            "warmup_steps": settings.schedule.warmup,
            "seed": settings.seed,
            "bf16": self.hardware.precision == "bf16",
            "use_cpu": _DEVICE.type == "cpu",
            "save_strategy": "no",
            "logging_steps": 1,
            "report_to": [],
            "disable_tqdm": True,
        }


Peer = Callable[[Job, dict[str, Any]], tf.Trainer]
"""It builds the peer's trainer, with these of its arguments changed."""
Score = Callable[[Path], float]


class _Stopwatch(tf.TrainerCallback):
    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.started


def _train_ours(job: Job) -> Trained:
    settings = {"data.validation_fraction": 0, "data.cache_dir": job.folder / "cache", "output_dir": job.folder / "run"}
    settings |= {"log.every": 1, "checkpoint.every": 0, **dict(word.split("=", 1) for word in job.words)}
    run = accel_train.train(job.recipe, settings)
    steps = [row for row in run.history if "train/loss" in row]
    return Trained(run.model, sum(row["perf/step_seconds"] for row in steps), [row["train/loss"] for row in steps])


def _train_peer(peer: Peer, changes: dict[str, Any], job: Job) -> Trained:
    keep_freed_memory(_DEVICE)  # as we do; without it, a virtual machine's page faults can double the peer's time
    tf.set_seed(job.settings.seed)
    trainer = peer(job, changes)
    trainer.remove_callback(tf.PrinterCallback)
    trainer.add_callback(watch := _Stopwatch())
    trainer.train()
    trainer.save_model()
    return Trained(job.folder, watch.seconds, [row["loss"] for row in trainer.state.log_history if "loss" in row])


def _measure(train: Callable[[Job], Trained], score: Score | None, recipe: str, words: tuple[str, ...]) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        job, started = Job(recipe, words, Path(folder)), time.perf_counter()
        trained = train(job)
        costs = [time.perf_counter() - started, trained.step_seconds, job.hardware.peak_memory_mb() / 1024]
        return [*costs, trained.losses[0], trained.losses[-1], score(trained.model) if score else np.nan]


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("settings", nargs="*", help="the recipe's, which the peer follows")
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--peer", action="append", help="a row for the peer, with these arguments: KEY=VALUE,...")
    parser.add_argument("--seeds", type=int, default=1, help="the contestants take this many turns")
    return parser


def race(options: argparse.Namespace, recipe: str, peer: Peer, *words: str, score: Score | None = None) -> None:
    contestants = {"accel-train": _train_ours}
    for entry in options.peer or [""]:
        changes = {key: yaml.safe_load(value) for key, value in (pair.split("=") for pair in entry.split(",") if pair)}
        contestants[f"peer {entry}".strip()] = partial(_train_peer, peer, changes)
    figures: dict[str, list[list[float]]] = {name: [] for name in contestants}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for seed in range(options.seeds):
            own = (f"data.train={options.train}", *words, *options.settings, f"seed={seed}")
            for name, train in contestants.items():
                figures[name].append(pool.submit(_measure, train, score, recipe, own).result())
    _show(figures)


def _show(figures: Mapping[str, list[list[float]]]) -> None:
    print("\n| contestant | job, s | steps, s | peak GiB | first loss | last loss | score of each seed |")
    print("|---" * 7 + "|")
    ours = np.mean(figures["accel-train"], axis=0)
    for name, runs in figures.items():
        means = np.mean(runs, axis=0)
        costs = [f"{each:.1f} ({each / own:.2f}×)" for each, own in zip(means[:3], ours, strict=False)]
        scores = ", ".join(f"{run[-1]:.3f}" for run in runs if not np.isnan(run[-1]))
        print("|", " | ".join([name, *costs, f"{means[3]:.4f}", f"{means[4]:.4f}", scores]), "|")

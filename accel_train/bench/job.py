"""A job is what every worker is given: one recipe's settings, and how its steps are timed."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch

from accel_train.bench.workloads import WORKLOADS, Workload, synthetic_data
from accel_train.config.recipes import read_words
from accel_train.config.resolving import resolve
from accel_train.config.settings import Settings
from accel_train.data.corpus import find_corpus
from accel_train.data.sample import sample_folder
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.world import World
from accel_train.errors import UserError
from accel_train.models.configs import starting_config
from accel_train.plan.plan import Plan, make_plan
from accel_train.registry import TASKS

_IDLE = (
    *("recipe", "name", "output_dir", "resume", "demo", "callbacks", "stages", "eval.", "generation.", "checkpoint."),
    *("data.validation", "data.test", "log.every", "log.samples", "log.model"),
    *("train.steps", "train.epochs", "train.stop_after", "train.max_minutes", "train.early_stopping"),
)
_FIXED = (
    *("demo=false", "stages=null", "train.compile=false", "train.early_stopping=null"),
    *("data.validation=[]", "data.validation_fraction=0", "data.test=[]"),
)
_FEWEST_RECORDS = 2000
_ROOM_FOR_ADDED = 128
"""This many entries of a vocabulary are left for the tokens that a task adds."""


class Timing(NamedTuple):
    """Says how many steps a worker takes, and how they are grouped into timed laps."""

    warm_up: int
    """This many steps come first, and are not timed."""
    laps: int
    lap_steps: int
    """A GPU works behind the host, so only a run of steps shows its speed."""

    @classmethod
    def on(cls, device: torch.device, laps: int | None, *, quick: bool) -> Self:
        if device.type == "cuda":
            return cls(10, laps or (2 if quick else 4), 25)
        return cls(1 if quick else 2, laps or (3 if quick else 5), 1)

    @property
    def steps(self) -> int:
        return self.warm_up + self.laps * self.lap_steps


@dataclass(frozen=True)
class Job:
    """Describes the training that a worker is to time."""

    words: tuple[str, ...]
    """The settings are kept as typed, so that a new process imports the plugins that they name."""
    timing: Timing

    @classmethod
    def plan(cls, recipe: str, typed: Sequence[str], timing: Timing, batch_share: float) -> Self:
        """Returns the job for a recipe's workload, with `batch_share` of its batch. Typed settings take precedence."""
        given = read_words(typed)[0]
        if idle := [key for key in given if key.startswith(_IDLE)]:
            remedy = "Remove it. Recipes are named as `bench bert_mlm`, and --laps sets the length."
            raise UserError(*(f"{key}={given[key].value} has no effect on a benchmark. {remedy}" for key in idle))
        workload = WORKLOADS.get(recipe, Workload())
        words = [f"recipe={recipe}", *_FIXED, "model.pretrained=false", *workload.words]
        words.append(f"train.batch_size={max(1, round(workload.batch_size * batch_share))}")
        if workload.model_type and given.keys().isdisjoint({"model.name", "model.type"}):
            words.append(f"model.type={workload.model_type}")
        # Any vocabulary will do for now: only a model that comes with none needs one to be valid.
        settings = resolve([*words, "tokenizer.vocab_size=1", *typed]).settings
        return cls((*words, *_data_words(workload, settings, timing, "data.train" in given), *typed), timing)

    def changed(self, *words: str) -> Self:
        return replace(self, words=(*self.words, *words))

    @property
    def settings(self) -> Settings:
        return resolve([*self.words, f"train.steps={self.timing.steps}"]).settings

    def prepare(self, world: World) -> Plan:
        settings = self.settings
        return make_plan(settings, find_corpus(settings), world)


class Lap(NamedTuple):
    """Holds the measurements of one timed run of steps."""

    seconds: float
    tokens: float
    """Padding is never counted."""
    waited: float
    """For this many seconds, the next batch was not ready."""
    peak_memory_mb: float


class Stopwatch:
    """Counts a worker's steps, and reports each lap as it ends."""

    def __init__(self, timing: Timing, on_lap: Callable[[Lap], None]) -> None:
        """`on_lap` gets each lap, the warm-up first, and returns when the next may begin."""
        self._timing, self._on_lap = timing, on_lap
        self._steps, self._started = 0, time.perf_counter()

    def step_done(self, hardware: Hardware, since_last: Callable[[], tuple[float, float]]) -> None:
        """`since_last` gives a lap's tokens and waiting time. It is asked only at a lap's end, so it may stall."""
        self._steps += 1
        laps, rest = divmod(self._steps - self._timing.warm_up, self._timing.lap_steps)
        if laps < 0 or rest:
            return
        if hardware.device.type == "cuda":
            torch.cuda.synchronize()
        self._on_lap(Lap(time.perf_counter() - self._started, *since_last(), hardware.peak_memory_mb()))
        self._started = time.perf_counter()


def _data_words(workload: Workload, settings: Settings, timing: Timing, has_data: bool) -> list[str]:
    """Returns settings for the data, and for a tokenizer that leaves the model's vocabulary at its full size."""
    task = TASKS[settings.task.name]
    size = starting_config(settings.model, task.kind).vocab_size
    entries, full_size = max(size - _ROOM_FOR_ADDED, size // 2), f"model.config.vocab_size={size}"
    if workload.lengths and not has_data:
        # Enough, and in order, that no step meets a short batch or the short last block: each would be compiled anew.
        per_example = math.ceil(settings.data.max_length / max(each.median for each in workload.lengths.values()))
        records = max(_FEWEST_RECORDS, timing.steps * settings.train.batch_size * per_example)
        folder = synthetic_data(settings.data.cache, task.schema, workload.lengths, task.kind, entries, records)
        data = [f"data.train={folder / 'records.jsonl'}", "data.shuffle=false"]
        return [*data, f"tokenizer.name={folder}", "tokenizer.vocab_size=null", full_size]
    sample = [] if settings.data.train else [f"data.train={sample_folder(settings.data.cache) / task.sample}"]
    if settings.model.name or settings.tokenizer.name:
        return [*sample, "tokenizer.vocab_size=null"]
    return [*sample, f"tokenizer.vocab_size={entries}", full_size]

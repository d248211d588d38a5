"""A job is what every worker is given: one recipe's workload, and how its steps are timed.

A recipe is measured on its full-size model with random weights, and on synthetic text of its usual lengths. That text
has a token for each word, so that records have exactly the lengths that are asked for.
"""

import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from accel_train.config.merging import LENGTH_KEYS
from accel_train.config.recipes import read_words
from accel_train.config.resolving import resolve
from accel_train.config.settings import Settings
from accel_train.data.cache_folder import cached_folder
from accel_train.data.corpus import find_corpus
from accel_train.data.records import Schema
from accel_train.data.sample import sample_folder
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.world import World
from accel_train.errors import UserError
from accel_train.models.configs import starting_config
from accel_train.models.kinds import ModelKind
from accel_train.plan.plan import Plan, make_plan
from accel_train.registry import TASKS
from accel_train.tasks.base import overrides

_SPECIAL = {f"{role}_token": f"<{role}>" for role in ("pad", "eos", "unk", "cls", "sep", "mask")}
_TEMPLATES = {ModelKind.SEQ2SEQ: "$A <eos>", ModelKind.CLASSIFIER: "<cls> $A <sep>"}
_IDLE = (
    *("recipe", "name", "output_dir", "resume", "demo", "callbacks", "stages", "eval.", "generation.", "checkpoint."),
    "distill.",
    *("data.validation", "data.test", "log.every", "log.samples", "log.model"),
    *LENGTH_KEYS,
    *("train.stop_after", "train.max_minutes", "train.early_stopping"),
)
_FIXED = (
    *("demo=false", "stages=null", "distill=null", "train.compile=false", "train.early_stopping=null"),
    *("data.validation=[]", "data.validation_fraction=0", "data.test=[]"),
)
_FEWEST_RECORDS = 2000
_ROOM_FOR_ADDED = 128
"""This many entries of a vocabulary are left for the tokens that a task adds."""


class Lengths(NamedTuple):
    """Describes a log-normal distribution of lengths, in tokens."""

    median: int
    sigma: float


@dataclass(frozen=True)
class Workload:
    """Describes the model and the data on which a recipe is measured."""

    model_type: str | None = None
    """The model has this type's defaults in Transformers. None takes the recipe's own, whose config is downloaded."""
    batch_size: int = 8
    lengths: Mapping[str, Lengths] = field(default_factory=dict)
    """Each column of text has an entry. With none, the data is the built-in sample."""
    words: tuple[str, ...] = ()


# The lengths were fitted to Wikipedia paragraphs, news tweets, abstracts with their one-line summaries, and
# sentences with questions about them, each under its model's own tokenizer.
_PROSE = {"text": Lengths(100, 0.7)}
_BERT = Workload("bert", 16, _PROSE, ("data.max_length=128",))
_PAIRS = Workload("t5", 32, {"source": Lengths(45, 0.5), "target": Lengths(16, 0.33)})

WORKLOADS = {
    "bert_mlm": _BERT,
    "gpt2_tweets": Workload("gpt2", 32, {"text": Lengths(24, 0.13)}),
    "gpt_summarization": Workload(
        "openai-gpt",
        8,
        {"source": Lengths(208, 0.32), "target": Lengths(25, 0.42)},
        ("data.max_length=400",),  # the stock model takes 512 tokens in all
    ),
    "t5_denoising": _PAIRS,
    "causal_lm": Workload("gpt2", 8, _PROSE, ("data.max_length=1024",)),
    "mlm_continue": _BERT,
    "seq2seq": _PAIRS,
    "t5_span_corruption": Workload("t5", 8, _PROSE),
    "text_classification": Workload("bert", 32, {"text": Lengths(22, 0.5)}),
}
DEFAULT_RECIPES = ("bert_mlm", "gpt2_tweets", "gpt_summarization", "t5_denoising")


def synthetic_data(
    cache: Path, schema: Schema, lengths: Mapping[str, Lengths], kind: ModelKind, size: int, records: int
) -> Path:
    """Returns a folder that holds `records.jsonl`, and a tokenizer of `size` entries."""

    def write(folder: Path) -> None:
        _tokenizer(kind, size).save_pretrained(folder)
        random = np.random.default_rng(0)
        columns = {
            column.name: _texts(lengths[column.name], size - len(_SPECIAL), records, random)
            if column.kind == "text"
            else random.integers(2, size=records).tolist()
            for column in schema
            if column.required
        }
        rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        (folder / "records.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    return cached_folder(cache, "synthetic", [lengths, kind.name, size, records], "accel-train bench", write)


def _tokenizer(kind: ModelKind, size: int) -> PreTrainedTokenizerFast:
    words = [*_SPECIAL.values(), *map(str, range(size - len(_SPECIAL)))]
    vocabulary = {word: number for number, word in enumerate(words)}
    backend = Tokenizer(models.WordLevel(vocabulary, _SPECIAL["unk_token"]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.post_processor = processors.TemplateProcessing(
        _TEMPLATES.get(kind, "$A"), special_tokens=[(token, vocabulary[token]) for token in _SPECIAL.values()]
    )
    return PreTrainedTokenizerFast(tokenizer_object=backend, **_SPECIAL)


def _texts(lengths: Lengths, words: int, records: int, random: np.random.Generator) -> list[str]:
    """Draws texts in which a word's frequency falls with its rank, as in real text."""
    counts = np.maximum(1, random.lognormal(np.log(lengths.median), lengths.sigma, records).round()).astype(int)
    return [" ".join(map(str, (words ** random.random(count)).astype(int).tolist())) for count in counts]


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
        request = resolve([*words, "tokenizer.vocab_size=1", *typed])
        if (scale := request.scale) and "model.config.vocab_size" not in given:  # the recipe's, not the architecture's
            scale = scale if "tokenizer.vocab_size" in given else replace(scale, given_vocabulary=None)
            request = resolve([*words, "tokenizer.vocab_size=1", f"model.config.vocab_size={scale.vocabulary}", *typed])
        settings = request.settings
        if overrides(TASKS[settings.task.name], "sequence_names"):
            raise UserError(
                f"Trainer has no loss for {recipe}, so there is nothing to compare it with. Give another recipe."
            )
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
        hardware.synchronize()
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

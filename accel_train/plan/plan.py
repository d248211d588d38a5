"""A plan is a value: it is made once, with no weights loaded, for `train`, `preview`, `prepare` and `bench` alike."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self, TypeVar

import numpy as np

from accel_train.config.settings import Settings
from accel_train.console import say
from accel_train.data.budget import TokenCounter
from accel_train.data.corpus import Corpus, Split
from accel_train.data.sampler import Sampler, StageShape
from accel_train.data.tokens.encoding import restore_scores
from accel_train.distributed.world import World
from accel_train.errors import UserError
from accel_train.models.kinds import ModelKind
from accel_train.models.router_loss import RouterLoss, find_router_loss
from accel_train.models.spec import ModelSpec
from accel_train.plan.dataset import SKIPPED_ALL, Dataset, build_dataset
from accel_train.plan.model import build_task, new_spec
from accel_train.plan.teacher import TeacherSpec, find_teacher
from accel_train.registry import TASKS
from accel_train.runs.checkpoints import saved_state
from accel_train.tasks.base import overrides

T = TypeVar("T")


@dataclass(frozen=True)
class PreparedStage:
    """It holds one stage's settings and data sets."""

    name: str
    share: float | None
    settings: Settings
    train: Dataset
    validation: Dataset | None

    @property
    def shape(self) -> StageShape:
        sizes = [len(part.examples) for part in self.train.parts]
        return StageShape(self.share, sum(sizes), self.settings.train.batch_size, sizes, self.settings.data.weights)


@dataclass(frozen=True)
class Plan:
    """It says what a run trains, on what, and in which order."""

    settings: Settings
    spec: ModelSpec
    corpus: Corpus
    stages: tuple[PreparedStage, ...]
    sampler: Sampler
    test: Dataset | None
    router_loss: RouterLoss | None
    teacher: TeacherSpec | None

    def stage(self, name: str) -> PreparedStage:
        return next(each for each in self.stages if each.name == name)

    def skipped(self, split: Split) -> int:
        """Counts the corpus's records that the task found bad."""
        dataset = {"train": self.stages[0].train, "validation": self.stages[0].validation, "test": self.test}[split]
        return dataset.skipped if dataset else 0

    def with_datasets(self, change: Callable[[Dataset, int | None], Dataset]) -> Self:
        """Returns the plan with each data set changed. One that is trained on comes with its stage's number."""
        stages = tuple(
            replace(
                each, train=change(each.train, number), validation=each.validation and change(each.validation, None)
            )
            for number, each in enumerate(self.stages)
        )
        return replace(self, stages=stages, test=self.test and change(self.test, None))

    def datasets(self) -> list[Dataset]:
        """Returns all that the run reads, each with one part."""
        every = [*(each for stage in self.stages for each in (stage.train, stage.validation)), self.test]
        return [each for dataset in every if dataset for each in dataset.apart()]


def make_plan(settings: Settings, corpus: Corpus, world: World | None = None, checkpoint: Path | None = None) -> Plan:
    """Plans a new run, or one that goes on from `checkpoint`, and tokenises what is not cached.

    In a `world` the first rank alone reads the model, so nodes need share no disk.
    """

    def on_main(work: Callable[[], T]) -> T:
        return world.on_main(work) if world else work()

    def model() -> tuple[ModelSpec, RouterLoss | None]:
        if checkpoint is None:
            spec = new_spec(settings, corpus)
            return spec, find_router_loss(spec.config)
        saved = saved_state(checkpoint).router_loss
        return ModelSpec.saved(checkpoint, TASKS[settings.task.name].kind, settings.model), saved and RouterLoss(*saved)

    spec, router_loss = on_main(model)
    if world and world.size > 1:  # the ranks share the shards, so their tokenizers have to agree to the last bit
        definition = on_main(spec.tokenizer.backend_tokenizer.to_str)
        restore_scores(spec.tokenizer.backend_tokenizer, json.loads(definition))
    tasks = [build_task(spec, settings.in_stage(stage)) for stage in settings.active_stages.values()]
    teacher = on_main(lambda: find_teacher(settings, spec, tasks))  # what cannot work is refused before any tokenising
    stages = _prepare_stages(settings, spec, corpus)
    sampler = Sampler(settings, [_with_counters(stage) if settings.train.tokens else stage.shape for stage in stages])
    last = max(number for number, span in enumerate(sampler.spans) if span.steps)
    test = build_dataset(spec, stages[last].settings, corpus, "test")
    return Plan(settings, spec, corpus, stages, sampler, test, router_loss, teacher)


def _prepare_stages(settings: Settings, spec: ModelSpec, corpus: Corpus) -> tuple[PreparedStage, ...]:
    planned = settings.active_stages
    staged = {name: settings.in_stage(stage) for name, stage in planned.items()}
    mixed, stages = any(own.data.weights for own in staged.values()), []
    for name, own in staged.items():
        train = build_dataset(spec, own, corpus, "train", mixed=mixed)
        if train is None:
            raise UserError(
                f"data.train has no record left to train on: {corpus.count('validation')} are held out and "
                f"{corpus.stats('train').skipped} skipped. Give more data, or add data.validation_fraction=0."
            )
        _check_divisor(train)
        if mixed:
            _check_mixture(train, corpus)
        validation = build_dataset(spec, own, corpus, "validation")
        stages.append(PreparedStage(name, planned[name].share, own, train, validation))
    return tuple(stages)


def _check_divisor(train: Dataset) -> None:
    """By default a loss is divided by its labels, which are only tokens to be pooled where there is no head."""
    task = train.task
    has_own_unit = task.kind is ModelKind.EMBEDDER or (overrides(task, "step_loss") and not task.kind.has_labels)
    if has_own_unit and train.collate(np.zeros(1, np.int64), 0).divisor is None:
        raise UserError(
            f"The task {task.options.name} does not say what its loss is a sum over. "
            "Give its batches a divisor, such as `Batch(..., divisor=len(indices))`."
        )


def _with_counters(stage: PreparedStage) -> StageShape:
    """Returns the stage's shape, with the quickest way to count its tokens that is right."""
    if stage.train.lengths_are_exact():
        return stage.shape._replace(counters=[TokenCounter(part.examples) for part in stage.train.parts])
    say(
        f"The task {stage.settings.task.name} makes other numbers of tokens than its examples' lengths, so every batch "
        "is collated now to find where train.tokens ends. With train.steps or train.epochs the run starts at once."
    )
    return stage.shape._replace(collate=stage.train.collate)


def _check_mixture(train: Dataset, corpus: Corpus) -> None:
    filled = {part.source or 0 for part in train.parts if len(part.examples)}
    skipped = {part.source or 0: len(part.cache.skipped) for part in train.parts}
    for source, name in enumerate(corpus.names("train")):
        if source not in filled:
            remedy = "Raise data.max_length and data.max_target_length"
            if not corpus.count("train", source):
                remedy = "Raise data.max_records, or lower data.validation_fraction"
            elif corpus.count("train", source) == skipped[source]:
                remedy = SKIPPED_ALL
            raise UserError(f"{name} is left with no training example to mix in. {remedy}, or take it out.")

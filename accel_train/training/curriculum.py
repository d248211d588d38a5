"""What a run learns from: each stage's examples, and their order."""

from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from accel_train.config.settings import Settings
from accel_train.console import track
from accel_train.data import cache
from accel_train.data.batch import Batch
from accel_train.data.corpus import Corpus, Split
from accel_train.data.examples import Examples
from accel_train.data.hashing import Ints
from accel_train.data.order import Order, StageShape
from accel_train.errors import UserError
from accel_train.files import built_once, fingerprint
from accel_train.tasks.base import Task
from accel_train.training.blueprint import Blueprint


@dataclass(frozen=True)
class Material:
    """One split, as one stage's task sees it."""

    split: Split
    task: Task
    cache: cache.TokenCache
    examples: Examples

    def collate(self, indices: Ints, key: int) -> Batch:
        return self.task.collate(self.examples, indices, key)


@dataclass(frozen=True)
class Phase:
    """A stage, ready to run."""

    name: str
    share: float | None
    settings: Settings
    train: Material
    validation: Material | None


def load_material(blueprint: Blueprint, settings: Settings, corpus: Corpus, split: Split) -> Material | None:
    """Tokenises the split unless it is cached. None if it has no records."""
    if not corpus.count(split):
        return None
    if split == "test" and settings.data.on_too_long == "skip":  # a test set is scored whole
        settings = settings.replacing(data={"on_too_long": "truncate"})
    task = blueprint.task(settings, scoring=split != "train")

    def tokenise(folder: Path) -> None:
        records = track(corpus.records(split), f"Tokenising the {split} records", corpus.count(split))
        cache.write_cache(folder, records, task.encode, task.encoder.vocab_size, keep_records=split != "train")

    key = [cache.VERSION, corpus.key(split), task.encoder.key, task.options.name, task.encoding_options()]
    tokens = cache.TokenCache(built_once(settings.data.cache / "tokens" / fingerprint(key), tokenise))
    examples = task.examples(tokens)
    if examples.overflows and settings.data.on_too_long == "stop":
        overflow = min(examples.overflows, key=lambda each: each.first)
        record = next(islice(corpus.records(split), overflow.first, None))
        raise UserError(
            f"{record.place}: this record is longer than {overflow.setting}={overflow.limit} tokens, as are "
            f"{overflow.records - 1:,} more. Raise that, or set data.on_too_long to truncate or skip."
        )
    if not len(examples):
        remedy = "Raise data.max_length and data.max_target_length" if examples.overflows else "Give it more text"
        raise UserError(f"The {corpus.count(split):,} {split} records make no example. {remedy}.")
    return Material(split, task, tokens, examples)


class Curriculum:
    def __init__(self, blueprint: Blueprint, corpus: Corpus) -> None:
        staged = {
            name: (stage, blueprint.settings.in_stage(stage))
            for name, stage in blueprint.settings.active_stages.items()
        }
        for _, settings in staged.values():  # a length that cannot work is refused before any is tokenised
            blueprint.task(settings)

        self.phases: list[Phase] = []
        for name, (stage, settings) in staged.items():
            train = load_material(blueprint, settings, corpus, "train")
            if train is None:
                raise UserError(
                    f"data.train has no record left to train on: {corpus.count('validation')} are held out and "
                    f"{corpus.survey('train').skipped} skipped. Give more data, or add data.validation_fraction=0."
                )
            validation = load_material(blueprint, settings, corpus, "validation")
            self.phases.append(Phase(name, stage.share, settings, train, validation))
        shapes = [
            StageShape(each.share, len(each.train.examples), each.settings.train.batch_size) for each in self.phases
        ]
        self.order = Order(blueprint.settings, shapes)
        last = max(number for number, stretch in enumerate(self.order.stretches) if stretch.steps)
        self.test = load_material(blueprint, self.phases[last].settings, corpus, "test")

    def materials(self) -> list[Material]:
        every = [*(each for phase in self.phases for each in (phase.train, phase.validation)), self.test]
        return [material for material in every if material]

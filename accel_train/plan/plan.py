"""What a run learns from: each stage's examples, and their order."""

from dataclasses import dataclass

from accel_train.config.settings import Settings
from accel_train.data.corpus import Corpus, Split
from accel_train.data.sampler import Sampler, StageShape
from accel_train.errors import UserError
from accel_train.plan.dataset import SKIPPED_ALL, Dataset, build_dataset
from accel_train.plan.model import Blueprint


@dataclass(frozen=True)
class PreparedStage:
    name: str
    share: float | None
    settings: Settings
    train: Dataset
    validation: Dataset | None

    @property
    def shape(self) -> StageShape:
        sizes = [len(part.examples) for part in self.train.parts]
        return StageShape(self.share, sum(sizes), self.settings.train.batch_size, sizes, self.settings.data.weights)


class Plan:
    def __init__(self, blueprint: Blueprint, corpus: Corpus) -> None:
        planned = blueprint.settings.active_stages
        staged = {name: blueprint.settings.in_stage(stage) for name, stage in planned.items()}
        for settings in staged.values():  # a length that cannot work is refused before any is tokenised
            blueprint.task(settings)
        mixed = any(settings.data.weights for settings in staged.values())

        self.stages: list[PreparedStage] = []
        for name, settings in staged.items():
            train = build_dataset(blueprint, settings, corpus, "train", mixed=mixed)
            if train is None:
                raise UserError(
                    f"data.train has no record left to train on: {corpus.count('validation')} are held out and "
                    f"{corpus.survey('train').skipped} skipped. Give more data, or add data.validation_fraction=0."
                )
            if mixed:
                _check_mixture(train, corpus)
            validation = build_dataset(blueprint, settings, corpus, "validation")
            self.stages.append(PreparedStage(name, planned[name].share, settings, train, validation))
        self.sampler = Sampler(blueprint.settings, [stage.shape for stage in self.stages])
        last = max(number for number, span in enumerate(self.sampler.spans) if span.steps)
        self.test = build_dataset(blueprint, self.stages[last].settings, corpus, "test")

    def skipped(self, split: Split) -> int:
        """Of the corpus's records, those that the task found bad."""
        dataset = {"train": self.stages[0].train, "validation": self.stages[0].validation, "test": self.test}[split]
        return dataset.skipped if dataset else 0

    def datasets(self) -> list[Dataset]:
        """All that the run reads, each with one part."""
        every = [*(each for stage in self.stages for each in (stage.train, stage.validation)), self.test]
        return [each for dataset in every if dataset for each in dataset.apart()]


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

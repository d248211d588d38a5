"""What a run learns from: each stage's examples, and their order."""

from dataclasses import dataclass

from accel_train.config.settings import Settings
from accel_train.data.corpus import Corpus, Split
from accel_train.data.order import Order, StageShape
from accel_train.errors import UserError
from accel_train.training.blueprint import Blueprint
from accel_train.training.material import SKIPPED_ALL, Material, load_material


@dataclass(frozen=True)
class Phase:
    """A stage, ready to run."""

    name: str
    share: float | None
    settings: Settings
    train: Material
    validation: Material | None

    @property
    def shape(self) -> StageShape:
        sizes = [len(part.examples) for part in self.train.parts]
        return StageShape(self.share, sum(sizes), self.settings.train.batch_size, sizes, self.settings.data.weights)


class Curriculum:
    def __init__(self, blueprint: Blueprint, corpus: Corpus) -> None:
        staged = {
            name: (stage, blueprint.settings.in_stage(stage))
            for name, stage in blueprint.settings.active_stages.items()
        }
        for _, settings in staged.values():  # a length that cannot work is refused before any is tokenised
            blueprint.task(settings)
        mixed = any(settings.data.weights for _, settings in staged.values())

        self.phases: list[Phase] = []
        for name, (stage, settings) in staged.items():
            train = load_material(blueprint, settings, corpus, "train", mixed=mixed)
            if train is None:
                raise UserError(
                    f"data.train has no record left to train on: {corpus.count('validation')} are held out and "
                    f"{corpus.survey('train').skipped} skipped. Give more data, or add data.validation_fraction=0."
                )
            if mixed:
                _check_mixture(train, corpus)
            validation = load_material(blueprint, settings, corpus, "validation")
            self.phases.append(Phase(name, stage.share, settings, train, validation))
        self.order = Order(blueprint.settings, [phase.shape for phase in self.phases])
        last = max(number for number, stretch in enumerate(self.order.stretches) if stretch.steps)
        self.test = load_material(blueprint, self.phases[last].settings, corpus, "test")

    def skipped(self, split: Split) -> int:
        """Of the corpus's records, those that the task found bad."""
        material = {"train": self.phases[0].train, "validation": self.phases[0].validation, "test": self.test}[split]
        return material.skipped if material else 0

    def materials(self) -> list[Material]:
        """All that the run reads, each with one part."""
        every = [*(each for phase in self.phases for each in (phase.train, phase.validation)), self.test]
        return [each for material in every if material for each in material.apart()]


def _check_mixture(train: Material, corpus: Corpus) -> None:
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

"""Scores a trained model. Torch is imported only once the data is found."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accel_train.config.privacy import WITHHELD, require_secrets
from accel_train.console import say
from accel_train.data.corpus import SPLITS, Corpus, Split, find_held_out
from accel_train.errors import UserError
from accel_train.gc_tuning import reduced_gc
from accel_train.inference.saved_model import SavedModel
from accel_train.registry import TASKS
from accel_train.runs.folder import RunFolder
from accel_train.runs.scorecard import Scorecard

if TYPE_CHECKING:
    from accel_train.metrics.priors import Prior
    from accel_train.training.evaluation import Evaluation, Evaluator

_GIVE_DATA = "Give data.validation=FILE or data.test=FILE."


@dataclass(frozen=True)
class Evaluated:
    """It is a model that has been scored, and is still loaded."""

    saved: SavedModel
    corpus: Corpus
    evaluator: Evaluator
    evaluation: Evaluation

    def predictions(self) -> list[dict[str, Any]]:
        from accel_train.training.judging.errors import every_record

        return every_record(self.evaluator, self.evaluation, self.corpus)

    def scorecard(self, *, with_worst: bool) -> Scorecard | None:
        """It has to come last, since the starting model takes this one's place."""
        from accel_train.training.judging.judge import judge

        run, has_baselines = self.saved.run, self.saved.settings.eval.baselines
        if self.saved.folder and not run and has_baselines:  # its base may be anyone's, and huge
            say("The starting model is scored only from a run's own folder.")
        prior = self._prior(run) if has_baselines else None
        cards = judge(self.evaluator, [self.evaluation], self.corpus, prior, run, with_worst=with_worst)
        return cards[0] if cards else None

    def _prior(self, run: RunFolder | None) -> Prior | None:
        """Returns the training data's, which a finished run keeps, or else that of the scored records."""
        from accel_train.training.judging.baselines import find_prior, read_prior

        if prior := run and read_prior(run.prior):
            return prior
        own = find_prior(self.evaluation.scoring.dataset)
        return own and own._replace(name=f"{own.name} of these records")


def evaluate(saved: SavedModel, corpus: Corpus | None = None) -> Evaluated:
    """Scores the model on the test set if one was typed, and otherwise on the validation set."""
    split, corpus = scored_split(saved), corpus or scored_corpus(saved)
    with reduced_gc():
        from accel_train.inference.loading import load_model
        from accel_train.plan.dataset import build_dataset
        from accel_train.plan.memory import MemoryPlanner
        from accel_train.plan.summary import report_overflows, report_skips
        from accel_train.training.evaluation import Evaluator
        from accel_train.training.reference import Reference

    backend = load_model(saved)
    dataset = build_dataset(backend.spec, saved.settings, corpus, split)
    if dataset is None:
        raise UserError(f"This model has no validation records. {_GIVE_DATA}")
    corpus.report_skips([split])
    report_skips(dataset)
    report_overflows(dataset, corpus, backend.spec)
    if dataset.task.needs_reference():
        with Reference(saved.settings, corpus, backend, saved=saved.folder) as reference:
            dataset = reference.added_to(dataset)
    evaluator = Evaluator(saved.settings, backend, MemoryPlanner(saved.settings, backend), dataset)
    return Evaluated(saved, corpus, evaluator, evaluator.evaluate(dataset))


def scored_split(saved: SavedModel) -> Split:
    return "test" if "data.test" in saved.request.typed else "validation"


def scored_corpus(saved: SavedModel) -> Corpus:
    """Returns a corpus of only the data that is scored, since a model outlives its training files."""
    settings, split = saved.settings, scored_split(saved)
    if split == "test":
        saved.warn_of(("data.validation", "eval.max_examples"), "on a test set, which is scored alone and whole")
    given = getattr(settings.data, split)
    if any(entry.startswith(WITHHELD) for entry in given or settings.data.train):
        raise UserError(f"This model was exported without the location of its data. {_GIVE_DATA}")
    require_secrets(settings, [f"data.{split if given else 'train'}"])
    if not given:
        return find_held_out(settings)
    data = settings.data.model_copy(update={other: [] for other in SPLITS if other != split})
    return Corpus(data, TASKS[settings.task.name].schema, settings.seed)

"""Scores a trained model. Torch is imported only once the data is found."""

from __future__ import annotations

from typing import TYPE_CHECKING

from accel_train.config.privacy import WITHHELD, require_secrets
from accel_train.data.corpus import SPLITS, Corpus, Split, find_held_out
from accel_train.errors import UserError
from accel_train.gc_tuning import reduced_gc
from accel_train.inference.saved_model import SavedModel
from accel_train.registry import TASKS

if TYPE_CHECKING:
    from accel_train.training.evaluation import Evaluation

_GIVE_DATA = "Give data.validation=FILE or data.test=FILE."


def evaluate(saved: SavedModel, *, predict_all: bool) -> Evaluation:
    """Scores the model on the test set if one was typed, and otherwise on the validation set."""
    split: Split = "test" if "data.test" in saved.request.typed else "validation"
    if split == "test":
        saved.warn_of(("data.validation", "eval.max_examples"), "on a test set, which is scored alone and whole")
    corpus = _corpus_with(split, saved)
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
    evaluator = Evaluator(saved.settings, backend, MemoryPlanner(saved.settings, backend), dataset.task)
    return evaluator.evaluate(dataset, predict_all=predict_all)


def _corpus_with(split: Split, saved: SavedModel) -> Corpus:
    """Returns a corpus of only the data that the split needs, since a model outlives its training files."""
    settings = saved.settings
    given = getattr(settings.data, split)
    if any(entry.startswith(WITHHELD) for entry in given or settings.data.train):
        raise UserError(f"This model was exported without the location of its data. {_GIVE_DATA}")
    require_secrets(settings, [f"data.{split if given else 'train'}"])
    if not given:
        return find_held_out(settings)
    data = settings.data.model_copy(update={other: [] for other in SPLITS if other != split})
    return Corpus(data, TASKS[settings.task.name].schema, settings.seed)

"""A yardstick is what a data set's scores depend on, besides its records and the model's weights."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from accel_train.config.keys import dotted
from accel_train.config.settings import Settings
from accel_train.files import fingerprint
from accel_train.models.kinds import ModelKind
from accel_train.tasks.base import has_own_loss, overrides

if TYPE_CHECKING:
    from accel_train.plan.dataset import Dataset

_BY_TOKEN = (ModelKind.MASKED, ModelKind.CAUSAL, ModelKind.SEQ2SEQ)


@dataclass(frozen=True)
class Yardstick:
    tokenizer: str | None
    """It is None where the loss is not by token."""
    of_the_loss: dict[str, Any]
    """These settings decide what the loss measures."""
    cut: dict[str, int]
    """These length limits cut or skip some records."""
    skipped: int
    """This many times a record is left out for its length."""

    @classmethod
    def of(cls, dataset: Dataset, settings: Settings) -> Yardstick:
        task, overflows = dataset.task, dataset.examples.overflows
        is_by_token = task.kind in _BY_TOKEN and not has_own_loss(task)
        has_plain_loss = task.kind.has_labels and not has_own_loss(task)  # which no option changes
        of_the_loss = {} if has_plain_loss else dotted(task.options.model_dump(mode="json"), "task.")
        if overrides(task, "step_loss"):
            of_the_loss["train.batch_size"] = settings.train.batch_size
        return cls(
            fingerprint(task.tokenizer.get_vocab()) if is_by_token else None,
            of_the_loss,
            {each.setting: each.limit for each in overflows if task.kind in _BY_TOKEN},
            sum(each.records for each in overflows) if task.data.on_too_long == "skip" else 0,
        )

    def differing(self, other: Yardstick) -> set[str]:
        """Returns the settings through which the two losses measure different things."""
        one, two = (each.of_the_loss | each.cut for each in (self, other))
        return {key for key in one | two if one.get(key) != two.get(key)}

"""A classifier picks one class, picks several, or gives a score. Each way has its targets, loss and metrics here."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from accel_train.data.labels import as_flag, as_number, class_key, label_parts
from accel_train.data.records import BadRecord, Record, Value
from accel_train.errors import UserError, suggest
from accel_train.metrics.classes import confusion_cells, f1_scores, macro_auc
from accel_train.metrics.priors import Prior
from accel_train.metrics.ranking import correlations
from accel_train.tasks.outputs import Output

if TYPE_CHECKING:
    from torch import Tensor
    from transformers import PreTrainedConfig

    from accel_train.tasks.base import Task


class Problem(ABC):
    """It goes by the model's config alone, so that a saved model needs nothing more."""

    def __init__(self, task: Task, *, is_listed: bool, threshold: float | Mapping[str, float] | None) -> None:
        """`is_listed` tells whether `task.labels` gave the classes."""
        self._task, self._config, self._is_listed = task, task.config, is_listed
        self.classes: list[str] = [name for _, name in sorted(task.config.id2label.items())]
        self.thresholds: dict[int, float] = {} if threshold is None else self._thresholds(threshold)
        """They are by the classes' numbers."""

    @abstractmethod
    def targets(self, record: Record) -> Sequence[float]:
        """Returns the record's row of the cache."""

    @abstractmethod
    def stacked(self, rows: np.ndarray) -> np.ndarray:
        """Takes [records, the length of a row] to the labels that the stock model takes."""

    @abstractmethod
    def reference(self, record: Record) -> str:
        """Returns the text of the output that would be right."""

    @abstractmethod
    def output(self, logits: np.ndarray) -> Output: ...

    @abstractmethod
    def scores(self, outputs: Sequence[Output], records: Sequence[Record]) -> dict[str, float]: ...

    def class_of(self, label: Value, saved_name: str | None = None) -> str:
        """Returns the class that a label stands for, or the label itself if there is none."""
        spellings = [each for each in (saved_name, str(label)) if each is not None]
        if named := getattr(self._config, "label_numbers", None):  # a number means another class under other names
            spellings = [saved_name or named.get(str(label), str(label))]
        for spelling in spellings:
            if name := spelling if spelling in self._config.label2id else self._by_key.get(class_key(spelling)):
                return name
        return spellings[0]

    def _thresholds(self, given: float | Mapping[str, float]) -> dict[int, float]:
        if not isinstance(given, Mapping):
            return dict.fromkeys(range(len(self.classes)), given)
        named = {self.class_of(name): threshold for name, threshold in given.items()}
        if unknown := sorted(named.keys() - set(self.classes)):
            offer = suggest(unknown[0], self.classes)
            raise UserError(f"task.threshold names {unknown[0]!r}, which is no class. {offer}")
        return {self.classes.index(name): threshold for name, threshold in named.items()}

    def _class_id(self, name: str, place: str) -> int:
        if self._is_listed and name not in self._config.label2id:
            raise BadRecord(f"the label {name!r} is not among task.labels", "Correct one of them", place)
        return self._task.label_id(name, place)

    @cached_property
    def _by_key(self) -> dict[str | int, str]:
        """It maps keys to classes, leaving out any key that two classes share."""
        keys = Counter(map(class_key, self.classes))
        return {class_key(name): name for name in self.classes if keys[class_key(name)] == 1}


class SingleLabel(Problem):
    def targets(self, record: Record) -> list[int]:
        return [self._class_id(self.reference(record), record.place)]

    def stacked(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, 0].astype(np.int64)

    def reference(self, record: Record) -> str:
        return self.class_of(record.values["label"], record.label_name)

    def output(self, logits: np.ndarray) -> Output:
        odds = np.exp(logits - logits.max())
        chances = odds / odds.sum()
        return Output(self.classes[self.choice(chances)], scores=dict(zip(self.classes, chances, strict=True)))

    def choice(self, chances: Any) -> Any:
        """Takes probabilities [..., classes], as an array or a tensor, to the numbers of the classes that are given."""
        for number, threshold in self.thresholds.items():
            is_given = 1 * (chances[..., number] > threshold)
            return is_given if number else 1 - is_given
        return chances.argmax(-1)

    def scores(self, outputs: Sequence[Output], records: Sequence[Record]) -> dict[str, float]:
        chances, truths = _chances(outputs), np.array([self.targets(record)[0] for record in records])
        guesses, numbers = self.choice(chances), np.arange(len(self.classes))
        by_class = _f1_scores(guesses[:, None] == numbers, truths[:, None] == numbers, self.classes)
        details = {key: value for key, value in by_class.items() if "/" in key}  # the rest equal the accuracy
        cells = confusion_cells(guesses.tolist(), truths.tolist(), len(numbers))
        return {**macro_auc(chances, truths[:, None] == numbers), **details, **cells}

    def _thresholds(self, given: float | Mapping[str, float]) -> dict[int, float]:
        if len(self.classes) > 2:
            raise UserError(f"task.threshold parts two classes, and this model has {len(self.classes)}. Remove it.")
        if (
            len(thresholds := super()._thresholds(given if isinstance(given, Mapping) else {self.classes[1]: given}))
            > 1
        ):
            raise UserError("task.threshold names both classes, and one decides the other. Remove one.")
        return thresholds


class MultiLabel(Problem):
    def targets(self, record: Record) -> list[int]:
        parts, count = label_parts(record.label_name or record.values["label"]), len(self.classes)
        if not getattr(self._config, "labels_are_flags", False):
            chosen = {self._class_id(self.class_of(part), record.place) for part in parts}
            return [int(number in chosen) for number in range(count)]
        flags = [flag for flag in map(as_flag, parts) if flag is not None]
        if not len(flags) == len(parts) == count:
            raise BadRecord(
                f"the label is not a 0 or a 1 for each of {count} classes, as in training", place=record.place
            )
        return flags

    def stacked(self, rows: np.ndarray) -> np.ndarray:
        return rows.astype(np.float32)

    def losses(self, logits: Tensor, targets: Tensor, class_weights: Tensor | None) -> Tensor:
        from torch.nn.functional import binary_cross_entropy_with_logits

        return binary_cross_entropy_with_logits(logits, targets, reduction="none", pos_weight=class_weights).mean(1)

    def reference(self, record: Record) -> str:
        return ", ".join(name for name, flag in zip(self.classes, self.targets(record), strict=True) if flag)

    def output(self, logits: np.ndarray) -> Output:
        scores = dict(zip(self.classes, (1 + np.tanh(logits / 2)) / 2, strict=True))  # a sigmoid that cannot overflow
        given = self._choice(np.array([*scores.values()]))
        return Output(", ".join(compress(self.classes, given)), scores=scores)

    def scores(self, outputs: Sequence[Output], records: Sequence[Record]) -> dict[str, float]:
        chances, right = _chances(outputs), np.array([self.targets(record) for record in records], bool)
        return {**macro_auc(chances, right), **_f1_scores(self._choice(chances), right, self.classes)}

    def prior(self, means: np.ndarray) -> Prior:
        shares = means.clip(1e-6, 1 - 1e-6)
        return Prior("the commonest labels", np.log(shares / (1 - shares)))

    def _choice(self, chances: np.ndarray) -> np.ndarray:
        return chances > [self.thresholds.get(number, 0.5) for number in range(len(self.classes))]


class Regression(Problem):
    def targets(self, record: Record) -> list[float]:
        if len(self.classes) > 1:
            raise UserError(
                "This model gives several scores, and `eval` scores one. `generate --input FILE` gives them."
            )
        if (score := as_number(label := record.values["label"])) is None:
            remedy = "Correct it or, if the labels are classes, list them in task.labels"
            raise BadRecord(f"the score {str(label)!r} is no number", remedy, record.place)
        return [score]

    def stacked(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, 0].astype(np.float32)

    def losses(self, logits: Tensor, targets: Tensor, class_weights: Tensor | None) -> Tensor:
        return (logits[:, 0] - targets).square()

    def reference(self, record: Record) -> str:
        return str(record.values["label"])

    def output(self, logits: np.ndarray) -> Output:
        return Output(" ".join(f"{logit:.6g}" for logit in logits))

    def scores(self, outputs: Sequence[Output], records: Sequence[Record]) -> dict[str, float]:
        guesses, truths = (
            np.array([float(each.text) for each in outputs]),
            np.concatenate(list(map(self.targets, records))),
        )
        return {"mae": float(abs(guesses - truths).mean()), **correlations(guesses, truths)}

    def prior(self, means: np.ndarray) -> Prior:
        return Prior("the mean score", np.atleast_1d(means))

    def _thresholds(self, given: float | Mapping[str, float]) -> dict[int, float]:
        raise UserError("task.threshold is for classes, and the labels are scores. Remove it.")


def problem_of(config: PreTrainedConfig) -> type[SingleLabel | MultiLabel | Regression]:
    if config.num_labels == 1 or config.problem_type == "regression":
        return Regression
    return MultiLabel if config.problem_type == "multi_label_classification" else SingleLabel


def _chances(outputs: Sequence[Output]) -> np.ndarray:
    return np.array([list((each.scores or {}).values()) for each in outputs])


def _f1_scores(chosen: np.ndarray, right: np.ndarray, classes: Sequence[str]) -> dict[str, float]:
    """Takes two arrays of flags, each [records, classes]."""
    found, wanted = ([(row, classes[at]) for row, at in np.argwhere(each).tolist()] for each in (chosen, right))
    return f1_scores(found, wanted, classes)

"""A goal is a metric, and the way in which it is better."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from accel_train.errors import UserError
from accel_train.metrics.scorers import sign_of

_SIGNS = {"min": -1, "max": 1}


class Goal(NamedTuple):
    """It is written `eval/loss`, `loss`, or with its direction as in `eval/edits:min`."""

    metric: str
    told: int | None = None
    """This is the sign that the user gave, if any."""

    @classmethod
    def parse(cls, text: str, option: str) -> Self:
        name, colon, direction = text.rpartition(":") if text.endswith((":min", ":max")) else (text, "", "")
        if not name or (":" in name and "/class/" not in name):
            raise UserError(f"{option} {text} is not a metric. Write one such as eval/loss, or eval/edits:min.")
        has_group = name.startswith(("eval/", "test/", "train/", "perf/"))
        return cls(name if has_group else f"eval/{name}", _SIGNS[direction] if colon else None)

    def __str__(self) -> str:
        return f"{self.metric}:{'min' if self.sign < 0 else 'max'}"

    @property
    def name(self) -> str:
        return self.metric.rpartition("/")[2]

    @property
    def sign(self) -> int:
        return self.told or sign_of(self.metric)

    def merit(self, scores: Mapping[str, Any]) -> float | None:
        """Returns the score with the sign that makes higher better, or None if there is no finite one."""
        value = scores.get(self.metric)
        return self.sign * value if isinstance(value, int | float) and math.isfinite(value) else None

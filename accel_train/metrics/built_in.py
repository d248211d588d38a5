"""Registers the built-in metrics. Each is an `evaluate` module, imported only to score, since that takes seconds."""

import pkgutil
from collections.abc import Callable
from typing import Any

from accel_train.registry import METRICS


def _computed_by(location: str) -> Callable[..., dict[str, float]]:
    def compute(outputs: list[str], references: list[str], **options: Any) -> dict[str, float]:
        # In memory, because modules that use the disk share lock files with every other run on the machine.
        module = pkgutil.resolve_name(f"accel_train.metrics.{location}")(keep_in_memory=True)
        return module.compute(predictions=outputs, references=references, **options)

    return compute


METRICS.add("accuracy", _computed_by("labels:Accuracy"))
METRICS.add("cer", _computed_by("characters:CharacterErrorRate"))
METRICS.add("chrf", _computed_by("characters:Chrf"))
METRICS.add("exact_match", _computed_by("labels:ExactMatch"))
METRICS.add("f1_macro", _computed_by("labels:MacroF1"))
METRICS.add("rouge", _computed_by("rouge:Rouge"))

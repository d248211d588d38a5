"""Turns a metric's name into a function that scores outputs."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import PurePath
from typing import Any

from accel_train.errors import UserError, suggest
from accel_train.registry import METRICS

Scorer = Callable[[Sequence[str], Sequence[str]], dict[str, float]]
"""A scorer takes outputs and their references, and returns scores by name. With no outputs it returns none."""

LOWER_IS_BETTER = {"cer", "wer", "ter", "character_cer_score", "charcut_mt", "loss", "perplexity"}
"""These are the scores whose best value is their lowest."""

_SAMPLE = (["the cat sat on a mat", "it rained all day"], ["the cat sat on the mat", "it rained all night"])


def load_metric(name: str, **options: Any) -> Scorer:
    """Returns a scorer for a registered metric, or else for what `evaluate.load` finds, with `options` bound."""
    if name in METRICS.names():
        return _scorer(METRICS[name], options, prefix=name)

    import evaluate  # which takes seconds

    try:
        module = evaluate.load(name, keep_in_memory=True)
    except Exception as error:  # it downloads and runs someone else's code, which may raise anything
        raise UserError(
            f"eval.metrics: {name!r} could not be loaded ({error}). Give the path of an `evaluate` script, its name "
            f"on the Hub (which needs the network), or a registered metric. {suggest(name, METRICS.names())}"
        ) from error

    def compute(outputs: list[str], references: list[str], **options: Any) -> Any:
        return module.compute(predictions=outputs, references=references, **options)

    remedy = "Choose one that takes predictions and references as text, and returns numbers."
    scorer = _scorer(compute, options, prefix=PurePath(name).name.removesuffix(".py"))
    try:
        sample = scorer(*_SAMPLE)
    except Exception as error:
        raise UserError(f"eval.metrics: {name!r} failed on a sample ({error}). {remedy}") from error
    if not sample:
        raise UserError(f"eval.metrics: {name!r} gave no single number for a sample. {remedy}")
    return scorer


def _scorer(compute: Callable[..., Any], options: dict[str, Any], prefix: str) -> Scorer:
    def score(outputs: Sequence[str], references: Sequence[str]) -> dict[str, float]:
        if len(outputs) != len(references):
            raise ValueError(f"There are {len(outputs)} outputs and {len(references)} references.")
        if not outputs:
            return {}
        result = compute(list(outputs), list(references), **options)
        values = result if isinstance(result, Mapping) else {"score": result}
        return {_key(prefix, key): float(value) for key, value in values.items() if isinstance(value, Real)}

    return score


def _key(prefix: str, key: str) -> str:
    """Starts a key with its metric's name, since many metrics call their result just `score`."""
    if key == "score":
        return prefix
    return key if key.startswith(prefix) else f"{prefix}_{key}"

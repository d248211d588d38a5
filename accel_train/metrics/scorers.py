"""Turns a metric's name into a function that scores outputs. The built-in ones, unlike the Hub's, work offline."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from pathlib import PurePath
from typing import Any

import numpy as np

from accel_train.errors import UserError, suggest
from accel_train.registry import METRICS

Scorer = Callable[[Sequence[str], Sequence[str]], dict[str, float]]
"""A scorer takes outputs and their references, and returns scores by name. With no outputs it returns none."""

LOWER_IS_BETTER = {
    "cer",
    "wer",
    "ter",
    "character_cer_score",
    "charcut_mt",
    "loss",
    "perplexity",
    "bits_per_byte",
    "mae",
}
"""These are the scores whose best value is their lowest."""

_SAMPLE = (["the cat sat on a mat", "it rained all day"], ["the cat sat on the mat", "it rained all night"])


def sign_of(metric: str) -> int:
    """Returns the factor that makes a higher value of the metric the better one."""
    name = metric.rpartition("/")[2]
    return -1 if name in LOWER_IS_BETTER or name.endswith("_loss") else 1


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


@METRICS.register("accuracy")
def accuracy(outputs: list[str], references: list[str]) -> float:
    """Returns the share of outputs that equal their reference."""
    return sum(output == reference for output, reference in zip(outputs, references, strict=True)) / len(references)


@METRICS.register("exact_match")
def exact_match(outputs: list[str], references: list[str]) -> float:
    """Returns the accuracy when white space at either end of a text is ignored."""
    return accuracy([text.strip() for text in outputs], [text.strip() for text in references])


@METRICS.register("f1_macro")
def f1_macro(outputs: list[str], references: list[str]) -> float:
    """Returns the unweighted mean of F1 over every label that is predicted or expected."""
    hits = Counter(output for output, reference in zip(outputs, references, strict=True) if output == reference)
    return float(np.mean([2 * hits[label] / uses for label, uses in Counter(outputs + references).items()]))


def class_scores(hits: np.ndarray, uses: np.ndarray) -> dict[str, float]:
    """Returns `accuracy` and `f1_macro`, from how often each class was right, and was either guessed or wanted."""
    if not uses.any():
        return {}
    f1 = 2 * hits[uses > 0] / uses[uses > 0]
    return {"accuracy": float(2 * hits.sum() / uses.sum()), "f1_macro": float(f1.mean())}


@METRICS.register("rouge")
def rouge(outputs: list[str], references: list[str], max_words: int | None = None) -> dict[str, float]:
    """Returns ROUGE-1, -2, -L and -Lsum. `max_words` first cuts both sides to that many words."""
    from accel_train.metrics.rouge import rouge_scores  # which imports NLTK, and that is slow

    return rouge_scores(outputs, references, max_words)


@METRICS.register("chrf")
def chrf(outputs: list[str], references: list[str]) -> float:
    """Returns chrF (Popović 2015) over the whole set, as sacreBLEU computes it, but from 0 to 1."""
    from sacrebleu.metrics import CHRF

    return CHRF().corpus_score(outputs, [references]).score / 100


@METRICS.register("cer")
def character_error_rate(outputs: list[str], references: list[str]) -> float:
    """Returns the edits needed per character of the references. Outputs that are far too long take it above 1."""
    return sum(map(edit_distance, outputs, references)) / max(1, sum(map(len, references)))


def edit_distance(first: str, second: str) -> int:
    """Returns the fewest insertions, deletions and substitutions that turn one text into the other."""
    codes = np.fromiter(map(ord, second), dtype=np.int32)
    columns = np.arange(len(second) + 1)
    row = columns.copy()  # the distance from what has been read of `first` to each prefix of `second`
    for character in first:
        row[1:] = np.minimum(row[1:] + 1, row[:-1] + (codes != ord(character)))
        row[0] += 1
        row = np.minimum.accumulate(row - columns) + columns  # insertions, which chain along the row
    return int(row[-1])

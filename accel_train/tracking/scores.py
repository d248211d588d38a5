"""Words a scorecard, for the terminal and for the report."""

import math
import shlex
from collections.abc import Sequence
from itertools import groupby
from operator import itemgetter

from rich.cells import cell_len

from accel_train.console import counted, say
from accel_train.runs.scorecard import Interval, Score, Scorecard
from accel_train.tracking.progress import is_minor


def say_scores(card: Scorecard) -> None:
    for heading, alike in groupby(tables(card), itemgetter(0)):
        say(heading, style="bold")
        for _, rows in alike:
            say_table(rows)
    for sentence in verdicts(card):
        say(sentence, style="bold yellow")


def say_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True))
        say(f"  {'   '.join(cells)}".rstrip())


def tables(card: Scorecard) -> list[tuple[str, list[list[str]]]]:
    """Returns headings and rows. Scores share a table if they have the same records and the same baselines."""
    alike: dict[tuple[str, ...], list[list[str]]] = {}
    for name, score in card.scores.items():
        if not is_minor(name):
            rows = alike.setdefault((scored_on(score, card.split), *score.baselines), [])
            rows.append([name, *map(with_interval, [score.model, *score.baselines.values()])])
    return [
        (f"Scores on {size}, with 95% intervals:", [["", "this model", *baselines], *rows])
        for (size, *baselines), rows in alike.items()
    ]


def verdicts(card: Scorecard) -> list[str]:
    sentences = []
    for each in card.no_better_than:
        score = card.scores[each.metric]
        own, other = _figures(score.model.value, score.baselines[each.baseline].value)
        size = scored_on(score, card.split)
        extent = f"as far as {size} can tell" if each.within_noise else f"on {size}"
        sentences.append(
            f"This model is no better than {each.baseline}, {extent}: its {each.metric} is {own}, against {other}."
        )
    if _ranks_well_and_chooses_badly(card) and (curve := card.precision_recall):
        sentences.append(
            f"Its auc shows that it does rank the records. Try the threshold {shlex.quote(curve.setting)}, "
            "or train with task.class_weights=balanced."
        )
    return sentences


def _ranks_well_and_chooses_badly(card: Scorecard) -> bool:
    auc, failed = card.scores.get("auc"), {each.metric for each in card.no_better_than}
    return card.split == "validation" and failed == {"f1_macro"} and bool(auc and (auc.model.low or 0) > 0.5)


def scored_on(score: Score, split: str) -> str:
    records = counted(score.records, f"{split} record")
    return (
        records
        if score.examples in (None, score.records)
        else f"{counted(score.examples or 0, 'example')} from {records}"
    )


def with_interval(score: Interval) -> str:
    value, low, high = _figures(score.value, score.low, score.high)
    return value if score.low is None or score.high is None or low == high else f"{value} ({low} to {high})"


def _figures(*values: float | None) -> list[str]:
    """Gives them all the decimals that suit the largest."""
    largest = max((abs(each) for each in values if each), default=1)
    power = math.floor(math.log10(largest))
    form = f",.{max(0, 3 - power) if power >= 0 else max(3, 1 - power)}f" if -8 < power < 9 else ".3g"
    return ["undefined" if each is None else format(each, form) for each in values]

"""Words a scorecard, for the terminal and for the report."""

from collections.abc import Sequence

from rich.cells import cell_len

from accel_train.console import counted, figure, say
from accel_train.runs.scorecard import Interval, Score, Scorecard
from accel_train.tracking.progress import is_minor


def say_scores(card: Scorecard) -> None:
    for heading, rows in tables(card):
        say(heading, style="bold")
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
        own, other = (_figure(side.value) for side in (score.model, score.baselines[each.baseline]))
        size = scored_on(score, card.split)
        extent = f"as far as {size} can tell" if each.within_noise else f"on {size}"
        sentences.append(
            f"This model is no better than {each.baseline}, {extent}: its {each.metric} is {own}, against {other}."
        )
    return sentences


def scored_on(score: Score, split: str) -> str:
    records = counted(score.records, f"{split} record")
    return (
        records
        if score.examples in (None, score.records)
        else f"{counted(score.examples or 0, 'example')} from {records}"
    )


def with_interval(score: Interval) -> str:
    if score.low is None or score.high is None or _figure(score.low) == _figure(score.high):
        return _figure(score.value)
    return f"{_figure(score.value)} ({_figure(score.low)} to {_figure(score.high)})"


def _figure(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.3f}" if 0.01 <= abs(value) < 1 else figure(value)

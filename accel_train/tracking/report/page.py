"""Fills the page's template."""

import json
from collections.abc import Sequence
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from accel_train.console import figure, printable
from accel_train.tracking.report.charts import FRAME, Chart, chart, short
from accel_train.tracking.report.history import History

SIGNATURE = '<!doctype html>\n<html lang="en" data-generator="accel-train">'
"""How every report begins."""
_SECTIONS = {"eval": "Loss and validation", "train": "Optimizer and data", "perf": "Speed and memory"}
_UNCHARTED = ("test/", "eval/examples", "eval/generated_examples")
"""One point, or a count that never changes. The table of scores has them."""


def render(runs: Sequence[History]) -> str:
    templates = Environment(
        loader=PackageLoader(__package__, ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": figure, "short": short, "path": _path}
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    settings = {key: [_typed(run.settings[key]) if key in run.settings else "" for run in runs] for key in keys}
    page = templates.get_template("page.html").render(
        runs=runs,
        frame=FRAME,
        sections=_sections(runs),
        scores=list(dict.fromkeys(name for run in runs for name in run.scores)),
        settings=settings,
        differing={key: values for key, values in settings.items() if len(set(values)) > 1},
    )
    return f"{SIGNATURE}\n{printable(page)}\n</html>\n"


def _sections(runs: Sequence[History]) -> dict[str, list[Chart]]:
    sections: dict[str, list[Chart]] = {title: [] for title in _SECTIONS.values()}
    metrics = dict.fromkeys(name for run in runs for name in run.curves if not name.startswith(_UNCHARTED))
    for metric in metrics:
        group = "eval" if metric == "train/loss" else metric.partition("/")[0]
        sections.setdefault(_SECTIONS.get(group, "Other metrics"), []).append(chart(metric, runs))
    return {title: charts for title, charts in sections.items() if charts}


def _path(points: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in points)


def _typed(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

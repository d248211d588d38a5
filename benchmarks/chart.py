"""Draws the README's chart from the figures that docs/performance.md records.

python benchmarks/chart.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

DOCS = Path(__file__).parents[1] / "docs"
OURS, THEIRS, INK = "#2563eb", "#b6bcc6", "#1f2937"


def recorded() -> dict[str, tuple[tuple[float, float], tuple[float, float]]]:
    """Returns each model's relative speed and its peak memory, each for accel-train and for the tuned `Trainer`."""
    section = (DOCS / "performance.md").read_text("utf-8").split("## Speed and memory")[1].split("\n## ")[0]
    figures = {}
    for row in (line for line in section.splitlines() if line.startswith("| `")):
        _, model, *_, ratios, peaks = row.strip("| ").split(" | ")
        ours, _, tuned = map(float, peaks.split(", "))
        figures[model.split(",")[0]] = (float(ratios.split(", ")[1]), 1.0), (ours, tuned)
    return figures


def draw(axes: Axes, title: str, pairs: list[tuple[float, float]], form: str) -> None:
    for side, (label, colour) in enumerate([("accel-train", OURS), ("Transformers Trainer, tuned", THEIRS)]):
        places = [row + 0.38 * (side - 0.5) for row in range(len(pairs))]
        bars = axes.barh(places, [pair[side] for pair in pairs], 0.36, color=colour, label=label)
        axes.bar_label(bars, fmt=form, padding=3, fontsize=9)
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set(xticks=[], xmargin=0.15)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def chart(path: Path) -> None:
    figures = recorded()
    with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart", "text.color": INK}):
        figure, (speed, memory) = plt.subplots(1, 2, figsize=(8, 2.9), sharey=True, layout="constrained")
        draw(speed, "Training speed (higher is better)", [each for each, _ in figures.values()], "{:.2f}×")
        draw(memory, "Peak memory (lower is better)", [each for _, each in figures.values()], "{:.1f} GiB")
        speed.set_yticks(range(len(figures)), figures)
        speed.invert_yaxis()
        legend = {"loc": "outside lower center", "ncols": 2, "frameon": False}
        figure.legend(*speed.get_legend_handles_labels(), **legend)
        figure.savefig(path, metadata={"Date": None})


if __name__ == "__main__":
    chart(DOCS / "speed.svg")

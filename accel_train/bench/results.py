"""Holds a benchmark's results, and prints them as tables."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Self

from rich.table import Column, Table
from rich.text import Text

from accel_train.bench.job import Lap
from accel_train.console import abbreviated, counted, plain_console, printable


@dataclass(frozen=True)
class Measurement:
    """Holds one worker's speed and memory over all its laps."""

    name: str
    tokens_per_second: float
    slowest_lap: float
    fastest_lap: float
    mfu: float
    peak_memory_mb: float
    data_wait_share: float

    @classmethod
    def of(cls, name: str, laps: Sequence[Lap], peak_tokens_per_second: float) -> Self:
        seconds, tokens, waited, _ = map(sum, zip(*laps, strict=True))
        rates, rate = [lap.tokens / lap.seconds for lap in laps], tokens / seconds
        mfu = rate / peak_tokens_per_second
        return cls(name, rate, min(rates), max(rates), mfu, laps[-1].peak_memory_mb, waited / seconds)


@dataclass
class Result:
    """Holds all that was measured for one recipe. `--json` saves its fields."""

    recipe: str
    model: str
    parameters: int
    batch_size: int
    tokens_per_step: float
    device: str
    precision: str
    processes: int
    timed_steps: int
    versions: dict[str, str]
    peak_flops: float = 0
    """MFU is a share of this: the rate of one large matrix product on one process, in `precision`."""
    rows: list[Measurement] = field(default_factory=list)
    ratios: dict[str, float] = field(default_factory=dict)
    """Each is our rate over that of `script`, `tuned` or `libraries` or, under a launcher, of `one_process`."""
    within_noise: list[str] = field(default_factory=list)
    """The laps of these baselines overlap ours in speed."""
    ablation: list[Measurement] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)

    def compare(self, ours: Measurement, baseline: str, theirs: Measurement) -> None:
        self.ratios[baseline] = ours.tokens_per_second / theirs.tokens_per_second
        if ours.slowest_lap <= theirs.fastest_lap and theirs.slowest_lap <= ours.fastest_lap:
            self.within_noise.append(baseline)

    def lines(self) -> list[dict[str, object]]:
        """Returns each measurement as a flat dict, with what it was measured on."""
        setting = {key: getattr(self, key) for key in ("recipe", "model", "batch_size", "device", "precision")}
        return [setting | asdict(row) for row in [*self.rows, *self.ablation]]

    def show(self) -> None:
        console = plain_console(stderr=False)
        console.print(self.heading(), style="bold")
        console.print(*map(_table, filter(None, [self.rows, self.ablation])), soft_wrap=False)
        console.print(*self.summary(), "", sep="\n")

    def heading(self) -> str:
        processes = f"{self.processes} processes, each on " * (self.processes > 1)
        model = f"{self.recipe}: {self.model}, {abbreviated(self.parameters)} parameters"
        steps = f"{counted(self.timed_steps, 'step')} of {counted(self.batch_size, 'example')}"
        steps += f" and {self.tokens_per_step:,.0f} tokens"
        return printable(f"{model}; {steps}; {processes}{self.device}, in {self.precision}")

    def summary(self) -> list[str]:
        baselines = {"script": "Trainer as scripts run it", "tuned": "the tuned Trainer", "one_process": "one process"}
        baselines["libraries"] = next((row.name for row in self.rows if row.name.startswith("Trainer, with")), "")
        doubts = dict.fromkeys(self.within_noise, ", but their laps overlap: add --laps, or quiet the machine")
        lines = [
            f"{ratio:.2f} times as fast as {baselines[key]}{doubts.get(key, '')}." for key, ratio in self.ratios.items()
        ]
        if "one_process" in self.ratios:
            lines.append(f"That is {self.ratios['one_process'] / self.processes:.0%} of perfect scaling.")
        lines.append(f"MFU is against {self.peak_flops / 1e9:,.0f} GFLOP/s a process, measured on one large product.")
        return [*lines, *(printable(f"{name} failed: {reason}") for name, reason in self.failures.items())]


def _table(rows: Sequence[Measurement]) -> Table:
    headers = ("tokens/s", "laps", "MFU", "memory", "data wait")
    shown = Table("", *(Column(header, justify="right", no_wrap=True) for header in headers), box=None)
    for row in rows:
        shown.add_row(
            Text(row.name),
            f"{row.tokens_per_second:,.0f}",
            f"{row.slowest_lap:,.0f}–{row.fastest_lap:,.0f}",
            f"{row.mfu:.0%}",
            f"{row.peak_memory_mb / 1024:.1f} GiB",
            f"{row.data_wait_share:.2%}",
        )
    return shown

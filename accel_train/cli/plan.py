"""Defines the command that says what a run will need, before the machines are rented."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator
from typing import TYPE_CHECKING

import click
from rich.filesize import decimal

from accel_train.cli.common import command_with_settings, import_transformers, print_json
from accel_train.config.resolving import resolve
from accel_train.console import abbreviated, counted, plain_console, printable, terminal, warn
from accel_train.distributed.cluster import Cluster
from accel_train.distributed.devices import GPUS
from accel_train.errors import UserError
from accel_train.urls import redacted

if TYPE_CHECKING:
    from accel_train.plan.forecast import Forecast
    from accel_train.plan.launches import Launch

_DEVICE = click.Choice([*GPUS, "cpu"], case_sensitive=False)
_COUNT = click.IntRange(1)
_SHARE = click.FloatRange(0, 1, min_open=True)


@command_with_settings
@click.option("--device", type=_DEVICE, default="h100-80gb", show_default=True)
@click.option("--devices", type=_COUNT, default=1, show_default=True, help="How many in all.")
@click.option("--per-node", type=_COUNT, default=8, show_default=True, help="How many of them a node has.")
@click.option("--utilisation", "--utilization", type=_SHARE, default=0.4, show_default=True, help="The MFU to assume.")
@click.option("--json", "as_json", is_flag=True, help="Print only the figures.")
def plan(words: tuple[str, ...], device: str, devices: int, per_node: int, utilisation: float, as_json: bool) -> None:
    """Estimate a run's memory, hours and disk on other devices."""
    if devices > per_node and devices % per_node:
        raise UserError(f"--devices {devices} do not fill nodes of {per_node}. Say how many a node has: --per-node N.")
    request, cluster = resolve(words), Cluster(devices, per_node)
    import_transformers()
    from accel_train.plan.forecast import fills_no_batch, forecast, sampled_corpus
    from accel_train.plan.plan import make_plan
    from accel_train.plan.summary import describe_plan

    planned, page = make_plan(request.settings, sampled_corpus(request.settings)), plain_console(stderr=False)
    if not planned.corpus.unchosen():  # its counts and warnings would be those of the sample
        describe_plan(planned, request, terminal if as_json else page)
    found = forecast(planned, cluster, GPUS.get(device), utilisation)
    if (least := min(each.batch_size for each in planned.sampler.spans)) < devices:
        warn(f"A step of {counted(least, 'example')} leaves some of {devices:,} devices idle. Raise train.batch_size.")
    command = found.choice and _command(found.choice, cluster, words)
    if as_json:
        backends = {name: each._asdict() for name, each in found.backends.items()}
        print_json(vars(found) | {"backends": backends, "disk": found.disk._asdict(), "command": command})
        return
    machines = f"{devices:,} × {device} in {counted(cluster.nodes, 'node')}"
    page.print(f"\nOn {machines}, in {found.precision}. These are estimates.")
    if found.share_read < 1:
        page.print(f"They go by the {100 * found.share_read:.2g}% of the training data that was read.")
    elif fills_no_batch(planned):
        page.print("The data fills no batch, so it is taken for a sample of a corpus that does.")
    for line in [*_totals(found), "", *_table(found), "", *_advice(command, cluster)]:
        page.print(printable(line))


def _totals(found: Forecast) -> Iterator[str]:
    disk, rate = found.disk, f"{found.utilisation:.0%} of each device's {found.device_tflops:,.4g} TFLOP/s"
    time = f"{found.hours:,.1f} hours" if found.hours >= 1 else counted(math.ceil(60 * found.hours), "minute")
    checkpoints = f"{counted(disk.checkpoints, 'checkpoint')} of {_size(disk.checkpoint_gib)}"
    steps = counted(found.steps, "step")
    yield f"  work        {abbreviated(found.parameters)} parameters, on {abbreviated(found.tokens)} tokens in {steps}"
    yield f"  time        {time} at {rate}, which is an assumption (--utilisation)"
    yield f"  disk        {_size(disk.cache_gib)} of cache, up to {checkpoints}, and a model of {_size(disk.model_gib)}"


def _table(found: Forecast) -> Iterator[str]:
    row = "  {:<15}{:>12}{:>18}{:>16}{:>16}  {}".format
    yield row(
        "config", f"GiB of {found.device_gib:.3g}", "passes × tokens", "sent a step", "between nodes", ""
    ).rstrip()
    for name, each in found.backends.items():
        passes = f"{each.micro_batches:,} × {each.micro_batch_tokens:,}"
        yield row(name, f"{each.gib:,.1f}", passes, _size(each.sent_gib), _size(each.between_nodes_gib), _verdict(each))
    yield "A config fits if it leaves a fifth of the memory for the libraries and for fragmentation."
    if not all(each.traced for each in found.backends.values()):
        yield "This model's memory cannot be traced, so its activations are a cautious guess."


def _verdict(launch: Launch) -> str:
    if launch.refusal or not launch.fits:
        return launch.refusal or "does not fit"
    return f"fits, with {launch.host_gib:,.0f} GiB of each node's own memory" if launch.host_gib else "fits"


def _advice(command: str | None, cluster: Cluster) -> Iterator[str]:
    if command is None:
        yield "Nothing fits. Try more devices, train.gradient_checkpointing=true, a lower data.max_length, or LoRA."
        return
    where = ", on each node with its number in NODE and the first node's address in HOST" * (cluster.nodes > 1)
    yield f"To launch the config that fits and sends least{where}:"
    yield f"  {command}"


def _command(config: str, cluster: Cluster, words: tuple[str, ...]) -> str:
    config = "single" if config == "ddp" and cluster.devices == 1 else config
    flags = f"--config_file $(accel-train launch-config {config}) --num_processes {cluster.devices}"
    if cluster.nodes > 1:
        flags += f' --num_machines {cluster.nodes} --machine_rank "$NODE" --main_process_ip "$HOST"'
    return f"accelerate launch {flags} -m accel_train {shlex.join(map(redacted, words))}"


def _size(gib: float) -> str:
    return decimal(round(gib * 2**30))


COMMANDS = [plan]

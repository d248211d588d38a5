"""Estimates what a planned run will take on devices that are not at hand: hours, memory, traffic and disk."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from accel_train.config.settings import Settings
from accel_train.console import track
from accel_train.data.corpus import SPLITS, Corpus, Split, find_corpus
from accel_train.data.file_choice import CHARACTERS_A_TOKEN, Budget, is_running_text, total_bytes
from accel_train.data.hashing import sample
from accel_train.data.sampler import StageSpan
from accel_train.distributed.cluster import Cluster
from accel_train.distributed.devices import GPU
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.parallelize import backends
from accel_train.kernels.matmul import peak_flops
from accel_train.optim.schedules import Schedule
from accel_train.plan.launches import GIB, Launch, LaunchPlanner, Machines
from accel_train.plan.memory import checkpoint_bytes
from accel_train.plan.plan import Plan
from accel_train.registry import TASKS

_STEPS_SAMPLED, _EXAMPLES_A_STEP = 8, 64
_TOKENS_SAMPLED = 2e7


class Disk(NamedTuple):
    """The cache and the run's folder hold at most these."""

    cache_gib: float
    checkpoints: int
    checkpoint_gib: float
    model_gib: float


@dataclass(frozen=True)
class Forecast:
    """`plan --json` prints its fields."""

    parameters: int
    tokens: int
    steps: int
    share_read: float
    """This much of the training files' bytes was read. The rest is taken to be like it."""
    precision: str
    device_gib: float
    device_tflops: float
    utilisation: float
    hours: float
    backends: dict[str, Launch]
    """They go by the name of their config. Each is that of the stage that needs most."""
    choice: str | None
    disk: Disk


class _Work(NamedTuple):
    """A stage's steps train on so many examples, which have these tokens and FLOPs on average."""

    steps: int
    examples: int
    tokens: float
    flops: float


def sampled_corpus(settings: Settings) -> Corpus:
    """Returns the run's data, with only a few files of a large source. Their shards will serve the run too."""
    weights = max((settings.in_stage(each).data.weights for each in settings.active_stages.values()), key=len)
    shares = [each / sum(weights) for each in weights] or None
    budget = Budget(min(_TOKENS_SAMPLED, settings.train.tokens or math.inf), shares, settings.seed)
    can_sample = is_running_text(TASKS[settings.task.name].schema)  # labels need them all
    return find_corpus(settings, budget if can_sample and not settings.data.max_records else None)


def forecast(plan: Plan, cluster: Cluster, gpu: GPU | None, utilisation: float) -> Forecast:
    """With no `gpu`, it is for processes that share a CPU like this one."""
    settings, config = plan.settings, plan.spec.config
    if gpu:
        hardware = Hardware.imagine(torch.device("cuda"), settings, config, has_bf16=gpu.from_ampere)
        rate = gpu.flops(hardware.precision)
    else:
        hardware = Hardware.choose(torch.device("cpu"), settings, config)
        rate = peak_flops(hardware.device, hardware.dtype) / cluster.node.devices
    machines = Machines(cluster, gpu, hardware)

    work = {number: _work(plan, number) for number, span in enumerate(plan.sampler.spans) if span.steps}
    hours = sum(each.examples * each.flops for each in work.values()) / (cluster.devices * rate * utilisation) / 3600
    planners = [LaunchPlanner(plan, plan.stages[number], machines, each.tokens) for number, each in work.items()]
    launches = {
        name: max((each.launch(backend) for each in planners), key=lambda each: (not each.fits, each.gib))
        for name, backend in track(backends().items(), "Tracing the memory of each config")
        if gpu or backend.shares(cluster).weights  # a CPU has nowhere to offload to
    }
    steps = sum(each.steps for each in work.values())
    return Forecast(
        parameters=plan.spec.costs.parameters,
        tokens=plan.sampler.tokens or round(sum(each.examples * each.tokens for each in work.values())),
        steps=steps,
        share_read=_share_read(plan.corpus),
        precision=hardware.precision,
        device_gib=machines.gib,
        device_tflops=rate / 1e12,
        utilisation=utilisation,
        hours=hours,
        backends=launches,
        choice=_choice(launches),
        disk=_disk(plan, steps, hours),
    )


def fills_no_batch(plan: Plan) -> bool:
    """Tells whether the data is too small for one of `train.steps` batches, and so must stand for a larger corpus."""
    return plan.settings.train.steps is not None and any(each.size < each.batch_size for each in plan.sampler.spans)


def _share_read(corpus: Corpus) -> float:
    read = sum(total_bytes(each.files) for each in corpus.sources("train"))
    unread = sum(total_bytes(whole.files) - total_bytes(chosen.files) for chosen, whole in corpus.unchosen())
    return 1 - unread / (read + unread) if unread else 1.0


def _extent(plan: Plan, span: StageSpan) -> tuple[int, int]:
    """Returns a stage's steps and examples, as they will be on the whole corpus."""
    train, share, examples = plan.settings.train, _share_read(plan.corpus), span.end - span.start
    if share == 1 and not fills_no_batch(plan):
        return span.steps, examples
    if train.steps is not None:
        return span.steps, span.steps * span.batch_size
    examples = examples if train.tokens else round(examples / share)
    return math.ceil(examples / span.batch_size), examples


def _work(plan: Plan, stage: int) -> _Work:
    sampler, dataset, span = plan.sampler, plan.stages[stage].train, plan.sampler.spans[stage]
    before = sampler.stage_ends[stage] - span.steps
    steps = [next(sampler.steps(before + each)) for each in sample(span.steps, _STEPS_SAMPLED, 0).tolist()]
    drawn = [each.indices[:_EXAMPLES_A_STEP] for each in steps]
    batches = [dataset.collate(indices, step.key) for indices, step in zip(drawn, steps, strict=True)]
    # A forward pass is a third of the arithmetic. A reference makes one for each example, and a teacher in every epoch.
    flops = sum(map(plan.spec.costs.flops, batches)) * (1 + dataset.task.needs_reference() / max(1, sampler.epochs) / 3)
    flops += sum(map(plan.teacher.model.costs.flops, batches)) / 3 if plan.teacher else 0
    count = sum(map(len, drawn))
    return _Work(*_extent(plan, span), sum(each.token_count for each in batches) / count, flops / count)


def _choice(launches: dict[str, Launch]) -> str | None:
    """Returns the config that fits and sends least, above all between nodes. Offloading comes last."""
    costs = {
        name: (each.host_gib, each.between_nodes_gib, each.sent_gib) for name, each in launches.items() if each.fits
    }
    return min(costs, key=costs.__getitem__, default=None)


def _disk(plan: Plan, steps: int, hours: float) -> Disk:
    settings, costs, sampler, kept = plan.settings, plan.spec.costs, plan.sampler, plan.settings.checkpoint
    assert isinstance(settings.schedule, Schedule)
    milestones = len(sampler.spans) + bool(settings.schedule.cooldown_steps(steps))
    epochs = settings.train.epochs or sampler.epochs * _share_read(plan.corpus)
    by_steps = epochs if kept.every == "epoch" else kept.every and steps / kept.every
    held = int(max(by_steps, 60 * hours / (kept.minutes or math.inf))) + milestones
    if kept.keep is not None:  # the last milestone's place is until then that of the one being written
        held = min(held, kept.keep + milestones + bool(kept.best)) if kept.keep else 1 + bool(kept.best)
    return Disk(_cache_bytes(plan) / GIB, held, checkpoint_bytes(plan.spec, settings) / GIB, 4 * costs.parameters / GIB)


def _cache_bytes(plan: Plan) -> float:
    def size(splits: Sequence[Split]) -> int:
        datasets = (each for each in plan.datasets() if each.split in splits)
        folders = {folder.resolve() for each in datasets for folder in each.cache.stored_in}
        sides = (side for split in splits for source in plan.corpus.sources(split) for side in source.sides)
        copies = sum(side.size or 0 for side in sides if not side.is_local)
        return copies + sum(file.stat().st_size for folder in folders for file in folder.iterdir())

    corpus, growth = plan.corpus, 1 / _share_read(plan.corpus)
    if growth > 1 and (budget := Budget.of(plan.settings, corpus.schema)):
        growth = min(growth, max(1, CHARACTERS_A_TOKEN * budget.tokens / max(1, corpus.stats("train").characters)))
    return growth * size(SPLITS[:1]) + size(SPLITS[1:])

"""Estimates what each launch config would hold and send in one stage of a run, on devices that are not at hand."""

import math
from typing import NamedTuple

import numpy as np
import torch

from accel_train.distributed.backend import Backend
from accel_train.distributed.cluster import Cluster, Payload
from accel_train.distributed.devices import GPU
from accel_train.distributed.hardware import Hardware, ShardFractions, host_memory
from accel_train.errors import UserError
from accel_train.kernels.attention import suits_flash
from accel_train.kernels.checks import Workload
from accel_train.kernels.cross_entropy import workspace_bytes
from accel_train.kernels.switches import Kernels, using_kernels
from accel_train.models.fast_path import choose_network
from accel_train.plan.memory import USABLE, estimated_bytes, most_tokens
from accel_train.plan.plan import Plan, PreparedStage
from accel_train.plan.tracing import Tracer, most_that_fit

GIB = 2**30
_CPU = torch.device("cpu")


class Machines(NamedTuple):
    """They have one kind of GPU or, with none, are processes on a CPU like this one."""

    cluster: Cluster
    gpu: GPU | None
    hardware: Hardware

    @property
    def gib(self) -> float:
        """Returns each device's memory."""
        return self.gpu.gib if self.gpu else host_memory().total / self.cluster.node.devices / GIB


class Launch(NamedTuple):
    """This is what one config needs of each device."""

    fits: bool
    gib: float
    micro_batch_tokens: int
    micro_batches: int
    sent_gib: float
    """Each device sends this much in a step."""
    between_nodes_gib: float
    """This much leaves each node in a step."""
    host_gib: float
    """Each node keeps this much in its own memory, in place of its devices'."""
    traced: bool
    """Otherwise the activations are a cautious guess from the model's shapes."""
    refusal: str | None


class LaunchPlanner:
    """Sizes the micro-batches as the run would, from traces on a CPU that take the GPU's kernels."""

    def __init__(self, plan: Plan, stage: PreparedStage, machines: Machines, mean_tokens: float) -> None:
        """An example has `mean_tokens`."""
        self._plan, self._stage, self._machines, self._mean_tokens = plan, stage, machines, mean_tokens
        spec, train, hardware = plan.spec, stage.settings.train, machines.hardware
        model = spec.build()
        self._network = network = choose_network(model, spec.kind, train.fast_path)(
            model, fused=train.fast_path is not False
        )
        keeps_halves = hardware.is_half and not network.pads
        if machines.gpu and keeps_halves and hardware.precision == "bf16":
            network.cast_stream(hardware.dtype)
        on_cpu = Hardware(_CPU, hardware.precision)
        self._tracer = Tracer(spec, network, on_cpu, train.gradient_checkpointing, keeps_halves)
        self._longest, self._length = stage.train.longest()
        self._peaks: dict[int, int] = {}
        self._traces = True

    def launch(self, backend: type[Backend]) -> Launch:
        (cluster, _, hardware), costs, teacher = self._machines, self._plan.spec.costs, self._plan.teacher
        itemsize, shares = hardware.dtype.itemsize, backend.shares(cluster)
        state = self._estimate(shares)[0] + backend.buffers(cluster, costs, itemsize)
        state += (2 if hardware.precision == "bf16" else 4) * teacher.model.costs.parameters if teacher else 0
        room = int(USABLE * self._machines.gib * GIB) - state
        copies, passes = self._micro_batches(room)
        activations, refusal = self._peak(copies), self._refusal(backend)
        traffic = backend.traffic(cluster, Payload(itemsize * costs.parameters, 4 * costs.trained, passes))
        on_host = 0 if shares.weights else self._estimate(ShardFractions())[0] / cluster.nodes
        return Launch(
            fits=activations <= room and not refusal,
            gib=(state + activations) / GIB,
            micro_batch_tokens=copies * self._length,
            micro_batches=passes,
            sent_gib=traffic.per_device / GIB,
            between_nodes_gib=traffic.between_nodes / GIB,
            host_gib=on_host / GIB,
            traced=self._traces,
            refusal=refusal,
        )

    def _micro_batches(self, room: int) -> tuple[int, int]:
        """Returns how many of the longest examples one is as large as, and how many a device runs in a step."""
        train, length = self._stage.settings.train, self._length
        examples = math.ceil(train.batch_size / self._machines.cluster.devices)
        if train.micro_batch_size != "auto":
            return min(train.micro_batch_size, examples), math.ceil(examples / train.micro_batch_size)
        in_step = examples if self._network.pads else math.ceil(round(examples * self._mean_tokens) / length)
        most = max(1, min(in_step, most_tokens(self._machines.hardware) // length))
        copies = max(1, int(most_that_fit(self._peak, room, most)))
        return copies, math.ceil(in_step / copies)

    def _peak(self, copies: int) -> int:
        if copies not in self._peaks and self._traces:
            try:
                self._peaks[copies] = self._trace(copies)
            except Exception:  # a forward pass that reads values cannot run without them
                self._traces = False
        return self._peaks.get(copies) or 2 * copies * self._length * self._estimate(ShardFractions())[1]

    def _trace(self, copies: int) -> int:
        (_, gpu, hardware), spec, dataset = self._machines, self._plan.spec, self._stage.train
        batch, work = dataset.collate(np.full(copies, self._longest), 0), Workload.of(spec.config, _CPU, hardware.dtype)
        if gpu is None:
            return self._tracer.peak(dataset.task, batch)
        flash = gpu.from_ampere and suits_flash(work.dtype, work.head_size)
        with using_kernels(_CPU, Kernels(flash_attention=flash, padded_attention=work.has_bias)):
            peak = self._tracer.peak(dataset.task, batch)
        with using_kernels(_CPU, Kernels(fused_loss=True)):  # it takes larger chunks, and cannot be traced here
            return peak + workspace_bytes(len(batch.rows), spec.costs.vocabulary, 0, _CPU) // 2

    def _estimate(self, shares: ShardFractions) -> tuple[int, int]:
        spec, hardware = self._plan.spec, self._machines.hardware
        return estimated_bytes(spec, self._stage.settings, hardware, shares, padded=self._network.pads)

    def _refusal(self, backend: type[Backend]) -> str | None:
        try:
            backend.check_optimizer(self._plan.settings)
        except UserError:
            return f"it does not take optimizer.name={self._plan.settings.optimizer.name}"
        return None

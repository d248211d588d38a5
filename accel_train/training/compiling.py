"""Decides whether a run's blocks go through `torch.compile`, and how."""

from dataclasses import dataclass
from typing import Any

import torch

from accel_train.console import say, warn
from accel_train.distributed import launcher
from accel_train.distributed.backend import Backend
from accel_train.errors import UserError
from accel_train.models.networks.base import Forward, Network
from accel_train.plan.plan import Plan

_FLOPS_THAT_REPAY = 2e17
"""On one GPU this is some ten minutes of an H100, and more of any other. Compiling takes about one."""
_MOST_VARIANTS = 32
"""A block is compiled for its first sizes, and once more as each turns out to vary. T5 has four kinds of block."""


def compile_if_wanted(plan: Plan, backend: Backend) -> None:
    setting, options = plan.settings.train.compile, launcher.compile_options()
    if setting is False or (setting == "auto" and "backend" not in options and not _repays(plan, backend)):
        return
    say("Each layer is compiled, so the first steps are slow.")
    if plan.settings.train.gradient_checkpointing:
        say("With gradient checkpointing, that holds only for layers that use the flash kernel.")
    backend.network.compile_blocks(_Compiler(backend.network, options, required=setting is True))


def _repays(plan: Plan, backend: Backend) -> bool:
    """Judges by the whole run's arithmetic rather than by a clock, so that a resumed run decides the same."""
    if backend.hardware.device.type != "cuda" or backend.shards_weights:
        return False
    step = next(plan.sampler.steps())
    flops = plan.spec.costs.flops(plan.stages[step.stage].train.collate(step.indices, step.key))
    return flops * plan.sampler.total_steps > _FLOPS_THAT_REPAY * backend.world.size


@dataclass
class _Compiler:
    """Compiles a block's forward pass for training, and falls back to the plain one if that fails."""

    network: Network
    options: dict[str, Any]
    required: bool
    warned: bool = False

    def __call__(self, plain: Forward) -> Forward:
        from torch._dynamo import config as dynamo
        from torch._dynamo.exc import TorchDynamoException
        from torch._functorch import config as autograd

        dynamo.recompile_limit = max(dynamo.recompile_limit, _MOST_VARIANTS)
        autograd.force_non_lazy_backward_lowering = True  # so that whatever fails does so here, before backward
        training = torch.compile(plain, **self.options)

        def forward(*arguments: Any, **options: Any) -> Any:
            nonlocal training
            if not self.network.training:  # validation is too short to repay variants of its own
                return plain(*arguments, **options)
            try:
                return training(*arguments, **options)
            except TorchDynamoException as error:
                self._give_up(error)
                training = plain
                return plain(*arguments, **options)

        return forward

    def _give_up(self, error: Exception) -> None:
        reason = " ".join(str(error).partition("\n\n")[0].split()).rstrip(".")[:300]
        if self.required:
            raise UserError(f"train.compile=true, but compiling failed: {reason}. Add train.compile=false.") from error
        if not self.warned:
            warn(f"Compiling failed: {reason}. The run goes on without it.")
        self.warned = True

"""This is the training step, for every objective and on every backend. Nothing else accumulates gradients.

Most losses are sums over examples, so the micro-batches' gradients add up to the step's. A contrastive loss and a
router's are not, and taking them for each micro-batch would let the hardware change the result. So they are taken once,
on features of the whole step, and each micro-batch then passes the gradient of its own features back through the
network (GradCache, Gao et al. 2021).
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from accel_train.distributed.backend import Backend
from accel_train.models.networks.base import Inputs
from accel_train.training.objective import Features, Objective, Sums, add_up, join_features, summable


class MicroBatch(NamedTuple):
    """This is one forward pass's worth of a step."""

    inputs: Inputs
    seed: int
    """It seeds dropout, so that a second pass and a resumed run repeat it."""
    is_filler: bool
    """A filler counts for nothing. It only keeps a rank that is short of examples in step with the others."""


def train_step(
    backend: Backend,
    objective: Objective,
    batches: Sequence[MicroBatch],
    divisor: float,
    lr: float,
    loss_scale: float | None = None,
) -> tuple[Sums, Tensor]:
    """Updates the weights once. Returns this rank's part of the step's sums, and the gradient's norm."""

    def forward(batch: MicroBatch) -> tuple[Tensor, Sums, Features]:
        torch.manual_seed(batch.seed)
        return backend.forward(objective.forward, batch.inputs)

    def differentiate(features: list[Features]) -> list[Features]:
        counted = [_leaves(each) for each, batch in zip(features, batches, strict=True) if not batch.is_filler]
        if whole := gather_features(backend, counted):
            with torch.set_grad_enabled(bool(counted)):  # a rank with only a filler has no part in it
                loss, sums = objective.step_loss(whole, divisor)
            reported.extend([sums] if backend.world.is_main else [])  # every rank has the same
            if counted:
                loss.backward()
        gradients = iter({name: leaf.grad for name, leaf in each.items() if leaf.grad is not None} for each in counted)
        return [{} if batch.is_filler else next(gradients) for batch in batches]

    reported: list[Sums] = [{"loss": summable(torch.zeros((), device=backend.hardware.device))}]
    gradients: list[Features] = [{}] * len(batches)
    if objective.spans_step and len(batches) > 1:
        with torch.no_grad():
            first_pass = [forward(batch)[2] for batch in batches]
        gradients = differentiate(first_pass)

    for number, batch in enumerate(batches):
        with backend.accumulating(last=number == len(batches) - 1):
            loss, sums, features = forward(batch)
            if objective.spans_step and len(batches) == 1:  # its own pass then serves as the first
                gradients = differentiate([features])
            for name, feature in features.items():  # each takes part, so that all ranks run the same backward pass
                loss = loss + (feature * gradients[number].get(name, 0)).sum()
            backend.backward(loss, 0.0 if batch.is_filler else 1 / divisor, loss_scale)
        if not batch.is_filler:
            reported.append(sums)
    return add_up(reported), backend.step(lr, loss_scale)


def gather_features(backend: Backend, own: Sequence[Features]) -> Features:
    """Joins the features of every rank's micro-batches. This rank's keep their place in autograd's graph."""
    world, device = backend.world, backend.hardware.device
    sent = [{name: value.detach().cpu() for name, value in each.items()} for each in own] if world.size > 1 else []
    ranks = [own if rank == world.rank else theirs for rank, theirs in enumerate(world.gather(sent))]
    return join_features([{name: each[name].to(device) for name in each} for theirs in ranks for each in theirs])


def _leaves(features: Features) -> Features:
    """Returns them cut off from the network, and ready for gradients of their own."""
    return {name: each.detach().requires_grad_(each.is_floating_point()) for name, each in features.items()}

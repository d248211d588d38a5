"""An objective is what a step minimises. It also holds a task to its side of that, since a plugin may slip."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from accel_train.errors import UserError
from accel_train.kernels.layout import widest_float
from accel_train.models.networks.base import Inputs, Network
from accel_train.models.router_loss import RouterLoss
from accel_train.tasks.base import Task, overrides

Sums = dict[str, Tensor]
"""The "loss" and the task's counts add up over micro-batches and ranks, and are then divided by the step's divisor."""
Features = dict[str, Tensor]
"""A loss on the whole step reads these. Those of its micro-batches are joined along their first axis."""

ROUTER_LOSS = "router_loss"


@dataclass(frozen=True)
class Objective:
    """It is the task's loss plus, for a mixture of experts, its router's."""

    task: Task
    router_loss: RouterLoss | None = None

    @property
    def spans_step(self) -> bool:
        return self.router_loss is not None or overrides(self.task, "step_loss")

    def forward(self, network: Network, inputs: Inputs) -> tuple[Tensor, Sums, Features]:
        """Returns one micro-batch's own loss, what it reports, and its features."""
        with ExitStack() as hooks:
            routing = hooks.enter_context(self.router_loss.recording(network.model)) if self.router_loss else []
            if overrides(self.task, "step_loss"):
                features, loss = _checked_features(self.task.first_pass(network, inputs)), inputs.weights.new_zeros(())
                sums = {"loss": summable(loss)}
            else:
                features, (loss, sums) = {}, checked_loss("loss", self.task.loss(network, inputs))
        return loss, sums, features | ({ROUTER_LOSS: routing[0]} if routing else {})

    def step_loss(self, features: Features, divisor: float) -> tuple[Tensor, Sums]:
        """Returns the loss on the whole step's features, as a sum like any other, and what it reports."""
        own = {name: each for name, each in features.items() if name != ROUTER_LOSS}
        loss, sums = checked_loss("step_loss", self.task.step_loss(own)) if own else (torch.zeros(()), {})
        if self.router_loss is None:
            return loss, sums
        balance = divisor * self.router_loss(features[ROUTER_LOSS])
        return loss + self.router_loss.coefficient * balance, sums | {ROUTER_LOSS: summable(balance)}


def join_features(parts: Sequence[Features]) -> Features:
    if len(forms := {str({name: tuple(each[name].shape[1:]) for name in sorted(each)}) for each in parts}) > 1:
        raise UserError(
            f"The task's first_pass gave features of the shapes {' and '.join(sorted(forms)[:2])} after their first "
            "axis, which cannot be joined. Give each micro-batch the same names and widths."
        )
    return {name: torch.cat([each[name] for each in parts]) for name in (parts[0] if parts else ())}


def summable(value: Any) -> Tensor:
    tensor = torch.as_tensor(value).detach()
    return tensor.to(widest_float(tensor.device))


def add_up(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Adds the values that have one name. A part may lack some."""
    totals: dict[str, Any] = {}
    for name, value in (item for part in parts for item in part.items()):
        if name in totals and np.shape(totals[name]) != np.shape(value):
            raise UserError(f"The task's count {name!r} has another shape in each batch. Sum it over the examples.")
        totals[name] = totals[name] + value if name in totals else value
    return totals


def checked_loss(method: str, result: Any) -> tuple[Tensor, Sums]:
    match result:
        case (Tensor() as loss, Mapping() as counts) if loss.numel() == 1:
            if torch.is_grad_enabled() and not loss.requires_grad:
                raise UserError(f"The task's {method} has no gradient. Do not detach it, or take it through NumPy.")
            reported = {**counts, "loss": loss.sum()}  # which has no axis, and is no view for FSDP2 to warn of
            return reported["loss"], {name: summable(each) for name, each in reported.items()}
    raise UserError(
        f"The task's {method} has to return a tensor of one number and a dict of counts: `loss.sum(), {{}}`."
    )


def _checked_features(result: Any) -> Features:
    if (
        isinstance(result, Mapping)
        and result
        and all(isinstance(each, Tensor) and each.ndim for each in result.values())
    ):
        # They are copied, since FSDP2 warns of any view that it has to hang a hook on.
        return {name: each.float().clone() if each.is_floating_point() else each for name, each in result.items()}
    raise UserError("The task's first_pass has to return a dict of tensors, each with at least one axis.")

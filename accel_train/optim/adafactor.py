"""Implements Adafactor (Shazeer and Stern 2018) as Transformers does; `torch.optim.Adafactor` is another algorithm."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import implicit_replication
from torch.linalg import vector_norm
from torch.optim.optimizer import ParamsT

from accel_train.optim.batched import BatchedOptimizer, stack_size


class Adafactor(BatchedOptimizer):
    """Stacks tensors of one shape so that they share kernels. It needs fp32 or wider, and overwrites the gradients.

    The options are Transformers', except that `lr` multiplies the rate that `relative_step` chooses. Under FSDP2 the
    weights and the momentum stay in shards. The averages of rows and columns are small, and whole on every rank.
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float,
        eps: tuple[float, float],
        clip_threshold: float,
        decay_rate: float,
        beta1: float | None,
        weight_decay: float,
        scale_parameter: bool,
        relative_step: bool,
        warmup_init: bool,
    ) -> None:
        options = {
            "lr": lr,
            "eps": eps,
            "clip_threshold": clip_threshold,
            "decay_rate": decay_rate,
            "beta1": beta1,
            "weight_decay": weight_decay,
            "scale_parameter": scale_parameter,
            "relative_step": relative_step,
            "warmup_init": warmup_init,
        }
        super().__init__(params, options)

    def initial_state(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        shapes: dict[str, tuple[int, ...]]
        if parameter.ndim > 1:
            *leading, rows, columns = parameter.shape
            shapes = {"exp_avg_sq_row": (*leading, rows), "exp_avg_sq_col": (*leading, columns)}
        else:
            shapes = {"exp_avg_sq": parameter.shape}
        averages = {
            key: torch.zeros(shape, dtype=parameter.dtype, device=parameter.device) for key, shape in shapes.items()
        }
        return averages | ({"exp_avg": torch.zeros_like(parameter)} if group["beta1"] else {})

    @implicit_replication()
    def update(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any], step: int) -> None:
        count = stack_size(parameters[0])
        for start in range(0, len(parameters), count):
            part = slice(start, start + count)
            stack = torch.stack(gradients[part]) if count > 1 else gradients[start].contiguous()[None]
            self._update_stack(parameters[part], stack, group, step)

    def _update_stack(self, parameters: list[Tensor], stack: Tensor, group: dict[str, Any], step: int) -> None:
        """Updates the parameters from `stack` [tensors, *shape], their gradients, which it turns into the update."""
        count, root_size = len(parameters), math.sqrt(parameters[0].numel())

        def average(key: str, squares: Tensor) -> Tensor:
            """Moves that state toward `squares`, and returns it stacked."""
            states = self.states(parameters, key)
            averages = torch.stack(states).lerp_(_whole(squares).add_(group["eps"][0]), step ** group["decay_rate"])
            torch._foreach_copy_(states, averages.unbind())
            return averages

        # The update is stack * row_scale. That product waits for the clipping and the rate, so that one pass does all.
        if parameters[0].ndim > 1:
            rows = average("exp_avg_sq_row", _mean_square(stack, dim=-1))  # [tensors, ..., rows]
            columns = average("exp_avg_sq_col", _mean_square(stack, dim=-2))  # [tensors, ..., columns]
            by_row = stack.mul_(columns.rsqrt_().unsqueeze(-2))
            row_scale = (rows / rows.mean(-1, keepdim=True)).rsqrt_()
        else:  # each element is a row
            by_row, row_scale = stack.unsqueeze(-1), average("exp_avg_sq", stack.square()).rsqrt_()
        norms = _whole(vector_norm(by_row, dim=-1)) * row_scale
        rms = vector_norm(norms.view(count, -1), dim=1, keepdim=True) / root_size  # [tensors, 1]

        rate = group["lr"]
        if group["relative_step"]:
            rate *= min(1e-6 * step if group["warmup_init"] else 1e-2, step**-0.5)
        rates = torch.full_like(rms, rate)  # [tensors, 1]
        if group["scale_parameter"]:
            rates *= (_norms(parameters)[:, None] / root_size).clamp_(min=group["eps"][1])
        row_scale.view(count, -1).mul_(rates / (rms / group["clip_threshold"]).clamp_(min=1))
        by_row *= row_scale.unsqueeze(-1)

        updates = list(stack.unbind())
        if group["beta1"]:
            momenta = self.states(parameters, "exp_avg")
            torch._foreach_lerp_(momenta, updates, 1 - group["beta1"])
            updates = momenta
        if group["weight_decay"] and group["scale_parameter"]:
            torch._foreach_addcmul_(parameters, parameters, rates.view(count).unbind(), value=-group["weight_decay"])
        elif group["weight_decay"]:
            torch._foreach_add_(parameters, parameters, alpha=-group["weight_decay"] * rate)
        torch._foreach_sub_(parameters, updates)


def _whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _norms(tensors: list[Tensor]) -> Tensor:
    return torch.stack([_whole(each) for each in torch._foreach_norm(tensors)])


def _mean_square(stack: Tensor, dim: int) -> Tensor:
    if stack.is_cpu and dim != -1 and not isinstance(stack, DTensor):  # a norm down the columns takes ten times as long
        rows = stack_size(stack.select(dim, 0))
        return torch.stack([part.square().sum(dim) for part in stack.split(rows, dim)]).sum(0) / stack.shape[dim]
    return _whole(vector_norm(stack, dim=dim)).square_().div_(stack.shape[dim])

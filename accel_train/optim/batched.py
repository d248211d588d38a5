"""Does the bookkeeping for optimizers that update many tensors with each kernel."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_CPU_STACK, _GPU_STACK = 2**20, 2**26
"""A stack has at most so many elements. On a CPU it should stay in the cache, and on a GPU repay its launches."""


class BatchedOptimizer(torch.optim.Optimizer):
    """Creates state, counts steps, and hands `update` the parameters that can be updated together."""

    def initial_state(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        raise NotImplementedError

    def update(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any], step: int) -> None:
        """Takes step `step` (from 1) for parameters of one shape, type and device."""
        raise NotImplementedError

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            alike = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self.state[parameter]
                if not state:
                    # The count stays on the host, where reading it does not wait for the device.
                    state.update(self.initial_state(parameter, group), step=torch.zeros((), device="cpu"))
                state["step"] += 1
                alike[int(state["step"]), parameter.shape, parameter.dtype, parameter.device].append(parameter)
            for (step, *_), parameters in alike.items():
                self.update(parameters, [parameter.grad for parameter in parameters], group, step)
        return loss

    def states(self, parameters: list[Tensor], key: str) -> list[Tensor]:
        return [self.state[parameter][key] for parameter in parameters]


def stack_size(like: Tensor) -> int:
    """Returns how many tensors like this one are stacked at a time."""
    return max(1, (_CPU_STACK if like.device.type == "cpu" else _GPU_STACK) // like.numel())

"""Implements the Adam of OpenAI GPT (Radford et al. 2018)."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from accel_train.optim.batched import BatchedOptimizer


class OpenAIAdam(BatchedOptimizer):
    """This Adam differs from AdamW in three ways.

    Each gradient is clipped on its own, in place. The update is lr·√(1−β₂ᵗ)/(1−β₁ᵗ) · m/(√v+ε), so ε comes before
    the bias correction. Weight decay follows the update.
    """

    def __init__(
        self,
        params: ParamsT,
        *,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        weight_decay: float,
        max_grad_norm: float,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "max_grad_norm": max_grad_norm}
        super().__init__(params, options)

    def initial_state(self, parameter: Tensor, group: dict[str, Any]) -> dict[str, Tensor]:
        return {"exp_avg": torch.zeros_like(parameter), "exp_avg_sq": torch.zeros_like(parameter)}

    def update(self, parameters: list[Tensor], gradients: list[Tensor], group: dict[str, Any], step: int) -> None:
        if limit := group["max_grad_norm"]:
            norms = torch.stack(torch._foreach_norm(gradients))  # [tensors]
            torch._foreach_mul_(gradients, (limit / (norms + 1e-6)).clamp_(max=1).unbind())
        beta1, beta2 = group["betas"]
        steps_taken = torch.full([len(parameters)], step - 1, dtype=torch.float32, device=parameters[0].device)
        adam(
            parameters,
            gradients,
            exp_avgs=self.states(parameters, "exp_avg"),
            exp_avg_sqs=self.states(parameters, "exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=list(steps_taken),
            lr=group["lr"],
            beta1=beta1,
            beta2=beta2,
            eps=group["eps"] / math.sqrt(1 - beta2**step),  # which makes PyTorch's update the one above
            weight_decay=0.0,
            amsgrad=False,
            maximize=False,
            fused=True,
        )
        if group["weight_decay"]:
            # 1 - lr * decay is too near 1 to be held in a float32 factor.
            torch._foreach_add_(parameters, parameters, alpha=-group["lr"] * group["weight_decay"])

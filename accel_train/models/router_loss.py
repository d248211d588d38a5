"""A mixture of experts trains with the Switch Transformer's load-balancing loss, taken over the whole step."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from accel_train.errors import UserError
from accel_train.models.kinds import ModelKind
from accel_train.models.small_copy import small_config
from accel_train.models.spec import random_model
from accel_train.models.transformers_log import muted

_WEIGHT = re.compile(
    r"(^|_)(aux|auxiliary|z|router|routing|moe|mtp|gate|balance|balancing|lb)_?loss(_|$)"
    r"|(^|_)(load_)?balanc(e|ing)_(coef+(icient)?|weight|alpha|factor)$"
)
"""Each architecture has its own name, as in `aux_loss_alpha`, `router_z_loss_coef` and `moe_loss_weight`."""


class RouterLoss(NamedTuple):
    """It multiplies two means over a step's tokens, so each micro-batch gives its sums and the step combines them."""

    coefficient: float
    top_k: int
    """Each token goes to this many experts."""

    @contextmanager
    def recording(self, model: PreTrainedModel) -> Iterator[list[Tensor]]:
        """Yields a list that gets the sums of each forward pass in the block."""
        sums: list[Tensor] = []

        def ask(_module: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            return arguments, options | {"output_router_logits": True}

        def record(_module: nn.Module, _arguments: Any, options: dict[str, Any], output: Any) -> None:
            layers = [self._sums(each, options.get("attention_mask")) for each in output.router_logits]
            sums.append(torch.stack(layers).sum(0))

        with (
            model.base_model.register_forward_pre_hook(ask, with_kwargs=True),
            model.base_model.register_forward_hook(record, with_kwargs=True),
        ):
            yield sums

    def __call__(self, sums: Tensor) -> Tensor:
        """Returns the loss before its coefficient, from [passes, 2, experts]. With an even load it is `top_k`."""
        chosen, probability = sums.sum(0)
        tokens = chosen.sum() / self.top_k
        return len(chosen) * (chosen / tokens) @ (probability / tokens)

    def _sums(self, logits: Tensor, mask: Tensor | None) -> Tensor:
        """Returns [1, 2, experts]: how many of a layer's tokens chose each expert, and their total probability."""
        probability = logits.flatten(0, -2).float().softmax(1)
        chosen = torch.zeros_like(probability).scatter_(1, probability.topk(self.top_k).indices, 1.0)
        both = torch.stack([chosen, probability])
        return (both if mask is None else both * mask.view(-1, 1)).sum(1)[None]


def find_router_loss(config: PreTrainedConfig) -> RouterLoss | None:
    """Returns the loss that the config asks for, if any. One that cannot be reproduced is refused."""
    weights = dict(_auxiliary_losses(config.to_dict(), "model.config"))
    if not weights:
        return None
    if len(weights) == 1:
        with suppress(Exception):  # an architecture can lack this loss in any way
            if loss := _checked(config, *weights.values()):
                return loss
    raise UserError(
        f"A {config.model_type} model trains with an auxiliary loss that is not the usual router loss of a mixture of "
        f"experts, and would be left out. To train without it, add {' '.join(weights)}."
    )


@muted()
@torch.no_grad()
@torch.random.fork_rng(devices=[])
def _checked(config: PreTrainedConfig, coefficient: float) -> RouterLoss | None:
    """Returns the loss if it is the one that a small copy of the stock decoder computes."""
    model, ids = random_model(ModelKind.CAUSAL, small_config(config)).eval(), torch.arange(10, 17)[None]
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)  # fresh routers are nearly even, under which all formulas agree
    loss = RouterLoss(coefficient, model.num_experts_per_tok)
    with loss.recording(model) as sums:
        stock = model(ids, output_router_logits=True, use_cache=False).aux_loss
    return loss if torch.isclose(loss(sums[0]), stock, rtol=1e-4) else None


def _auxiliary_losses(fields: Mapping[Any, Any], path: str) -> Iterator[tuple[str, float]]:
    """Yields for each loss the setting that would turn it off, and its coefficient."""
    for key, value in fields.items():
        if isinstance(value, dict) and key != "label2id":
            yield from _auxiliary_losses(value, f"{path}.{key}")
        elif type(value) in (int, float) and value > 0 and _WEIGHT.search(str(key)):
            yield f"{path}.{key}=0.0", value
        elif key == "disable_ngram_loss" and not value:  # ProphetNet's
            yield f"{path}.{key}=true", 1.0

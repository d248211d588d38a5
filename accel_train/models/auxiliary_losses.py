"""Finding the losses that a model's config adds to the cross-entropy, which is all that the networks compute."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from transformers import PreTrainedConfig

from accel_train.errors import UserError

_WEIGHT = re.compile(
    r"(^|_)(aux|auxiliary|z|router|routing|moe|mtp|gate|balance|balancing|lb)_?loss(_|$)"
    r"|(^|_)(load_)?balanc(e|ing)_(coef+(icient)?|weight|alpha|factor)$"
)
"""Each architecture has its own name, as in `aux_loss_alpha`, `router_z_loss_coef` and `moe_loss_weight`."""


def refuse_auxiliary_losses(config: PreTrainedConfig) -> None:
    if switches := list(_switches(config.to_dict(), "model.config")):
        raise UserError(
            f"A {config.model_type} model trains with an auxiliary loss, such as the router loss of a mixture of "
            f"experts, which would be left out. To train without it, add {' '.join(switches)}."
        )


def _switches(fields: Mapping[Any, Any], path: str) -> Iterator[str]:
    """The settings that would turn each loss off."""
    for key, value in fields.items():
        if isinstance(value, dict) and key != "label2id":
            yield from _switches(value, f"{path}.{key}")
        elif type(value) in (int, float) and value > 0 and _WEIGHT.search(str(key)):
            yield f"{path}.{key}=0.0"
        elif key == "disable_ngram_loss" and not value:  # ProphetNet's
            yield f"{path}.{key}=true"

"""The fast path for classifiers: the backbone runs flat, and the stock head pools a padded view of its output."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from accel_train.data.batch import Batch
from accel_train.kernels.layout import to_device
from accel_train.models.networks.base import Inputs
from accel_train.models.networks.flat import Flat
from accel_train.models.networks.padded import padded_arguments


class FlatClassifier(Flat):
    """Heads take the first token, the last, or a mean, each finding it in its own way."""

    def arguments(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        places = batch.tokens.like(np.arange(len(batch.tokens.values))).padded(0)  # [examples, longest]
        return {
            "flat": super().arguments(batch, device),
            "padded": padded_arguments(batch.tokens, self.model.config, device),
            "places": to_device(places, device),
        }

    def forward(self, inputs: Inputs) -> Tensor:
        given, backbone = inputs.arguments, self.model.base_model

        def padded(hidden: Tensor) -> Tensor:  # [1, tokens, width] to [examples, longest, width]
            return nn.functional.embedding(given["places"], hidden.squeeze(0))

        def pad_output(_module: nn.Module, _arguments: Any, output: Any) -> None:
            output["last_hidden_state"] = padded(output["last_hidden_state"])

        with ExitStack() as hooks:
            hooks.enter_context(backbone.register_forward_pre_hook(lambda *_: ((), given["flat"]), with_kwargs=True))
            hooks.enter_context(backbone.register_forward_hook(pad_output))
            if pooler := getattr(backbone, "pooler", None):  # BERT's head begins inside its backbone
                hooks.enter_context(pooler.register_forward_pre_hook(lambda _, arguments: padded(*arguments)))
            return self.model(**given["padded"]).logits

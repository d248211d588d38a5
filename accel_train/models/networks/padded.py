"""The model's own forward pass on a padded batch is slower than the fast path, and right for anything."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.kernels.layout import to_device
from accel_train.models.networks.base import Inputs, Network


class Padded(Network):
    """Runs the stock model as it is."""

    pads = True

    def __init__(self, model: PreTrainedModel, *, fused: bool = False) -> None:
        super().__init__(model, fused=fused)
        if model.config.model_type == "openai-gpt":
            _widen_causal_mask(model)

    @property
    def head(self) -> None:
        return None

    def arguments(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        tokens, arrays = batch.tokens, {}
        if batch.source:  # a causal decoder never sees its padding
            arrays["decoder_input_ids"] = tokens.padded(0)
        if batch.positions is not None:
            arrays["position_ids"] = tokens.like(self._positions(batch)).padded(0)
        if batch.token_types is not None:
            arrays["token_type_ids"] = tokens.like(batch.token_types).padded(0)
        tensors = {name: to_device(array, device) for name, array in arrays.items()}
        no_cache = {"use_cache": False} if hasattr(self.model.config, "use_cache") else {}
        return padded_arguments(batch.source or tokens, self.model.config, device) | tensors | no_cache

    def forward(self, inputs: Inputs) -> Tensor:
        logits = self.model(**inputs.arguments).logits
        is_classifier = logits.ndim == 2
        return logits if is_classifier else logits.flatten(0, 1).index_select(0, inputs.rows)

    def hidden(self, inputs: Inputs) -> Tensor:
        if self.model.config.is_encoder_decoder:  # some have no backbone that runs both halves
            states = self.model(**inputs.arguments, output_hidden_states=True).decoder_hidden_states[-1]
        else:
            states = self.model.base_model(**inputs.arguments).last_hidden_state
        return states.flatten(0, 1).index_select(0, inputs.rows).float()

    def _rows(self, batch: Batch) -> Ints:
        tokens = batch.tokens
        return tokens.row[batch.rows] * tokens.lengths.max() + tokens.column[batch.rows]


def padded_arguments(tokens: Ragged, config: PreTrainedConfig, device: torch.device) -> dict[str, Any]:
    ids, mask = tokens.padded(getattr(config, "pad_token_id", None) or 0), tokens.like(1).padded(0)
    return {"input_ids": to_device(ids, device), "attention_mask": to_device(mask, device)}


def _widen_causal_mask(model: PreTrainedModel) -> None:
    """The stock mask has a row for each position, yet a sequence whose positions restart is up to twice as long."""
    size = 2 * model.config.n_positions
    mask = torch.ones(1, 1, size, size).tril()
    for block in model.base_model.h:
        block.attn.bias = mask

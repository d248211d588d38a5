"""The first GPT has a flat forward pass of ours, since its stock attention cannot be replaced."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.kernels.attention import AttentionConfig, attend
from accel_train.kernels.layout import Layout, to_device
from accel_train.models.networks.base import Inputs, Network


class OpenAIGPT(Network):
    """Runs the stock layers of OpenAI GPT on a flat batch."""

    def __init__(self, model: PreTrainedModel, *, fused: bool = False) -> None:
        super().__init__(model, fused=fused)
        for block in self.blocks:
            self._run_as(block, partial(_block, block))
        self._narrows = True

    def keep_all_rows(self) -> None:
        self._narrows = False

    def arguments(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        batch = self._shaped(batch)
        return {
            "ids": to_device(batch.tokens.values, device),
            "positions": to_device(self._positions(batch), device),
            "types": None if batch.token_types is None else to_device(batch.token_types, device),
            "layout": self._layout(batch.tokens.lengths, device),
        }

    def forward(self, inputs: Inputs) -> Tensor:
        body, given = self.model.transformer, inputs.arguments
        x = body.tokens_embed(given["ids"]) + body.positions_embed(given["positions"])  # [tokens, width]
        if given["types"] is not None:
            x = x + body.tokens_embed(given["types"])
        x = body.drop(x)
        *others, last = body.h
        for block in others:
            x = block(x, given["layout"])
        if self._narrows:
            return last(x, given["layout"], inputs.rows)
        return last(x, given["layout"]).index_select(0, inputs.rows)

    def hidden(self, inputs: Inputs) -> Tensor:
        return self(inputs).float()


def _block(block: Any, x: Tensor, layout: Layout, rows: Tensor | None = None) -> Tensor:
    """With `rows`, the rest are dropped once attention has read them."""
    layer = block.attn
    q, k, v = layer.c_attn(x).unflatten(1, (3, layer.n_head, -1)).unbind(1)
    pattern = AttentionConfig(q.shape[-1] ** -0.5, causal=True, dropout=layer.attn_dropout.p if layer.training else 0.0)
    attended = attend(q, k, v, layout, pattern).flatten(1)
    if rows is not None:
        x, attended = x.index_select(0, rows), attended.index_select(0, rows)
    x = block.ln_1(x + layer.resid_dropout(layer.c_proj(attended)))
    return block.ln_2(x + block.mlp(x))

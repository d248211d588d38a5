"""A cached forward pass for OpenAI GPT, which in Transformers reads the whole text again for every token."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel

from accel_train.inference.prompt import Prompt
from accel_train.inference.steppers import decoder_inputs, following


class OpenAIGPTStepper:
    """A prompt's drafts share one row of the cache, and a mask says which of its slots each draft descends from.

    So the prompt's keys are stored and read once, not once a beam, and reordering the beams moves only the mask.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Prompt], new_slots: int) -> None:
        """`new_slots` is the most tokens that will be added to one prompt, over all its drafts."""
        self._model = model
        self._inputs = decoder_inputs(prompts, model.device)
        self._visible = self._inputs["attention_mask"].bool()[:, None]  # [prompts, drafts, slots in use]
        self._slots = self._visible.shape[2] + new_slots
        self._cache: list[Tensor] = []  # for each layer [2, prompts, heads, slots, head size]: keys and values

    def start(self) -> Tensor:
        itself = torch.eye(self._visible.shape[2], dtype=torch.bool, device=self._visible.device)
        visible = (self._visible | itself).tril()  # padding sees itself, since a softmax over nothing is NaN
        return self._model.lm_head(self._forward(visible)[:, -1])

    def advance(self, parents: Tensor, tokens: Tensor) -> Tensor:
        prompts, drafts = tokens.shape
        if prompts < len(self._visible):
            kept = parents[:, 0] // self._visible.shape[1]
            for layer, cache in enumerate(self._cache):
                self._cache[layer] = cache[:, kept]
        itself = torch.eye(drafts, dtype=torch.bool, device=tokens.device).expand(prompts, -1, -1)
        self._visible = torch.cat([self._visible.flatten(0, 1)[parents], itself], dim=2)
        self._inputs = following(self._inputs, parents, tokens)
        return self._model.lm_head(self._forward(self._visible).flatten(0, 1))

    def _forward(self, visible: Tensor) -> Tensor:
        """Puts the inputs in the last slots of `visible` [prompts, tokens, slots]. Gives [prompts, tokens, hidden]."""
        prompts, tokens, used = visible.shape
        stock, inputs = self._model.transformer, self._inputs
        hidden = stock.tokens_embed(inputs["input_ids"]) + stock.positions_embed(inputs["position_ids"])
        if "token_type_ids" in inputs:
            hidden = hidden + stock.tokens_embed(inputs["token_type_ids"])
        hidden = hidden.view(prompts, tokens, -1)

        for layer, block in enumerate(stock.h):
            heads = block.attn.n_head
            # [3, prompts, heads, tokens, head size]: queries, keys and values
            projected = block.attn.c_attn(hidden).view(prompts, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4)
            if layer == len(self._cache):  # only now is the type known that autocast gives
                self._cache.append(projected.new_empty(2, prompts, heads, self._slots, projected.shape[-1]))
            cache = self._cache[layer][:, :, :, :used]
            cache[:, :, :, -tokens:] = projected[1:]
            attended = F.scaled_dot_product_attention(projected[0], cache[0], cache[1], attn_mask=visible[:, None])
            hidden = block.ln_1(hidden + block.attn.c_proj(attended.transpose(1, 2).reshape(hidden.shape)))
            hidden = block.ln_2(hidden + block.mlp(hidden))
        return hidden

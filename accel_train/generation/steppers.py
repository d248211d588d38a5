"""A stepper runs a model one token at a time, with a key-value cache."""

import inspect
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from accel_train.errors import UserError
from accel_train.generation.prompt import Prompt
from accel_train.models.structure import first_position


class Stepper(Protocol):
    """Gives the decoding loop the next token's logits for each beam."""

    def start(self) -> Tensor:
        """Reads the prompts, each of which becomes one empty beam. Returns the logits [prompts, vocabulary]."""

    def advance(self, parents: Tensor, tokens: Tensor) -> Tensor:
        """Makes new beams, each an old row of `parents` and one of `tokens`, both [prompts, beams].

        Returns the logits [prompts * beams, vocabulary].
        """


class DecoderStepper:
    """Steps a decoder-only model with its own forward pass and cache."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Prompt]) -> None:
        self._accepted = inspect.signature(model.forward).parameters
        if prompts[0].token_types is not None and "token_type_ids" not in self._accepted:
            raise ValueError(f"{type(model).__name__} takes no token types.")
        self._model = model
        self._inputs = _decoder_inputs(prompts, model.device)
        self._inputs["position_ids"] += first_position(model)
        self._cache: Any = None
        self._cache_name = _cache_name(model)

    def start(self) -> Tensor:
        return self._forward()

    def advance(self, parents: Tensor, tokens: Tensor) -> Tensor:
        self._extend(parents, tokens)
        return self._forward()

    def _extend(self, parents: Tensor, tokens: Tensor) -> None:
        rows, mask = parents.flatten(), self._inputs["attention_mask"]  # [rows, tokens so far]
        if parents.shape != (len(mask), 1):  # otherwise each row is its own parent
            self._cache.reorder_cache(rows)
        self._inputs = _next_inputs(self._inputs, parents, tokens)
        self._inputs["attention_mask"] = F.pad(mask[rows], (0, 1), value=1)

    def _forward(self) -> Tensor:
        arguments = {**self._inputs, self._cache_name: self._cache, "use_cache": True, "logits_to_keep": 1}
        output = self._model(**{name: value for name, value in arguments.items() if name in self._accepted})
        self._cache = output[self._cache_name]
        return output.logits[:, -1]


class EncoderDecoderStepper:
    """Steps an encoder-decoder with its own forward pass and cache."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Prompt], start_id: int) -> None:
        if any(prompt.positions is not None or prompt.token_types is not None for prompt in prompts):
            raise ValueError("An encoder-decoder's prompts take no positions or token types.")
        self._model = model
        # On the right, since BART's encoder numbers positions by column.
        ids = _pad([prompt.ids for prompt in prompts], model.device, side="right")
        self._mask = _pad([[1] * len(prompt.ids) for prompt in prompts], model.device, side="right")  # [rows, longest]
        self._encoded = model.get_encoder()(input_ids=ids, attention_mask=self._mask)[0]  # [rows, longest, hidden]
        self._tokens = torch.full_like(ids[:, :1], start_id)  # [prompts, beams]
        self._cache: Any = None
        self._cache_name = _cache_name(model)

    def start(self) -> Tensor:
        return self._forward()

    def advance(self, parents: Tensor, tokens: Tensor) -> Tensor:
        rows = parents.flatten()
        if tokens.shape != self._tokens.shape:
            self._mask, self._encoded = self._mask[rows], self._encoded[rows]
            self._cache.reorder_cache(rows)
        elif tokens.shape[1] > 1:  # a prompt's beams all have the same encoder side, which need not move
            self._cache.self_attention_cache.reorder_cache(rows)
        self._tokens = tokens
        return self._forward()

    def _forward(self) -> Tensor:
        output = self._model(
            encoder_outputs=(self._encoded,),
            attention_mask=self._mask,
            decoder_input_ids=self._tokens.reshape(-1, 1),
            use_cache=True,
            **{self._cache_name: self._cache},
        )
        self._cache = output[self._cache_name]
        return output.logits[:, -1]


class OpenAIGPTStepper:
    """Steps OpenAI GPT. A prompt's beams share one row of the cache, and a mask says which slots each one sees.

    So the prompt's keys are stored and read once, not once a beam, and reordering the beams moves only the mask.
    """

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Prompt], new_slots: int) -> None:
        """`new_slots` is the most tokens that will be added to one prompt, over all its beams."""
        self._model = model
        self._inputs = _decoder_inputs(prompts, model.device)
        self._visible = self._inputs["attention_mask"].bool()[:, None]  # [prompts, beams, slots in use]
        self._slots = self._visible.shape[2] + new_slots
        self._cache: list[Tensor] = []  # for each layer [2, prompts, heads, slots, head size]: keys and values

    def start(self) -> Tensor:
        itself = torch.eye(self._visible.shape[2], dtype=torch.bool, device=self._visible.device)
        visible = (self._visible | itself).tril()  # padding sees itself, since a softmax over nothing is NaN
        return self._model.lm_head(self._forward(visible)[:, -1])

    def advance(self, parents: Tensor, tokens: Tensor) -> Tensor:
        prompts, beams = tokens.shape
        if prompts < len(self._visible):
            kept = parents[:, 0] // self._visible.shape[1]
            for layer, cache in enumerate(self._cache):
                self._cache[layer] = cache[:, kept]
        itself = torch.eye(beams, dtype=torch.bool, device=tokens.device).expand(prompts, -1, -1)
        self._visible = torch.cat([self._visible.flatten(0, 1)[parents], itself], dim=2)
        self._inputs = _next_inputs(self._inputs, parents, tokens)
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


def _pad(rows: Sequence[Sequence[int]], device: torch.device, *, side: str) -> Tensor:
    """Returns the rows as one tensor [rows, longest], padded with zeros."""
    tensors = [torch.tensor(row, dtype=torch.long) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_side=side).to(device)


def _decoder_inputs(prompts: Sequence[Prompt], device: torch.device) -> dict[str, Tensor]:
    """Returns a decoder's arguments, each [prompts, longest], padded on the left so that all end in the last column."""
    columns: dict[str, list[Sequence[int]]] = {
        "input_ids": [prompt.ids for prompt in prompts],
        "attention_mask": [[1] * len(prompt.ids) for prompt in prompts],
        "position_ids": [prompt.position_ids for prompt in prompts],
    }
    if token_types := [prompt.token_types for prompt in prompts if prompt.token_types is not None]:
        if len(token_types) < len(prompts):
            raise ValueError("Either every prompt of a batch has token types, or none has.")
        columns["token_type_ids"] = token_types
    return {name: _pad(rows, device, side="left") for name, rows in columns.items()}


def _next_inputs(inputs: dict[str, Tensor], parents: Tensor, tokens: Tensor) -> dict[str, Tensor]:
    """Returns the ids, positions and any token types of `tokens` after `inputs`, each [prompts * beams, 1]."""
    rows = parents.flatten()
    after = {"input_ids": tokens.reshape(-1, 1), "position_ids": inputs["position_ids"][rows, -1:] + 1}
    if "token_type_ids" in inputs:
        after["token_type_ids"] = inputs["token_type_ids"][rows, -1:]
    return after


def _cache_name(model: PreTrainedModel) -> str:
    """Returns the name of the model's cache, as argument and output. Transformers renamed it between 5.17 and 5.27."""
    accepted = inspect.signature(model.forward).parameters
    for name in ("cache", "past_key_values"):
        if name in accepted:
            return name
    raise UserError(
        f"model.name is a {type(model).__name__}, which has no key-value cache to decode with. "
        "Set eval.generate_examples=0 to train it, and generate with Transformers."
    )

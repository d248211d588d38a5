"""A stepper runs a model one token at a time, with a key-value cache."""

import inspect
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from accel_train.errors import UserError
from accel_train.generation import caches
from accel_train.generation.prompt import Prompt
from accel_train.models.structure import first_position


class Stepper(Protocol):
    """Gives the decoding loop the next token's logits for each beam. Its rows are the beams, prompt by prompt."""

    @property
    def can_join(self) -> bool: ...

    def start(self, *, every_position: bool) -> Iterable[Tensor]:
        """Reads the prompts, each of which becomes one empty beam.

        Returns each one's logits [positions, vocabulary], which end at its last token, and may begin with padding.
        """

    def select(self, parents: Tensor) -> None:
        """Makes new beams, each a copy of an old row of `parents` [prompts, beams]. Prompts may be left out."""

    def join(self, other: Self) -> None:
        """Puts after its own the rows of another stepper, which has as many beams for each prompt."""

    def advance(self, tokens: Tensor) -> Tensor:
        """Adds `tokens` [prompts, beams] to the beams. Returns the logits [prompts * beams, vocabulary]."""


class DecoderStepper:
    """Steps a decoder-only model with its own forward pass and cache. Rows are padded on the left."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Prompt]) -> None:
        self._accepted = inspect.signature(model.forward).parameters
        if prompts[0].token_types is not None and "token_type_ids" not in self._accepted:
            raise ValueError(f"{type(model).__name__} takes no token types.")
        self._model = model
        self._inputs = _decoder_inputs(prompts, model.device)
        self._inputs["position_ids"] += first_position(model)
        self._mask = self._inputs.pop("attention_mask")  # [rows, tokens so far]
        self._cache: Any = None
        self._cache_name = _cache_name(model)

    @property
    def can_join(self) -> bool:
        return caches.is_plain(self._cache)

    def start(self, *, every_position: bool) -> Tensor:
        return self._forward(logits_to_keep=0 if every_position else 1)

    def select(self, parents: Tensor) -> None:
        rows, before = parents.flatten(), len(self._mask)
        self._inputs = _last_inputs(self._inputs, rows)
        if parents.shape != (before, 1):  # otherwise each row is its own parent
            self._mask = self._mask[rows]
            self._cache.reorder_cache(rows)
        if len(rows) < before and self.can_join:  # or a batch that is always joined would grow without end
            self._mask = caches.resized(self._mask, int(self._mask.sum(1).max()))
            caches.resize(self._cache, self._mask.shape[1])

    def join(self, other: Self) -> None:
        self._inputs = {name: torch.cat([own, other._inputs[name]]) for name, own in self._inputs.items()}
        self._mask = _joined(self._mask, other._mask)
        caches.join(self._cache, other._cache, self._mask.shape[1])

    def advance(self, tokens: Tensor) -> Tensor:
        self._extend(tokens)
        return self._forward()[:, -1]

    def _extend(self, tokens: Tensor) -> None:
        self._inputs = _next_inputs(self._inputs, tokens)
        self._mask = F.pad(self._mask, (0, 1), value=1)

    def _forward(self, logits_to_keep: int = 1) -> Tensor:
        arguments = {**self._inputs, "attention_mask": self._mask, self._cache_name: self._cache}
        arguments |= {"use_cache": True, "logits_to_keep": logits_to_keep}
        output = self._model(**{name: value for name, value in arguments.items() if name in self._accepted})
        self._cache = output[self._cache_name]
        return output.logits


class EncoderDecoderStepper:
    """Steps an encoder-decoder with its own forward pass and cache. Outputs that began later are padded on the left."""

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Prompt], start_id: int) -> None:
        if any(prompt.positions is not None or prompt.token_types is not None for prompt in prompts):
            raise ValueError("An encoder-decoder's prompts take no positions or token types.")
        self._model = model
        # On the right, since BART's encoder numbers positions by column.
        ids = _pad([prompt.ids for prompt in prompts], model.device, side="right")
        self._mask = _pad([[1] * len(prompt.ids) for prompt in prompts], model.device, side="right")  # [rows, longest]
        self._encoded = model.get_encoder()(input_ids=ids, attention_mask=self._mask)[0]  # [rows, longest, hidden]
        self._starts = torch.full_like(ids[:, :1], start_id)
        self._read = [0] * len(prompts)  # by the decoder, in each row
        self._beams = 1
        self._cache: Any = None
        self._cache_name = _cache_name(model)

    @property
    def can_join(self) -> bool:
        """The decoder takes no position ids. T5's positions are relative, and BART's are put right by a hook."""
        is_relative = hasattr(self._model.config, "relative_attention_num_buckets")
        sides = [getattr(self._cache, f"{name}_attention_cache", None) for name in ("self", "cross")]
        return (is_relative or self._position_table is not None) and all(map(caches.is_plain, sides))

    def start(self, *, every_position: bool) -> Tensor:
        return self.advance(self._starts)[:, None]

    def select(self, parents: Tensor) -> None:
        rows, before = parents.flatten(), len(self._mask)
        if parents.shape != (before // self._beams, self._beams):
            self._mask, self._encoded = self._mask[rows], self._encoded[rows]
            self._read, self._beams = [self._read[row] for row in rows.tolist()], parents.shape[1]
            self._cache.reorder_cache(rows)
        elif self._beams > 1:  # a prompt's beams all have the same encoder side, which need not move
            self._cache.self_attention_cache.reorder_cache(rows)
        if len(rows) < before and self.can_join:
            longest = int(self._mask.sum(1).max())
            self._mask, self._encoded = self._mask[:, :longest], self._encoded[:, :longest]
            caches.resize(self._cache.cross_attention_cache, longest, "right")
            caches.resize(self._cache.self_attention_cache, max(self._read))

    def join(self, other: Self) -> None:
        self._mask = _joined(self._mask, other._mask, side="right")
        self._encoded = _joined(self._encoded, other._encoded, -2, "right")
        self._read += other._read
        caches.join(self._cache.cross_attention_cache, other._cache.cross_attention_cache, self._mask.shape[1], "right")
        caches.join(self._cache.self_attention_cache, other._cache.self_attention_cache, max(self._read))

    def advance(self, tokens: Tensor) -> Tensor:
        arguments = {self._cache_name: self._cache, "use_cache": True, "decoder_input_ids": tokens.reshape(-1, 1)}
        with ExitStack() as hooks:
            if len(set(self._read)) > 1:
                columns_back = torch.arange(max(self._read), -1, -1, device=tokens.device)
                arguments["decoder_attention_mask"] = (columns_back <= tokens.new_tensor(self._read)[:, None]).long()
                if table := self._position_table:
                    hooks.enter_context(table[0].register_forward_hook(self._own_positions, with_kwargs=True))
            output = self._model(encoder_outputs=(self._encoded,), attention_mask=self._mask, **arguments)
        self._cache, self._read = output[self._cache_name], [count + 1 for count in self._read]
        return output.logits[:, -1]

    @cached_property
    def _position_table(self) -> tuple[nn.Module, inspect.Signature, str] | None:
        """Gives the module that embeds the decoder's positions, and its argument for how many tokens came before."""
        if (module := getattr(self._model.get_decoder(), "embed_positions", None)) is None:
            return None
        signature = inspect.signature(module.forward)
        names = signature.parameters.keys() & {"cache_length", "past_key_values_length"}  # its names in 5.27 and 5.17
        return (module, signature, names.pop()) if names else None

    def _own_positions(self, _: nn.Module, args: Any, kwargs: dict[str, Any], common: Tensor) -> Tensor:
        """Embeds each row's own position [rows, 1, hidden], where the model has taken the longest row's for all."""
        assert self._position_table is not None
        module, signature, name = self._position_table
        given = {
            key: value for key, value in signature.bind(*args, **kwargs).arguments.items() if key != "position_ids"
        }
        shape = len(self._read), common.shape[-1]
        at = {read: module.forward(**given | {name: read}).view(-1, shape[1]).expand(shape) for read in set(self._read)}
        return torch.stack([at[read][row] for row, read in enumerate(self._read)])[:, None]


class OpenAIGPTStepper:
    """Steps OpenAI GPT. A prompt's beams share one row of the cache, and a mask says which slots each one sees.

    So the prompt's keys are stored and read once, not once a beam, and reordering the beams moves only the mask.
    """

    can_join = True

    def __init__(self, model: PreTrainedModel, prompts: Sequence[Prompt], new_slots: int) -> None:
        """`new_slots` is the most tokens that will be added to one prompt, over all its beams."""
        self._model = model
        self._inputs = _decoder_inputs(prompts, model.device)
        self._visible = self._inputs.pop("attention_mask").bool()[:, None]  # [prompts, beams, slots in use]
        self._slots = self._visible.shape[2] + new_slots
        self._cache: list[Tensor] = []  # for each layer [2, prompts, heads, slots, head size]: keys and values

    def start(self, *, every_position: bool) -> Tensor:
        itself = torch.eye(self._visible.shape[2], dtype=torch.bool, device=self._visible.device)
        hidden = self._forward((self._visible | itself).tril())  # padding sees itself: a softmax over nothing is NaN
        return self._model.lm_head(hidden if every_position else hidden[:, -1:])

    def select(self, parents: Tensor) -> None:
        prompts, beams, _ = self._visible.shape
        self._visible = self._visible.flatten(0, 1)[parents]
        self._inputs = _last_inputs(self._inputs, parents.flatten())
        if len(parents) < prompts:
            kept, unseen = parents[:, 0] // beams, int(self._visible.flatten(0, 1).any(0).int().argmax())
            self._visible, self._slots = self._visible[:, :, unseen:], self._slots - unseen
            for layer, cache in enumerate(self._cache):
                self._cache[layer] = cache[:, kept, :, unseen:]

    def join(self, other: Self) -> None:
        used = [each._visible.shape[2] for each in (self, other)]
        self._slots = max(used) + max(self._slots - used[0], other._slots - used[1])
        for layer, pair in enumerate(zip(self._cache, other._cache, strict=True)):
            pads = [(0, 0, max(used) - own, self._slots - max(used)) for own in used]
            filled = [cache[:, :, :, :own] for cache, own in zip(pair, used, strict=True)]
            self._cache[layer] = torch.cat(list(map(F.pad, filled, pads)), dim=1)
        self._visible = _joined(self._visible, other._visible)
        self._inputs = {name: torch.cat([own, other._inputs[name]]) for name, own in self._inputs.items()}

    def advance(self, tokens: Tensor) -> Tensor:
        prompts, beams = tokens.shape
        itself = torch.eye(beams, dtype=torch.bool, device=tokens.device).expand(prompts, -1, -1)
        self._visible = torch.cat([self._visible, itself], dim=2)
        self._inputs = _next_inputs(self._inputs, tokens)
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


def _last_inputs(inputs: dict[str, Tensor], rows: Tensor) -> dict[str, Tensor]:
    return {name: each[rows, -1:] for name, each in inputs.items()}


def _next_inputs(last: dict[str, Tensor], tokens: Tensor) -> dict[str, Tensor]:
    """Returns the ids, positions and any token types of `tokens`, each [prompts * beams, 1]."""
    return last | {"input_ids": tokens.reshape(-1, 1), "position_ids": last["position_ids"] + 1}


def _joined(first: Tensor, second: Tensor, dim: int = -1, side: str = "left") -> Tensor:
    """Returns the rows of both, with the shorter padded in the dimension `dim`."""
    length = max(first.shape[dim], second.shape[dim])
    return torch.cat([caches.resized(each, length, dim, side) for each in (first, second)])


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

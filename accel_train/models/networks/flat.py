"""The fast path for most models is the stock forward pass on `[1, tokens]`, with our attention and a narrowed head."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints
from accel_train.data.prefixes import SharedPrefixes, shared_prefixes
from accel_train.kernels.attention import AttentionConfig, attend
from accel_train.kernels.layout import Layout, Sharing, to_device
from accel_train.kernels.matmul import compute_dtype
from accel_train.models.networks.base import Forward, Inputs, Network
from accel_train.models.networks.padded import padded_arguments

_ATTENTION = "accel_train_flat"
_FEW_ROWS = 0.75
"""With a larger share of the tokens labelled, picking them out in the last block would cost more than it saves."""


class Flat(Network):
    """Runs all of a batch's sequences as one, with an attention that keeps them apart."""

    def __init__(self, model: PreTrainedModel, *, fused: bool = False) -> None:
        super().__init__(model, fused=fused)
        self._stock_attention = model.config._attn_implementation
        model.set_attn_implementation(_ATTENTION)
        if model.config._attn_implementation != _ATTENTION:  # Transformers only warns
            raise NotImplementedError("its attention cannot be replaced")
        # It looks for padding, which there never is, by reading ids back from the device.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None
        attentions = [module for module in model.modules() if hasattr(module, "is_causal")]
        for module in attentions:
            module.register_forward_pre_hook(_cast_once, with_kwargs=True)
        self.may_share_prefixes = bool(attentions) and all(each.is_causal for each in attentions)
        self._narrowed: dict[nn.Module, Forward] = {}
        """It holds the last block, with its stock forward pass."""
        if len(self.blocks) == model.config.num_hidden_layers:  # ALBERT runs one block for all its layers
            last = self.blocks[-1]
            self._narrowed[last] = last.forward
            self._run_as(last, partial(run_narrowed, last, last.forward))

    def keep_all_rows(self) -> None:
        if self._narrowed:
            block, self._forwards[block] = self._narrowed.popitem()
            self._wrap_blocks()

    def arguments(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        batch = self._shaped(batch)
        arrays = {
            "input_ids": batch.tokens.values,
            "position_ids": self._positions(batch),
            "token_type_ids": batch.token_types,
        }
        layout, shared = self._layout(batch.tokens.lengths, device), self._shared(batch)
        if shared:
            layout = layout._replace(sharing=Sharing(*(to_device(each, device) for each in shared)))
        kept = shared.distinct if shared else slice(None)
        tensors = {name: to_device(array[None, kept], device) for name, array in arrays.items() if array is not None}
        return {**tensors, "use_cache": False, "flat_layout": layout}

    def forward(self, inputs: Inputs) -> Tensor:
        """Each architecture has its own layers between backbone and logits, so the stock model runs them.

        They are handed the labelled rows alone, and the output layer is passed over.
        """

        def narrow(_module: nn.Module, _arguments: Any, output: Any) -> None:
            output["last_hidden_state"] = output["last_hidden_state"].index_select(1, inputs.rows)

        arguments = self._backbone_arguments(inputs)
        with self.model.base_model.register_forward_hook(narrow):
            if self.head is None:
                return self.model(**arguments).logits.squeeze(0)
            with _passed_over(self.head) as given:
                self.model(**arguments)
        return given[0].squeeze(0)

    def hidden(self, inputs: Inputs) -> Tensor:
        states = self.model.base_model(**self._backbone_arguments(inputs)).last_hidden_state
        return states.squeeze(0).index_select(0, inputs.rows).float()

    @contextmanager
    def stock(self) -> Iterator[PreTrainedModel]:
        self.model.set_attn_implementation(self._stock_attention)
        try:
            with super().stock() as model:
                yield model
        finally:
            self.model.set_attn_implementation(_ATTENTION)

    def _backbone_arguments(self, inputs: Inputs) -> dict[str, Any]:
        given = inputs.arguments
        is_sparse = len(inputs.rows) <= _FEW_ROWS * given["input_ids"].numel()
        narrows = self._narrowed and is_sparse and not given["flat_layout"].sharing  # where a row may come twice
        return given | ({"flat_rows": inputs.rows} if narrows else {})

    def _rows(self, batch: Batch) -> Ints:
        return shared.places[batch.rows] if (shared := self._shared(batch)) else batch.rows

    def _shared(self, batch: Batch) -> SharedPrefixes | None:
        if not (batch.shares_prefixes and self.may_share_prefixes):
            return None
        return shared_prefixes(batch.tokens, batch.positions, batch.token_types)


class FlatWithStockHead(Flat):
    """Keeps the output layer of a model that goes on to scale or cap its logits in a way of its own."""

    @property
    def head(self) -> None:
        return None


class FlatClassifier(Flat):
    """Runs the backbone flat, and gives the stock head a padded view, since each head pools in its own way."""

    def __init__(self, model: PreTrainedModel, *, fused: bool = False) -> None:
        super().__init__(model, fused=fused)
        self.may_share_prefixes = False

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

        def run_flat(*_: Any) -> tuple[tuple[()], dict[str, Any]]:
            return (), given["flat"]

        def pad_output(_module: nn.Module, _arguments: Any, output: Any) -> None:
            output["last_hidden_state"] = padded(output["last_hidden_state"])

        with ExitStack() as hooks:
            hooks.enter_context(backbone.register_forward_pre_hook(run_flat, prepend=True, with_kwargs=True))
            hooks.enter_context(backbone.register_forward_hook(pad_output))
            if pooler := getattr(backbone, "pooler", None):  # BERT's head begins inside its backbone
                hooks.enter_context(pooler.register_forward_pre_hook(lambda _, arguments: padded(*arguments)))
            return self.model(**given["padded"]).logits

    def _backbone_arguments(self, inputs: Inputs) -> dict[str, Any]:
        return inputs.arguments["flat"]


def run_narrowed(
    block: nn.Module, forward: Forward, *arguments: Any, flat_rows: Tensor | None = None, **options: Any
) -> Any:
    """Runs a stock block, whose output is then right only at `flat_rows`.

    After the last attention no token reads another, so the products that follow are made for those rows, and are zero
    elsewhere. No shape changes, so the block's own code need not be known.
    """
    if flat_rows is None:
        return forward(*arguments, **options)
    attended, tokens = list[bool](), options["flat_layout"].queries.tokens

    def narrowed(whole: Forward, x: Tensor) -> Tensor:
        if not attended or x.shape[:-1] != (1, tokens):  # an expert of a mixture has only some of the tokens
            return whole(x)
        some = whole(x.index_select(1, flat_rows))
        return some.new_zeros(1, tokens, some.shape[-1]).index_copy_(1, flat_rows, some)

    with ExitStack() as changes:
        for module in block.modules():
            if hasattr(module, "is_causal"):
                changes.enter_context(module.register_forward_hook(lambda *_: attended.append(True)))
            elif isinstance(module, nn.Linear | Conv1D):
                changes.enter_context(_run_through(narrowed, module))
        return forward(*arguments, **options)


@contextmanager
def _run_through(wrapper: Callable[[Forward, Tensor], Tensor], layer: nn.Module) -> Iterator[None]:
    layer.forward = partial(wrapper, layer.forward)
    try:
        yield
    finally:
        del layer.forward


@contextmanager
def _passed_over(layer: nn.Module) -> Iterator[list[Tensor]]:
    """Makes `layer` do nothing, and yields the list of what it is given."""
    given: list[Tensor] = []

    def note(x: Tensor) -> Tensor:
        given.append(x)
        return x

    layer.forward = note
    try:
        yield given
    finally:
        del layer.forward


def _cast_once(_attention: nn.Module, arguments: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Casts attention's input, of which autocast would make a copy each for the queries, keys and values."""
    if arguments:
        return (arguments[0].to(compute_dtype(arguments[0])), *arguments[1:]), options
    x = options["hidden_states"]
    return arguments, options | {"hidden_states": x.to(compute_dtype(x))}


def _flat_attention(
    module: nn.Module,
    q: Tensor,  # [1, heads, tokens, dim], as are k and v
    k: Tensor,
    v: Tensor,
    _mask: None,  # Transformers builds none for an attention function that it does not know
    *,
    flat_layout: Layout,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    # A cap is all but linear on the small scores of the start-up check, which would therefore miss it.
    if others.get("softcap") is not None:
        raise NotImplementedError("its attention caps the scores")
    scale = q.shape[-1] ** -0.5 if scaling is None else scaling
    pattern = AttentionConfig(scale, bool(getattr(module, "is_causal", False)), dropout, sliding_window)
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (q, k, v))
    return attend(q, k, v, flat_layout, pattern).unsqueeze(0), None


AttentionInterface.register(_ATTENTION, _flat_attention)

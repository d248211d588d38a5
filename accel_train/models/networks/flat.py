"""The fast path for most models: the stock forward pass on `[1, tokens]`, with our attention and a narrowed head."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.kernels.attention import Pattern, attend
from accel_train.kernels.layout import Layout, plan_layout, to_device
from accel_train.models.networks.base import Inputs, Network

_ATTENTION = "accel_train_flat"


class Flat(Network):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__(model)
        self._stock_attention = model.config._attn_implementation
        model.set_attn_implementation(_ATTENTION)
        if model.config._attn_implementation != _ATTENTION:  # Transformers only warns
            raise NotImplementedError("its attention cannot be replaced")
        # It looks for padding, which there never is, by reading ids back from the device.
        model.base_model.warn_if_padding_and_no_attention_mask = lambda *_: None

    def arguments(self, batch: Batch, device: torch.device) -> dict[str, Any]:
        arrays = {
            "input_ids": batch.tokens.values,
            "position_ids": self._positions(batch),
            "token_type_ids": batch.token_types,
        }
        tensors = {name: to_device(array[None], device) for name, array in arrays.items() if array is not None}
        return {**tensors, "use_cache": False, "flat_layout": plan_layout(batch.tokens.lengths, device)}

    def forward(self, inputs: Inputs) -> Tensor:
        """Each architecture has its own layers between backbone and logits, so the stock model runs them.

        It is handed the labelled rows alone, each as a sequence of one token, and its output layer is passed over.
        """

        def narrowed(hidden: Tensor) -> Tensor:  # [1, tokens, width] to [labels, 1, width]
            return hidden.squeeze(0).index_select(0, inputs.rows).unsqueeze(1)

        def narrow_output(_module: nn.Module, _arguments: Any, output: Any) -> None:
            output["last_hidden_state"] = narrowed(output["last_hidden_state"])

        backbone, features = self.model.base_model, []
        with ExitStack() as hooks:
            hooks.enter_context(backbone.register_forward_hook(narrow_output))
            if pooler := getattr(backbone, "pooler", None):  # the start of BERT's classifier
                hooks.enter_context(pooler.register_forward_pre_hook(lambda _, arguments: narrowed(*arguments)))
            if self.head is not None:
                features = hooks.enter_context(_passed_over(self.head))
            logits = self.model(**inputs.arguments).logits
        return (features[0] if features else logits).flatten(0, -2)

    @contextmanager
    def stock(self) -> Iterator[PreTrainedModel]:
        self.model.set_attn_implementation(self._stock_attention)
        try:
            with super().stock() as model:
                yield model
        finally:
            self.model.set_attn_implementation(_ATTENTION)


class FlatWithStockHead(Flat):
    """For models that go on to cap or scale their logits."""

    @property
    def head(self) -> None:
        return None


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
    pattern = Pattern(scale, bool(getattr(module, "is_causal", False)), dropout, sliding_window)
    q, k, v = (each.squeeze(0).transpose(0, 1) for each in (q, k, v))
    return attend(q, k, v, flat_layout, pattern).unsqueeze(0), None


AttentionInterface.register(_ATTENTION, _flat_attention)

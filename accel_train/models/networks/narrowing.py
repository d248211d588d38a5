"""After the last attention no token reads another, so the last feed-forward layer is needed only at labelled rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from accel_train.models.networks.base import Forward


def run_narrowed(
    block: nn.Module, forward: Forward, *arguments: Any, flat_rows: Tensor | None = None, **options: Any
) -> Any:
    """Runs a stock block, whose output is then right only at `flat_rows`.

    Its products outside attention are made for those rows, and are zero elsewhere. So no shape changes, and the
    block's own code need not be known.
    """
    with ExitStack() as hooks:
        if flat_rows is not None:
            tokens = options["flat_layout"].queries.tokens
            for layer in _outside_attention(block):
                hooks.enter_context(_only_at(flat_rows, tokens, layer))
        return forward(*arguments, **options)


def _outside_attention(block: nn.Module) -> Iterator[nn.Module]:
    attending = [child for child in block.children() if any(hasattr(each, "is_causal") for each in child.modules())]
    for child in block.children():
        if attending and child not in attending:
            yield from (each for each in child.modules() if isinstance(each, nn.Linear | Conv1D))


@contextmanager
def _only_at(rows: Tensor, tokens: int, layer: nn.Module) -> Iterator[None]:
    whole = layer.forward

    def narrowed(x: Tensor) -> Tensor:
        if x.shape[:-1] != (1, tokens):  # one of a mixture's experts, which has only some of the tokens
            return whole(x)
        some = whole(x.index_select(1, rows))
        return some.new_zeros(1, tokens, some.shape[-1]).index_copy_(1, rows, some)

    layer.forward = narrowed
    try:
        yield
    finally:
        del layer.forward

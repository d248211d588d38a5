"""After the last attention no token reads another, so the products that follow are needed only at labelled rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from accel_train.models.networks.base import Forward


def run_narrowed(
    block: nn.Module, forward: Forward, *arguments: Any, flat_rows: Tensor | None = None, **options: Any
) -> Any:
    """Runs a stock block, whose output is then right only at `flat_rows`.

    Once its attention has returned, its products are made for those rows, and are zero elsewhere. So no shape changes,
    and the block's own code need not be known.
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

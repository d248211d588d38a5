"""Replaces calls in a compiled layer's graph before autograd sees it, so that they bring their own backward pass."""

import operator
from inspect import signature
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn import functional as F


def fuse_add_norms(graph: fx.Graph) -> None:
    """Gives a LayerNorm to one kernel with the sum and the dropout before it, if nothing else reads that sum."""
    from accel_train.kernels import triton_norm  # Triton comes only with PyTorch's GPU builds

    for unread in graph.find_nodes(op="call_function", target=getattr):  # such as a tensor's device, once looked at
        if not unread.users:
            graph.erase_node(unread)
    for norm in graph.find_nodes(op="call_function", target=F.layer_norm):
        if not _suits_fused_norm(norm, triton_norm.WIDEST):
            continue
        [cast], (total, _, *parameters, eps) = norm.users, _arguments(norm).values()
        dropped, residual = sorted(total.args, key=_dropout_rate, reverse=True)
        rate = _dropout_rate(dropped)
        x = _arguments(dropped)["input"] if rate else dropped
        with graph.inserting_before(total):
            fused = graph.call_function(triton_norm.dropout_add_norm, (x, residual, *parameters, rate, eps))
        cast.replace_all_uses_with(fused, propagate_meta=True)
        for node in (cast, norm, total, *[dropped] * bool(rate)):
            graph.erase_node(node)


def sort_gradients_of_embeddings(graph: fx.Graph) -> None:
    """Keeps PyTorch's kernel for a table's gradient. Inductor's adds atomically, in any order, and most to one row."""
    for lookup in graph.find_nodes(op="call_function", target=F.embedding):
        given = _arguments(lookup)
        is_plain = given["max_norm"] is None and not (given["scale_grad_by_freq"] or given["sparse"])
        if is_plain and given["weight"].op == "placeholder":
            lookup.target, lookup.kwargs = _embedding, {}
            lookup.args = given["input"], given["weight"], given["padding_idx"]


def _embedding(ids: Tensor, table: Tensor, padding: int | None) -> Tensor:
    return _Lookup.apply(ids, table, -1 if padding is None else padding % len(table))


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, table: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(ids)
        ctx.sizes = len(table), padding
        return F.embedding(ids, table)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        return None, _embedding_backward(grad, *ctx.saved_tensors, *ctx.sizes), None


@torch.library.custom_op("accel_train::embedding_backward", mutates_args=())
def _embedding_backward(grad: Tensor, ids: Tensor, rows: int, padding: int) -> Tensor:
    return torch.ops.aten.embedding_dense_backward(grad, ids, rows, padding, False)


@_embedding_backward.register_fake
def _(grad: Tensor, _ids: Tensor, rows: int, _padding: int) -> Tensor:
    return grad.new_empty(rows, grad.shape[-1])


def _suits_fused_norm(norm: fx.Node, widest: int) -> bool:
    total, shape, *parameters, _ = _arguments(norm).values()
    if total.target is not operator.add or len(total.users) != 1 or [each.target for each in norm.users] != ["to"]:
        return False
    is_plain = len(shape) == 1 and all(each and each.op == "placeholder" for each in parameters)
    is_plain = is_plain and all(are_alike(_value(each), _value(total)) for each in (*total.args, *norm.users))
    if not is_plain or _value(total).dtype != torch.bfloat16:
        return False
    # Inductor does better where it can make the terms on the way: a table's rows, or the sums of a frozen layer's LoRA.
    gains = _value(parameters[0]).requires_grad and all(each.target is not F.embedding for each in total.args)
    return gains and _value(parameters[0]).numel() <= widest


def _dropout_rate(node: fx.Node) -> float:
    """Returns 0 unless it is a dropout with a single reader."""
    if node.target is not F.dropout or len(node.users) != 1:
        return 0.0
    given = _arguments(node)
    return given["p"] if given["training"] and not given["inplace"] else 0.0


def _arguments(call: Any) -> dict[str, Any]:
    bound = signature(call.target).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    return bound.arguments


def _value(node: Any) -> Any:
    return node.meta["example_value"] if isinstance(node, fx.Node) else node


def are_alike(a: object, b: Tensor) -> bool:
    """Tells whether two traced values are tensors of one type that surely have one shape."""
    return isinstance(a, Tensor) and a.dtype == b.dtype and statically_known_true(sym_eq(a.shape, b.shape))

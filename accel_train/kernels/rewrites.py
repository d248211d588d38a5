"""Rewrites a compiled block's graphs so that a GPU moves fewer bytes, in ways that inductor does not find itself.

They work on PyTorch's operators, so the block's own code need not be known. Each changes only the rounding.
"""

from collections.abc import Callable
from functools import cache, partial, reduce
from itertools import accumulate, pairwise
from operator import getitem
from pathlib import Path
from typing import Any, cast

import torch
from torch import fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.lowering import make_fallback
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.checkpoint import CheckpointPolicy

from accel_train.kernels.matmul import no_autocast
from accel_train.kernels.substitutions import are_alike, fuse_add_norms, sort_gradients_of_embeddings
from accel_train.kernels.switches import Kernels

aten = torch.ops.aten
_CAST = torch.ops.prims.convert_element_type.default
_RESHAPES = (aten.view.default, aten.reshape.default)
_VIEWS = (*_RESHAPES, aten.permute.default, aten.unsqueeze.default)
_PRODUCTS = (aten.mm.default, aten.addmm.default, aten.addmm_.default)
_FLASH_BACKWARD, _NORM_BACKWARD = "aten._flash_attention_backward.default", "accel_train.add_norm_backward.default"

# Left to meet this operator by itself, inductor refuses it wherever the variable CI is set.
make_fallback(aten.addmm_.default, warn=False)


@cache  # blocks share compiled code only if their options are the same objects
def rewriting_options(kernels: Kernels) -> dict[str, Any]:
    """Returns the options with which inductor applies them."""
    last = split_concatenations, skip_sums_of_keys, add_in_products, accumulate_in_place
    return {
        "pre_grad_custom_pass": _Rewrites(
            *[fuse_add_norms] * kernels.fused_norm, sort_gradients_of_embeddings, is_functional=False
        ),
        "joint_custom_pre_pass": _Rewrites(
            save_inputs_of_norms, take_sums_from_norms, *[fuse_gelu_backward] * kernels.fused_gelu
        ),
        "post_grad_custom_post_pass": _Rewrites(*last),
    }


class _Rewrites(CustomGraphPass):
    def __init__(self, *rewrites: Callable[[fx.Graph], None], is_functional: bool = True) -> None:
        self._rewrites, self._is_functional = rewrites, is_functional

    def __call__(self, graph: fx.Graph) -> None:
        for rewrite in self._rewrites:
            rewrite(graph)
            if self._is_functional:  # or a call that nothing reads may still change a tensor
                graph.eliminate_dead_code()

    def uuid(self) -> bytes:
        sources = tuple(sorted(map(str, Path(__file__).parent.glob("*.py"))))  # with the operators that they bring in
        return get_hash_for_files(sources, " ".join(each.__name__ for each in self._rewrites))


def save_inputs_of_norms(graph: fx.Graph) -> None:
    """Keeps the sum that a norm reads. Made again from its terms, it ties the norms' backward kernels together."""
    for statistic in _calls(graph, aten.var_mean.correction, aten.mean.dim):
        x = _source(statistic.all_input_nodes[0], _CAST, aten.pow.Tensor_Scalar)
        if x.target is aten.add.Tensor and x.meta.get("partitioner_tag") == "is_forward":
            x.meta.setdefault("recompute", CheckpointPolicy.MUST_SAVE)  # unless the block is checkpointed


def take_sums_from_norms(graph: fx.Graph) -> None:
    """Takes the gradient of the bias before a fused norm from that norm's kernel, which has summed it on the way."""
    for gradient in [node for node in graph.nodes if _is_output(node, _NORM_BACKWARD, 0, 1)]:
        call, [kernel] = partial(_call, gradient), gradient.all_input_nodes
        if gradient.args[1] == 0 or not kernel.args[-1]:  # without dropout, both terms have the same gradient
            _replace_sums(_reshaped(gradient), call(aten.select.int, call(getitem, kernel, 2), 0, 2))


def fuse_gelu_backward(graph: fx.Graph) -> None:
    """Gives GELU's gradient and a bias's sum to one kernel, with the product before them if that measures faster."""
    from accel_train.kernels import triton_gelu  # Triton comes only with PyTorch's GPU builds

    for product in _calls(graph, aten.mm.default):
        grad = _reshaped(product)
        steps = _decomposed(aten.gelu_backward.default, grad)
        weight = _value(product.args[1])
        if not steps or weight.dtype.itemsize != 2 or _value(rows := _reshaped(steps[-1])).ndim != 2:
            continue
        [x] = {each for step in steps for each in step.all_input_nodes} - {grad, *steps}
        approximate = "tanh" if any(step.target is aten.tanh.default for step in steps) else "none"
        shape, strides = (tuple(map(int, each)) for each in (weight.shape, weight.stride()))
        with _disable_current_modes():
            in_one = triton_gelu.is_faster_in_one(shape, strides, weight.dtype, weight.device, approximate)
        call = partial(_call, rows)
        x = call(aten.view.default, x, [-1, shape[1]])
        both = call(torch.ops.accel_train.gelu_backward_product.default, *product.args, x, approximate, in_one)
        _replace_sums(rows, call(getitem, both, 1))
        rows.replace_all_uses_with(call(getitem, both, 0))


def split_concatenations(graph: fx.Graph) -> None:
    """Lets products and sums read attention's three gradients where they lie, and not from a joined copy."""
    for joined in _calls(graph, aten.cat.default):
        parts, whole = cast(list[fx.Node], joined.args[0]), _reshaped(joined)
        is_copy = all(_source(each, *_VIEWS).target is getitem for each in parts)  # inductor's kernels write in place
        can_split = all(each.target in (aten.mm.default, aten.mm.dtype) or _sums_rows(each) for each in whole.users)
        *widths, joined_width, whole_width = (_value(each).shape[-1] for each in (*parts, joined, whole))
        is_by_columns = all(isinstance(each, int) for each in (*widths, joined_width, whole_width))
        is_by_columns = is_by_columns and sum(widths) == joined_width == whole_width and _value(whole).ndim == 2
        if not (is_copy and can_split and is_by_columns):
            continue
        for user in list(whole.users):
            call, (first, *others) = partial(_call, user), user.args
            pieces = [call(aten.reshape.default, part, [-1, width]) for part, width in zip(parts, widths, strict=True)]
            if _sums_rows(user):
                sums = [call(user.target, piece, *others, **user.kwargs) for piece in pieces]
                result = call(aten.cat.default, sums, -1)
            elif first is not whole:
                result = call(aten.cat.default, [call(user.target, first, piece, *others[1:]) for piece in pieces], 1)
            else:
                bands = [call(aten.slice.Tensor, others[0], 0, *ends) for ends in pairwise([0, *accumulate(widths)])]
                terms = [call(user.target, *pair, *others[1:]) for pair in zip(pieces, bands, strict=True)]
                result = reduce(partial(call, aten.add.Tensor), terms)
            user.replace_all_uses_with(result)


def skip_sums_of_keys(graph: fx.Graph) -> None:
    """A bias on the keys adds the same to all of a query's scores, which softmax ignores. So its gradient is zero."""
    for total in filter(_sums_rows, list(graph.nodes)):
        rows = total.all_input_nodes[0]
        keys = _source(rows, *_VIEWS)
        if _is_output(keys, _FLASH_BACKWARD, 1) and statically_known_true(_value(keys).size(0) == _value(rows).size(0)):
            total.update_arg(0, _call(total, aten.slice.Tensor, rows, 0, 0, 0))  # a sum of no rows


def add_in_products(graph: fx.Graph) -> None:
    """Leaves a sum with a product to the product, where the other term needs no kernel of its own to be written."""
    for total in _calls(graph, aten.add.Tensor):
        terms = total.all_input_nodes
        if len(terms) != 2 or total.kwargs or not all(_is_like(each, total) for each in terms):
            continue
        for term, other in (terms[::-1], terms):
            product, call = _own_buffer(term), partial(_call, total)
            if not product or product.target not in _PRODUCTS or product.kwargs:
                continue
            *bias, a, b = product.args
            is_at_hand = (_is_pointwise(other) and len(other.users) > 1) or (_own_buffer(other) and not bias)
            is_plain = isinstance(width := _value(b).shape[1], int) and all(_value(each).ndim == 1 for each in bias)
            if not (is_at_hand and is_plain):
                continue
            start = call(aten.reshape.default, other, [-1, width])
            result = call(aten.addmm.default, call(aten.add.Tensor, start, *bias) if bias else start, a, b)
            total.replace_all_uses_with(result if term is product else call(term.target, result, term.args[1]))
            graph.erase_node(total)
            break


def accumulate_in_place(graph: fx.Graph) -> None:
    """Spares the copy that `addmm` makes of a matrix, where nothing else reads that matrix."""
    for product in _calls(graph, aten.addmm.default):
        start = product.all_input_nodes[0]
        if not _is_like(start, product) or start in product.args[1:]:
            continue
        if (earlier := _own_buffer(start)) and _is_like(earlier, product):
            product.update_arg(0, earlier)
        elif _is_pointwise(_source(start, *_RESHAPES)):  # whose kernel then writes this copy
            product.update_arg(0, _call(product, aten.clone.default, start))
        else:
            continue
        product.target = aten.addmm_.default
    for product in _calls(graph, aten.addmm_.default):  # inductor would reuse the memory that its result still needs
        product.replace_all_uses_with(product.all_input_nodes[0])


def _calls(graph: fx.Graph, *targets: Any) -> list[fx.Node]:
    return [node for node in graph.nodes if node.target in targets]


def _call(before: fx.Node, target: Any, *arguments: Any, **options: Any) -> fx.Node:
    """Inserts a call, with the shape and type of its result."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments, options)
    with _value(before).fake_mode, no_autocast(_value(before)):
        node.meta["val"] = target(*fx.map_arg(arguments, _value), **options)
    return node


def _value(node: Any) -> Any:
    return node.meta["val"]


def _source(node: fx.Node, *through: Any) -> fx.Node:
    return _source(node.all_input_nodes[0], *through) if node.target in through else node


def _reshaped(node: fx.Node) -> fx.Node:
    """Returns the last of the reshapes through which alone it is read."""
    user = next(iter(node.users), None)
    return _reshaped(user) if user and len(node.users) == 1 and user.target in _RESHAPES else node


def _own_buffer(node: fx.Node) -> fx.Node | None:
    """Returns the product or the fused norm's gradient of which this is a reshape, if each has a single reader."""
    buffer = _source(node, *_RESHAPES)
    is_written = buffer.target in _PRODUCTS or _is_output(buffer, _NORM_BACKWARD, 0, 1)
    return buffer if is_written and _reshaped(buffer) is node and len(node.users) == 1 else None


def _is_output(node: fx.Node, operator: str, *numbers: int) -> bool:
    """It goes by name, since an operator of ours exists only once its kernel is imported."""
    return node.target is getitem and node.args[1] in numbers and str(node.all_input_nodes[0].target) == operator


def _replace_sums(rows: fx.Node, sums: fx.Node) -> None:
    """Gives the sum of a matrix's rows, which is at hand in fp32, to those that would make it or cast it."""
    if not statically_known_true(sym_eq(_value(rows).shape[1:], _value(sums).shape)):
        return
    for total in filter(_sums_rows, list(rows.users)):
        reader, *others = _reshaped(total).users
        last = reader if not others and reader.target is _CAST and _value(reader).ndim == 1 else total
        result = sums if _value(last).dtype == torch.float32 else _call(last, _CAST, sums, _value(last).dtype)
        last.replace_all_uses_with(_call(last, aten.view.default, result, [1] * (_value(last).ndim - 1) + [-1]))


def _decomposed(operator: Any, argument: fx.Node) -> list[fx.Node]:
    """Returns, in order, the steps that stand for a call of `operator`, if that is the argument's only reader."""

    def is_step(node: fx.Node) -> bool:
        return str(node.meta.get("original_aten")) == str(operator)  # a node holds a copy

    if not all(map(is_step, argument.users)):
        return []
    steps, pending = set[fx.Node](), list(argument.users)
    while pending:
        steps.add(step := pending.pop())
        pending += [each for each in (*step.users, *step.all_input_nodes) if is_step(each) and each not in steps]
    return sorted(steps)


def _sums_rows(node: fx.Node) -> bool:
    return node.target is aten.sum.dim_IntList and node.args[1] == [0]


def _is_pointwise(node: fx.Node) -> bool:
    return node.target is _CAST or torch.Tag.pointwise in getattr(node.target, "tags", ())


def _is_like(node: fx.Node, other: fx.Node) -> bool:
    return are_alike(_value(node), _value(other))

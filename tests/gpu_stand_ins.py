"""Lets a CPU take a GPU's branches: its operators get stand-ins, and Triton runs under its interpreter."""

from contextlib import contextmanager
from unittest import mock

import torch

from accel_train.kernels import checks
from accel_train.kernels.switches import Kernels, using_kernels


def attention_by_sequence(q, k, v, query_bounds, key_bounds, longest, causal, scale, left, right):
    """It refuses what the CUDA kernel would. Dropout is left out."""
    assert q.dtype == k.dtype == v.dtype != torch.float32
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    lengths = query_bounds.diff().tolist(), key_bounds.diff().tolist()
    assert all(0 < min(each) <= max(each) <= most for each, most in zip(lengths, longest, strict=True))
    for own, theirs in zip(torch.arange(len(q)).split(lengths[0]), torch.arange(len(k)).split(lengths[1]), strict=True):
        keys, values = (each[theirs].float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
        behind = (own - own[-1])[:, None] - (theirs - theirs[-1])
        hidden = (behind > (len(k) if left is None else left)) | (-behind > (0 if causal else right or len(k)))
        scores = scale * torch.einsum("qhd,khd->hqk", q[own].float(), keys)
        yield own, theirs, scores.masked_fill(hidden, -torch.inf).softmax(2), keys, values


def flash_forward(q, k, v, bounds, key_bounds, most, most_keys, _rate, causal, _debug, **options):
    pattern = causal, options["scale"], options.get("window_size_left"), options.get("window_size_right")
    output = torch.empty_like(q)
    for own, _, probs, _, values in attention_by_sequence(q, k, v, bounds, key_bounds, (most, most_keys), *pattern):
        output[own] = torch.einsum("hqk,khd->qhd", probs, values).to(q.dtype)
    state = torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64)
    return output, torch.zeros(q.shape[1], len(q)), *state, q.new_empty(0)


def flash_backward(grad, q, k, v, _out, _lse, bounds, key_bounds, most, most_keys, _rate, causal, *_, **options):
    pattern = causal, options["scale"], options.get("window_size_left"), options.get("window_size_right")
    d_q, d_k, d_v = map(torch.empty_like, (q, k, v))
    parts = attention_by_sequence(q, k, v, bounds, key_bounds, (most, most_keys), *pattern)
    for own, theirs, probs, keys, values in parts:
        d_probs = torch.einsum("qhd,khd->hqk", grad[own].float(), values)
        d_scores = options["scale"] * probs * (d_probs - (probs * d_probs).sum(2, keepdim=True))
        d_q[own] = torch.einsum("hqk,khd->qhd", d_scores, keys).to(q.dtype)
        for total, weights, rows in [(d_k, d_scores, q[own]), (d_v, probs, grad[own])]:
            by_head = torch.einsum("hqk,qhd->khd", weights, rows.float())
            total[theirs] = by_head.unflatten(1, (k.shape[1], -1)).sum(2).to(q.dtype)
    return d_q, d_k, d_v


def product(a, b, out_dtype, *, out=None):
    result = a.to(out_dtype) @ b.to(out_dtype)
    return result if out is None else out.copy_(result)


def added_product(total, a, b, out_dtype, *, out):
    assert total.dtype == out_dtype
    return out.copy_(total + product(a, b, out_dtype))


STAND_INS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "mm.dtype": product,
    "mm.dtype_out": product,
    "addmm.dtype_out": added_product,
}


def standing_in(name):
    def run(*arguments, **options):
        with torch.autocast("cpu", enabled=False):
            return STAND_INS[name](*arguments, **options)

    return run


@contextmanager
def interpreting_products_of_bf16():
    """Triton's interpreter would multiply their bits as integers."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def widened(builder, a, b, *others):
        return dot(builder, builder.cast_impl(a, tl.float32), builder.cast_impl(b, tl.float32), *others)

    with mock.patch.object(InterpreterBuilder, "create_dot", widened):
        yield


@contextmanager
def as_a_gpu(generation=9):
    """The start-up check then offers, tries and turns on that generation's kernels."""
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        mock.patch.object(checks, "capability", return_value=generation),
        using_kernels(torch.device("cpu"), Kernels()),
        interpreting_products_of_bf16(),
    ):
        for name in STAND_INS:
            library.impl(name, standing_in(name), "CPU")
        yield

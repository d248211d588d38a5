"""Finds the kernels that a device offers, and holds each against plain PyTorch in fp32."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import attention as torch_attention
from torch.nn import functional as F

from accel_train.kernels.attention import AttentionConfig, attend, suits_flash
from accel_train.kernels.cross_entropy import OutputLayer, Teacher, linear_cross_entropy, linear_log_probs
from accel_train.kernels.devices import multiprocessors
from accel_train.kernels.layout import plan_layout
from accel_train.kernels.matmul import fp32_product
from accel_train.kernels.switches import Kernels, kernels_on, using_kernels

_LENGTHS = np.array([2, 150, 7, 19])
_TOLERANCE = {torch.float32: 5e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
"""That of fp32 allows for TF32."""
_CPU = torch.device("cpu")


class Mismatch(Exception):
    """A fast network or kernel has given another result than the stock one."""


class Workload(NamedTuple):
    """The kernels are tried as a run's model will call them."""

    device: torch.device
    dtype: torch.dtype
    head_size: int
    dropout: float
    """It is the highest rate at which the model's attention may drop out."""
    cap: float | None
    has_bias: bool
    has_gelu: bool
    norm_width: int = 0
    """It is that of the model's widest LayerNorm, if it has any."""

    @classmethod
    def of(cls, config: Any, device: torch.device, dtype: torch.dtype) -> "Workload":
        fields = config.to_dict()
        heads = getattr(config, "num_attention_heads", None) or 1
        head_size = fields.get("head_dim") or fields.get("d_kv") or getattr(config, "hidden_size", 0) // heads
        rates = [rate for key, rate in fields.items() if re.match("(?!summary|class).*drop", key) and rate]
        dropout, cap = 0.1 if rates else 0.0, fields.get("final_logit_softcapping")
        has_gelu = any(isinstance(each, str) and each.startswith("gelu") for each in fields.values())
        return cls(device, dtype, head_size, dropout, cap, "relative_attention_num_buckets" in fields, has_gelu)


def capability(device: torch.device) -> int:
    """Returns an NVIDIA GPU's generation, such as 9 for an H100, and 0 for any other device."""
    return torch.cuda.get_device_properties(device).major if device.type == "cuda" else 0


def kernel_checks(work: Workload) -> Iterator[tuple[str, Callable[[], None]]]:
    """Yields the fields of `Kernels` that could serve, each with a check that raises if it is wrong or cannot run."""
    generation = capability(work.device)
    if generation >= 8 and suits_flash(work.dtype, work.head_size):
        yield "flash_attention", partial(check_flash_attention, work)
    if generation and work.has_bias:
        yield "padded_attention", partial(_check_padded_attention, work)
    if generation >= 7:
        yield "fused_loss", partial(_check_fused_loss, work)
    if generation and work.dtype != torch.float32:
        yield "fp32_products", partial(_check_fp32_products, work)
    if generation >= 8 and work.dtype != torch.float32 and work.has_gelu:
        yield "fused_gelu", partial(_check_fused_gelu, work)
    if generation >= 8 and work.dtype == torch.bfloat16 and work.norm_width:
        yield "fused_norm", partial(_check_fused_norm, work)


def halves_stream(device: torch.device, dtype: torch.dtype) -> bool:
    """Its rounding is worth it only where memory's bandwidth bounds the step. In fp16 it would overflow."""
    return capability(device) > 0 and dtype == torch.bfloat16


def offers_flash_3(work: Workload) -> bool:
    """It takes the place of PyTorch's flash kernel for the whole process, and has no dropout."""
    return capability(work.device) == 9 and not work.dropout and find_spec("flash_attn_interface") is not None


def use_flash_3(work: Workload) -> None:
    torch_attention.activate_flash_attention_impl("FA3")
    check_flash_attention(work)


def drop_flash_3() -> None:
    if torch_attention.current_flash_attention_impl() == "FA3":
        torch_attention.restore_flash_attention_impl()


def check_flash_attention(work: Workload) -> None:
    for causal, window in [(False, None), (True, None), (False, 5), (True, 5)]:
        _check_attention(work, Kernels(flash_attention=True), AttentionConfig(0.1, causal, window=window))


def _check_padded_attention(work: Workload) -> None:
    for causal in (False, True):
        _check_attention(work, Kernels(padded_attention=True), AttentionConfig(0.1, causal))


def _check_attention(work: Workload, kernels: Kernels, config: AttentionConfig) -> None:
    padded, longest = kernels.padded_attention, 160

    def attended(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None, *, dropout: float = 0.0) -> Tensor:
        layout = plan_layout(_LENGTHS, q.device, padded=padded and q.device == work.device)
        return attend(q, k, v, layout, replace(config, bias=bias, dropout=dropout))

    shapes = [(int(_LENGTHS.sum()), heads, work.head_size) for heads in (4, 2, 2)] + padded * [(4, longest, longest)]
    _compare(work, kernels, attended, shapes)
    if work.dropout:  # some GPUs take it only for narrow heads
        with using_kernels(work.device, kernels), torch.random.fork_rng([]):
            results = _results(partial(attended, dropout=work.dropout), shapes, work.dtype, work.device, work.dtype)
        if not all(each.isfinite().all() for each in results):
            raise Mismatch("with dropout, its results are not finite")


def _check_fused_loss(work: Workload) -> None:
    labels, width, size = 5, 16, 9001  # more than one of the kernel's blocks, and an odd number

    def losses(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        layer, targets = OutputLayer(weight / 2, bias, work.cap), torch.arange(labels, device=hidden.device) * 2250
        weights = torch.linspace(0.2, 1, labels, device=hidden.device)
        teacher = Teacher(hidden.detach().flip(0), layer._replace(weight=layer.weight.detach()), 0.5, 2.0)
        sums = [linear_cross_entropy(hidden, layer, targets, weights, each)[None] for each in (None, teacher)]
        return torch.cat([*sums, linear_log_probs(hidden, layer, targets)])

    def with_spikes(hidden: Tensor, weight: Tensor) -> Tensor:
        spikes = torch.zeros(size)  # far above the targets' logits, so that a row is rescaled in each block
        spikes[[100, 8500]] = torch.tensor([32.0, 64.0])
        layer = OutputLayer(weight / 8, spikes.to(weight), work.cap)
        return linear_log_probs(hidden, layer, torch.arange(labels, device=hidden.device) * 2250)

    _compare(work, Kernels(fused_loss=True), losses, [(labels, width), (size, width), (size,)])
    _compare(work, Kernels(fused_loss=True), with_spikes, [(labels, width), (size, width)])


def _check_fp32_products(work: Workload) -> None:
    a, b = (each.to(work.dtype) for each in _random([(48, 64), (32, 64)]))
    with using_kernels(work.device, Kernels(fp32_products=True)):
        own = a.to(work.device), b.to(work.device)
        twice = fp32_product(*own, total=fp32_product(*own))
        with_a_vector = fp32_product(own[0].T.contiguous().T, own[1][:1])  # as a bias's gradient is taken
    _require_close(with_a_vector.cpu(), a.float() @ b[:1].float().T, _TOLERANCE[torch.float32])
    _require_close(twice.cpu(), 2 * a.float() @ b.float().T, _TOLERANCE[torch.float32])


def _check_fused_gelu(work: Workload) -> None:
    from accel_train.kernels.triton_gelu import gelu_backward_product

    grad, weight, x = (each.to(work.dtype) for each in _random([(150, 80), (80, 144), (150, 144)]))  # no whole tiles
    for approximate, laid_out in [("none", weight), ("tanh", weight.T.contiguous().T)]:  # as in BERT and in GPT-2
        wanted = torch.ops.aten.gelu_backward(grad.float() @ weight.float(), x.float(), approximate=approximate)
        for in_one in (False, True):
            got = gelu_backward_product(*(each.to(work.device) for each in (grad, laid_out, x)), approximate, in_one)
            for ours, theirs in zip(got, (wanted, wanted.sum(0)), strict=True):
                _require_close(ours.float().cpu(), theirs, _TOLERANCE[work.dtype])


def _check_fused_norm(work: Workload) -> None:
    from accel_train.kernels.triton_norm import LEVELS, WIDEST, add_norm, add_norm_backward, bands

    width, rate = min(work.norm_width, WIDEST), 0.25
    rows = 1 + 4 * bands(2**30, width, multiprocessors(work.device))  # so each backward program takes several turns
    seed, ones = torch.tensor([2**40 + 1], device=work.device), torch.ones(rows, width, device=work.device)
    fused = partial(add_norm, seed=seed, dropped=int(rate * LEVELS), eps=0.1)
    keep = fused(ones, 0 * ones, ones[0], ones[0])[1].cpu() > 0
    if not abs(float(keep.float().mean()) - (1 - rate)) <= 3 / keep.numel() ** 0.5:
        raise Mismatch("it drops out at another rate")

    def normed(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if kernels_on(x.device).fused_norm:
            return fused(x, residual, weight.float(), bias.float())[0]
        return F.layer_norm(x * keep / (1 - rate) + residual, [width], weight, bias, 0.1)

    _compare(work, Kernels(fused_norm=True), normed, [(rows, width), (rows, width), (width,), (width,)])
    x, grad = (each.to(work.device, work.dtype) for each in _random([(rows, width)] * 2))
    d_x, _, sums = add_norm_backward(grad, *fused(x, x, ones[0], ones[0])[1:], ones[0], seed, int(rate * LEVELS))
    _require_close(sums[2].cpu(), d_x.float().sum(0).cpu(), _TOLERANCE[work.dtype])


def _compare(
    work: Workload, kernels: Kernels, function: Callable[..., Tensor], shapes: Sequence[Sequence[int]]
) -> None:
    """Compares the function's output and gradients with those that a CPU gives for the same inputs."""
    with using_kernels(_CPU, Kernels()):
        wanted = _results(function, shapes, work.dtype, _CPU, torch.float32)
    with using_kernels(work.device, kernels):
        got = _results(function, shapes, work.dtype, work.device, work.dtype)
    for ours, theirs in zip(got, wanted, strict=True):
        _require_close(ours, theirs, _TOLERANCE[work.dtype])


@torch.enable_grad()
def _results(
    function: Callable[..., Tensor],
    shapes: Sequence[Sequence[int]],
    rounding: torch.dtype,
    device: torch.device,
    dtype: torch.dtype,
) -> list[Tensor]:
    inputs = [each.to(rounding).to(device, dtype).requires_grad_() for each in _random(shapes)]
    output = function(*inputs)
    gradients = torch.autograd.grad(output, inputs, _random([output.shape])[0].to(output))
    return [each.detach().float().cpu() for each in (output, *gradients)]


def _random(shapes: Sequence[Sequence[int]]) -> list[Tensor]:
    generator = torch.Generator().manual_seed(len(shapes))
    return [torch.randn(*shape, generator=generator) for shape in shapes]


def _require_close(got: Tensor, wanted: Tensor, tolerance: float) -> None:
    if not (error := (got - wanted).norm() / wanted.norm()) <= tolerance:
        raise Mismatch(f"its result is off by {error:.0e}")

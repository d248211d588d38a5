"""Each kernel against the stock operations that it replaces, forward and backward, at GPT-2's sizes."""

from collections.abc import Callable

import numpy as np
import torch
from common import compare, describe, workload
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import GPT2Config
from transformers.activations import NewGELUActivation
from transformers.models.t5.modeling_t5 import T5LayerNorm

from accel_train.distributed.hardware import Hardware, tune_process
from accel_train.distributed.world import World
from accel_train.kernels.attention import AttentionConfig, attend
from accel_train.kernels.checks import Workload, kernel_checks
from accel_train.kernels.cross_entropy import OutputLayer, linear_cross_entropy
from accel_train.kernels.layout import plan_layout
from accel_train.kernels.switches import Kernels, use_kernels
from accel_train.models.fused_modules import fuse_modules

HARDWARE = Hardware.choose(World().device, workload("causal_lm").settings, GPT2Config())
COPIES = 8 if HARDWARE.device.type == "cuda" else 1
WIDTH, HEADS, VOCABULARY, DROPOUT = 768, 12, 50257, 0.1


def random(*shape: int, dtype: torch.dtype = HARDWARE.dtype) -> Tensor:
    return torch.randn(shape, device=HARDWARE.device, dtype=dtype).mul_(0.1).requires_grad_()


def both_ways(forward: Callable[..., Tensor], *inputs: Tensor) -> Callable[[], object]:
    def run() -> object:
        with HARDWARE.autocast():
            output = forward(*inputs)
        return torch.autograd.grad(output, inputs, torch.ones_like(output))

    return run


def attention(name: str, lengths: list[int]) -> None:
    lengths = lengths * COPIES
    layout, pattern = (
        plan_layout(np.array(lengths), HARDWARE.device),
        AttentionConfig(0.125, causal=True, dropout=DROPOUT),
    )
    flat = [random(sum(lengths), HEADS, 64) for _ in "qkv"]
    padded = [random(len(lengths), HEADS, max(lengths), 64) for _ in "qkv"]
    ours = both_ways(lambda *qkv: attend(*qkv, layout, pattern), *flat)
    stock = both_ways(lambda *qkv: F.scaled_dot_product_attention(*qkv, None, DROPOUT, is_causal=True), *padded)
    compare(f"causal attention, {name}", ours, stock, rounds=5)


def cross_entropy() -> None:
    hidden, weight = random(512 * COPIES, WIDTH), random(VOCABULARY, WIDTH, dtype=torch.float32)
    targets = torch.randint(VOCABULARY, [len(hidden)], device=HARDWARE.device)
    weights = torch.ones(len(hidden), device=HARDWARE.device)
    ours = both_ways(lambda x, w: linear_cross_entropy(x, OutputLayer(w), targets, weights), hidden, weight)
    stock = both_ways(lambda x, w: F.cross_entropy(F.linear(x, w).float(), targets), hidden, weight)
    compare("output layer and cross-entropy", ours, stock, rounds=3)


def leaf(name: str, make: Callable[[], nn.Module], width: int) -> None:
    (ours, stock), x = (nn.Sequential(make()).to(HARDWARE.device) for _ in range(2)), random(2048 * COPIES, width)
    fuse_modules(ours)
    compare(name, both_ways(ours, x), both_ways(stock, x), rounds=10)


if __name__ == "__main__":
    tune_process(HARDWARE.device)
    describe(HARDWARE)
    checks = dict(kernel_checks(Workload.of(GPT2Config(), HARDWARE.device, HARDWARE.dtype)))
    for check in checks.values():
        check()
    use_kernels(HARDWARE.device, Kernels(**dict.fromkeys(checks, True)))
    attention("1,024 tokens each", [1024, 1024])
    attention("150 to 380 tokens, against padding", [380, 330, 300, 260, 240, 200, 170, 150])
    cross_entropy()
    leaf("dropout", lambda: nn.Dropout(DROPOUT), WIDTH)
    leaf("GELU", NewGELUActivation, 4 * WIDTH)
    leaf("RMS norm", lambda: T5LayerNorm(WIDTH), WIDTH)

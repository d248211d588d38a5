"""The fused LayerNorm under Triton's interpreter, and the calls that a compiled layer gives up for it."""

from functools import partial

import pytest
import torch
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from accel_train.kernels import triton_norm
from accel_train.kernels.rewrites import rewriting_options
from accel_train.kernels.switches import Kernels
from accel_train.training.compiling import Compiler

KERNELS = Kernels(fused_norm=True)
IDS, FROZEN = torch.tensor([[2, 0, 0]]), torch.ones(16)


def kept(rows, width, seed, rate):
    ones = torch.ones(rows, width)
    return triton_norm.add_norm(ones, 0 * ones, ones[0], ones[0], seed, int(rate * triton_norm.LEVELS), 1.0)[1] > 0


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize(("rows", "width", "rate"), [(37, 70, 0.25), (1, 300, 0.5), (5, 256, 0.0), (3, 8, 1.0)])
def test_the_result_and_its_gradients_are_the_plain_ones(rows, width, rate):
    torch.manual_seed(0)
    x, residual, weight, bias = given = leaves((rows, width), (rows, width), width, width)
    seed, probe, dropped = torch.tensor([2**50]), torch.randn(width, rows).T, int(rate * triton_norm.LEVELS)
    gain = kept(rows, width, seed, rate) / (1 - rate) if rate < 1 else 0
    wanted = F.layer_norm(x * gain + residual, [width], weight, bias, 0.1)
    got, total, moments = triton_norm.add_norm(*given, seed, dropped, 0.1)
    gradients = torch.autograd.grad(wanted, given, probe)
    torch.testing.assert_close((got, torch.autograd.grad(got, given, probe)), (wanted, gradients))
    sums = triton_norm.add_norm_backward(probe, total, moments, weight.detach(), seed, dropped)[2]
    torch.testing.assert_close(sums[2], gradients[0].sum(0))


def test_each_element_is_dropped_out_at_the_rate_and_on_its_own():
    one, other = (kept(64, 512, torch.tensor([seed]), 0.25).float() for seed in (1, 1 + 2**32))
    assert one.view(-1, 8).mean(0).tolist() == pytest.approx([0.75] * 8, abs=0.03)
    for neighbours in (other, one.roll(1, 0), *(one.roll(shift, 1) for shift in (1, 2, 4, 8, 256))):
        assert (one * neighbours).mean() == pytest.approx(0.75**2, abs=0.012)


def normed(total, weight, bias):
    return F.layer_norm(total, weight.shape, weight, bias).to(total.dtype)


def changed_in_place(x, y, w, b):
    (y := y.clone()).mul_(2)
    return normed(x + y, w, b)


@pytest.mark.parametrize(
    ("function", "is_fused"),
    [
        pytest.param(lambda x, y, w, b: normed(x + y, w, b), True, id="a sum"),
        pytest.param(lambda x, y, w, b: normed(y + F.dropout(x, 0.5, False), w, b), True, id="no dropout"),
        pytest.param(lambda x, y, w, b: normed(y + F.dropout(x, 1.0), w, b), True, id="dropout of the second term"),
        pytest.param(changed_in_place, True, id="after a call that nothing reads"),
        pytest.param(lambda x, y, w, b: normed(z := x + y, w, b) + z, False, id="a sum that is kept"),
        pytest.param(lambda x, y, w, b: normed(x + y[:, :1], w, b), False, id="a broadcast"),
        pytest.param(lambda x, y, w, b: normed(x + 1, w, b), False, id="a number"),
        pytest.param(lambda x, y, w, b: normed(x + y.float(), w, b), False, id="a stream in fp32"),
        pytest.param(lambda x, y, w, b: normed(x + y, w, None), False, id="no bias"),
        pytest.param(lambda x, y, w, b: normed(x + F.embedding(IDS, y[0]), w, b), False, id="a table's rows"),
        pytest.param(lambda x, y, w, b: normed(x + y, FROZEN, b), False, id="a frozen norm"),
        pytest.param(lambda x, y, w, b: normed(x + y, w + 1, b), False, id="a weight that is computed"),
    ],
)
def test_only_a_norm_of_a_sum_that_nothing_else_reads_is_fused(function, is_fused):
    def backend(graph, _inputs):
        rewriting_options(KERNELS)["pre_grad_custom_pass"](graph.graph)
        targets.extend(node.target for node in graph.graph.nodes)
        graph.recompile()
        return graph

    torch._dynamo.reset()
    torch.manual_seed(0)
    targets, given = [], [*leaves((1, 3, 16), (1, 3, 16), dtype=torch.bfloat16), *leaves(16, 16)]
    torch.testing.assert_close(torch.compile(function, backend=backend)(*given), function(*given), rtol=0.03, atol=0.03)
    assert (triton_norm.dropout_add_norm in targets) == is_fused != (F.layer_norm in targets)


@pytest.mark.slow
@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_seed_repeats_the_compiled_masks_in_every_pass(monkeypatch, checkpointed):
    def block(x, y, w, b):
        return torch.stack([normed(F.dropout(each, 0.5) + 0 * each, w, b) for each in (x, y)])

    def masks(seed):
        torch.manual_seed(seed)
        result = compiled(x, y, w, b)
        if result.requires_grad:
            gradients = torch.stack(torch.autograd.grad(result, (x, y), torch.randn_like(result)))
            assert torch.equal(gradients != 0, result > 0)
        return result > 0

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    torch._dynamo.reset()
    x, y = (torch.ones(1, 6, 64, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    w, b = (torch.nn.Parameter(each(64)) for each in (torch.ones, torch.zeros))
    plain = partial(checkpoint, block, use_reentrant=False) if checkpointed else block
    compiled = Compiler({}, required=True).compiled(plain, graphs=False, rewrites=KERNELS)
    first = masks(0)
    with torch.profiler.profile() as profile:
        assert torch.equal(masks(0), first)
    assert {each.key: each.count for each in profile.key_averages()}["accel_train::add_norm"] == 2 + 2 * checkpointed
    assert not torch.equal(masks(1), first)
    assert not torch.equal(*first)
    with torch.no_grad():
        assert torch.equal(masks(0), first)

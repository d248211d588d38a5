import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional as F

from accel_train.kernels import banded_attention, matmul
from accel_train.kernels.attention import AttentionConfig, attend
from accel_train.kernels.dropout import dropout
from accel_train.kernels.layout import plan_layout

pytestmark = pytest.mark.quick

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
KINDS = ["full", "causal", "window", "causal window", "across"]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def with_gradients(output, *inputs):
    probe = torch.linspace(0.5, 1.5, output.numel()).view(output.shape).to(output)
    return output, *torch.autograd.grad(output, [each for each in inputs if each is not None], probe)


def plain_attention(q, k, v, pattern):
    """One sequence, [length, heads, dim], from the definition."""
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q, k) * pattern.scale
    if pattern.bias is not None:
        scores = scores + pattern.bias[:, : len(q), : len(k)]
    behind = torch.arange(len(q), device=q.device)[:, None] - torch.arange(len(k), device=q.device)
    hidden = ((behind < 0) & pattern.causal) | (behind.abs() >= (pattern.window or 10**6))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), v)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("lengths", [[1], [8, 8, 8], [8, 8, 3], [1, 40, 7, 33, 6, 1]])
@pytest.mark.parametrize("kind", [*KINDS, *(f"{kind} dropout" for kind in KINDS), "bias", "causal bias"])
def test_attention_equals_each_sequence_alone(device, padded, lengths, kind, monkeypatch):
    monkeypatch.setattr(banded_attention, "_BAND", 4)
    key_lengths = [2 + (3 * length) % 11 for length in lengths] if "across" in kind else lengths
    q = torch.randn(sum(lengths), 4, 8, device=device, requires_grad=True)
    k, v = (torch.randn(sum(key_lengths), 2, 8, device=device, requires_grad=True) for _ in "kv")
    layout = plan_layout(
        np.array(lengths), q.device, np.array(key_lengths) if "across" in kind else None, padded=padded
    )
    bias = torch.randn(4, *[layout.keys.longest] * 2, device=device, requires_grad=True) if "bias" in kind else None
    rate = 1e-9 if "dropout" in kind and device == "cpu" else 0  # drops nothing, but takes the banded kernel
    pattern = AttentionConfig(0.3, "causal" in kind, rate, window=3 if "window" in kind else None, bias=bias)

    sequences = zip(q.split(lengths), k.split(key_lengths), v.split(key_lengths), strict=True)
    expected = torch.cat([plain_attention(*each, pattern) for each in sequences])
    got = attend(q, k, v, layout, pattern)
    torch.testing.assert_close(with_gradients(got, q, k, v, bias), with_gradients(expected, q, k, v, bias))


@pytest.mark.parametrize("causal", [False, True])
def test_attention_with_dropout_on_a_mac_does_without_the_fused_kernel(monkeypatch, causal):
    q, k, v = (torch.randn(12, 2, 8, requires_grad=True) for _ in "qkv")
    pattern, layout = AttentionConfig(0.3, causal, dropout=1e-9), plan_layout(np.array([7, 5]), q.device)
    sequences = zip(*(each.split([7, 5]) for each in (q, k, v)), strict=True)
    expected = torch.cat([plain_attention(*each, pattern) for each in sequences])
    monkeypatch.delattr(torch.nn.functional, "scaled_dot_product_attention")
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_mps", True)
    got = attend(q, k, v, layout, pattern)
    monkeypatch.undo()
    torch.testing.assert_close(with_gradients(got, q, k, v), with_gradients(expected, q, k, v))


def test_attention_drops_out_at_its_rate():
    q, v = torch.zeros(64 * 32, 2, 32), torch.eye(32).repeat(64, 1)[:, None].expand(-1, 2, -1)
    weights = attend(q, q, v, plan_layout(np.full(64, 32), q.device), AttentionConfig(1.0, dropout=0.25))
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.005)
    assert weights.max() == pytest.approx(1 / 32 / 0.75)


def test_the_gradient_of_attention_follows_its_dropout_mask(monkeypatch):
    monkeypatch.setattr(banded_attention, "_BAND", 2)
    layout = plan_layout(np.array([6, 5]), torch.device("cpu"))
    inputs = [torch.randn(*shape, dtype=torch.float64).requires_grad_() for shape in [*[(11, 1, 2)] * 3, (1, 6, 6)]]

    def attended(q, k, v, bias):
        torch.default_generator.manual_seed(1)
        return attend(q, k, v, layout, AttentionConfig(0.7, causal=True, dropout=0.3, bias=bias))

    assert torch.autograd.gradcheck(attended, inputs)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_its_rate_and_the_mean_and_follows_the_seed(rate):
    x = torch.ones(999, 1001, requires_grad=True)
    y = dropout(x, rate)
    assert (y == 0).float().mean() == pytest.approx(rate, abs=0.002)
    assert y.max().item() == pytest.approx(1 / (1 - rate), rel=1e-4)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y)
    assert not torch.equal(dropout(x, rate), y)
    torch.manual_seed(0)
    assert torch.equal(dropout(x, rate), y)


def test_dropout_at_its_extremes():
    assert (dropout(torch.ones(5), 0).sum(), dropout(torch.ones(5), 1).sum()) == (5, 0)
    assert dropout(torch.ones(0, 3), 0.1).shape == (0, 3)


@pytest.mark.parametrize("transposed", [False, True])
def test_onednn_gives_the_same_linear_layer(transposed, monkeypatch):
    monkeypatch.setattr(matmul, "_use_onednn", True)
    x, stored, bias = (torch.randn(*shape).div_(8).requires_grad_() for shape in [(1, 301, 256), (256, 256), (256,)])
    with torch.profiler.profile() as profile:
        got = with_gradients(matmul.linear(x, stored, bias, transposed=transposed), x, stored, bias)
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3
    torch.testing.assert_close(
        got, with_gradients(F.linear(x, stored.T if transposed else stored, bias), x, stored, bias)
    )


@pytest.mark.parametrize("transposed", [False, True])
def test_a_working_copy_gives_what_autocast_gives(transposed):
    x, stored, bias = (torch.randn(*shape).requires_grad_() for shape in [(1, 9, 16), (16, 16), (16,)])
    working = stored.detach().bfloat16()
    with torch.autocast("cpu", torch.bfloat16):
        got = matmul.linear(x, stored, bias, working, transposed=transposed)
        wanted = F.linear(x, stored.T if transposed else stored, bias)
    torch.testing.assert_close(with_gradients(got, x, stored, bias), with_gradients(wanted, x, stored, bias))
    assert matmul.linear(x, stored, bias, working, transposed=transposed).dtype == torch.float32


@pytest.mark.parametrize("half", [False, True])
def test_a_transposed_layer_keeps_no_weight_that_zero_3_has_released(half):
    weight, x = torch.nn.Parameter(torch.randn(8, 8)), torch.randn(3, 8, requires_grad=True)
    gathered, again = StorageWeakRef(weight.untyped_storage()), weight.detach().clone()
    with torch.autocast("cpu", torch.bfloat16, enabled=half):
        output = matmul.linear(x, weight, None, transposed=True)
    weight.data = torch.empty(0)
    kept = [each.numel() for each in output.grad_fn.next_functions[0][0].saved_tensors]
    assert (gathered.expired(), kept) == (True, [24, 0])
    weight.data = again
    torch.testing.assert_close(torch.autograd.grad(output.sum(), x)[0][0], again.sum(1), atol=0.05, rtol=0)

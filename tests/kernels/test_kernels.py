import numpy as np
import pytest
import torch
from torch.nn import functional as F

from accel_train.kernels import attention, cross_entropy, matmul
from accel_train.kernels.attention import AttentionConfig, attend
from accel_train.kernels.cross_entropy import linear_cross_entropy, linear_log_probs, linear_scores
from accel_train.kernels.dropout import dropout
from accel_train.kernels.layout import plan_layout
from accel_train.models.fast_path import check_flash_attention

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
@pytest.mark.parametrize("lengths", [[1], [8, 8, 8], [8, 8, 3], [1, 40, 7, 33, 6, 1]])
@pytest.mark.parametrize("kind", [*KINDS, *(f"{kind} dropout" for kind in KINDS), "bias", "causal bias"])
def test_attention_equals_each_sequence_alone(device, lengths, kind, monkeypatch):
    monkeypatch.setattr(attention, "_BAND", 4)
    key_lengths = [2 + (3 * length) % 11 for length in lengths] if "across" in kind else lengths
    q = torch.randn(sum(lengths), 4, 8, device=device, requires_grad=True)
    k, v = (torch.randn(sum(key_lengths), 2, 8, device=device, requires_grad=True) for _ in "kv")
    bias = torch.randn(4, 40, 40, device=device, requires_grad=True) if "bias" in kind else None
    rate = 1e-9 if "dropout" in kind and device == "cpu" else 0  # drops nothing, but takes the banded kernel
    pattern = AttentionConfig(0.3, "causal" in kind, rate, window=3 if "window" in kind else None, bias=bias)
    layout = plan_layout(np.array(lengths), q.device, np.array(key_lengths) if "across" in kind else None)

    sequences = zip(q.split(lengths), k.split(key_lengths), v.split(key_lengths), strict=True)
    expected = torch.cat([plain_attention(*each, pattern) for each in sequences])
    got = attend(q, k, v, layout, pattern)
    torch.testing.assert_close(with_gradients(got, q, k, v, bias), with_gradients(expected, q, k, v, bias))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_flash_kernel_agrees_with_the_grouped_one(dtype):
    assert check_flash_attention(torch.device("cuda"), dtype) is None


def test_attention_drops_out_at_its_rate():
    q, v = torch.zeros(64 * 32, 2, 32), torch.eye(32).repeat(64, 1)[:, None].expand(-1, 2, -1)
    weights = attend(q, q, v, plan_layout(np.full(64, 32), q.device), AttentionConfig(1.0, dropout=0.25))
    assert (weights == 0).float().mean() == pytest.approx(0.25, abs=0.005)
    assert weights.max() == pytest.approx(1 / 32 / 0.75)


def test_the_gradient_of_attention_follows_its_dropout_mask(monkeypatch):
    monkeypatch.setattr(attention, "_BAND", 2)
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


def head_case(labels, device="cpu", biased=True):
    hidden, weight, bias = (torch.randn(*shape, device=device) for shape in [(labels, 16), (101, 16), (101,)])
    leaves = (hidden.requires_grad_(), weight.mul_(0.3).requires_grad_(), bias.requires_grad_() if biased else None)
    targets, weights = torch.randint(101, (labels,), device=device), torch.rand(labels, device=device)
    return leaves, targets, weights, F.cross_entropy(F.linear(*leaves), targets, reduction="none") @ weights


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("labels", [0, 1, 50])
def test_linear_cross_entropy_in_chunks_equals_the_plain_one(device, biased, labels, monkeypatch):
    for name, logits in [("_CHUNK_ON_CPU", 1000), ("_CHUNK_ON_GPU", 1000), ("_PIECE_ON_CPU", 300)]:
        monkeypatch.setattr(cross_entropy, name, logits)
    monkeypatch.setattr(matmul, "_COLUMNS_FOR_MKL", 12)
    leaves, targets, weights, expected = head_case(labels, device, biased)
    loss = linear_cross_entropy(*leaves, targets, weights)
    torch.testing.assert_close(with_gradients(loss, *leaves), with_gradients(expected, *leaves))
    losses, guesses = linear_scores(*leaves, targets)
    torch.testing.assert_close((losses @ weights, guesses), (expected.detach(), F.linear(*leaves).argmax(1)))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_linear_cross_entropy_in_half_precision(device, dtype, tolerance):
    leaves, targets, weights, expected = head_case(300, device)
    with torch.autocast(device, dtype):
        loss = linear_cross_entropy(*leaves, targets, weights)
    for got, wanted in zip(with_gradients(loss, *leaves), with_gradients(expected, *leaves), strict=True):
        assert 0 < (got - wanted).norm() / wanted.norm() < tolerance


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(None, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 2e-3)])
def test_log_probabilities_take_any_gradient_for_each_row(device, dtype, tolerance, monkeypatch):
    for name in ("_CHUNK_ON_CPU", "_CHUNK_ON_GPU"):
        monkeypatch.setattr(cross_entropy, name, 5000)
    leaves, targets, weights, _ = head_case(300, device)
    probe = (weights - 0.5) * 2**16  # as under a loss scale
    with torch.autocast(device, dtype, enabled=dtype is not None):
        ours = linear_log_probs(*leaves, targets)
    theirs = -F.cross_entropy(F.linear(*leaves), targets, reduction="none")
    results = ([each, *torch.autograd.grad(each, leaves, probe)] for each in (ours, theirs))
    for got, wanted in zip(*results, strict=True):
        assert (got - wanted).norm() / wanted.norm() < tolerance


@pytest.mark.parametrize("transposed", [False, True])
def test_onednn_gives_the_same_linear_layer(transposed, monkeypatch):
    monkeypatch.setattr(matmul, "_use_onednn", True)
    x, stored, bias = (torch.randn(*shape).div_(8).requires_grad_() for shape in [(1, 301, 256), (256, 256), (256,)])
    weight = stored.T if transposed else stored
    with torch.profiler.profile() as profile:
        got = with_gradients(matmul.linear(x, weight, bias), x, stored, bias)
    assert [event.name for event in profile.events()].count("mkldnn::_linear_pointwise") == 3
    torch.testing.assert_close(got, with_gradients(F.linear(x, weight, bias), x, stored, bias))

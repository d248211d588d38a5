"""The loss, in plain PyTorch operations and in Triton's kernel, against its definition."""

import pytest
import torch
from torch.nn import functional as F

from accel_train.kernels import cross_entropy, matmul
from accel_train.kernels.cross_entropy import (
    OutputLayer,
    Teacher,
    linear_cross_entropy,
    linear_log_probs,
    linear_scores,
)
from accel_train.kernels.switches import Kernels, using_kernels

PRECISIONS = [(None, 1e-5), (torch.bfloat16, 2e-2), (torch.float16, 2e-3)]


@pytest.fixture(
    params=[
        pytest.param(("cpu", False), id="plain", marks=pytest.mark.quick),
        pytest.param(("cpu", True), id="interpreted"),
        pytest.param(("cuda", False), id="cuda", marks=pytest.mark.gpu),
        pytest.param(("cuda", True), id="triton", marks=pytest.mark.gpu),
    ]
)
def device(request, monkeypatch):
    """A device, on which the loss takes several chunks, pieces and blocks."""
    name, fused = request.param
    for constant, logits in [("_CHUNK", 1000), ("_FUSED_CHUNK", 1000), ("_PIECE_ON_CPU", 300)]:
        monkeypatch.setattr(cross_entropy, constant, logits)
    monkeypatch.setattr(matmul, "_COLUMNS_FOR_MKL", 12)
    if fused:
        monkeypatch.setattr("accel_train.kernels.triton_softmax._BLOCK", 64)
    torch.manual_seed(0)
    with using_kernels(torch.device(name), Kernels(fused_loss=fused, fp32_products=fused and name == "cuda")):
        yield name


def case(labels, device, biased=True, cap=None, width=16):
    hidden, weight, bias = (torch.randn(*shape, device=device) for shape in [(labels, width), (101, width), (101,)])
    layer = OutputLayer(weight.mul_(0.3).requires_grad_(), bias.requires_grad_() if biased else None, cap)
    return hidden.requires_grad_(), layer, torch.randint(101, (labels,), device=device)


def logits_of(hidden, layer):
    logits = F.linear(hidden, layer.weight, layer.bias)
    return layer.cap * torch.tanh(logits / layer.cap) if layer.cap else logits


def assert_alike(ours, theirs, hidden, layer, tolerance, probe=None):
    leaves = [each for each in (hidden, layer.weight, layer.bias) if each is not None]
    results = ([each, *torch.autograd.grad(each, leaves, probe)] for each in (ours, theirs))
    for got, wanted in zip(*results, strict=True):
        assert got.shape == wanted.shape
        assert (got - wanted).norm() <= tolerance * wanted.norm()


@pytest.mark.parametrize(("biased", "cap"), [(False, None), (False, 2.0), (True, None), (True, 2.0)])
@pytest.mark.parametrize("labels", [0, 1, 20])
def test_the_loss_and_the_scores_are_the_plain_ones(device, biased, cap, labels):
    (hidden, layer, targets), weights = case(labels, device, biased, cap), torch.rand(labels, device=device)
    logits = logits_of(hidden, layer)
    each = F.cross_entropy(logits, targets, reduction="none")
    torch.testing.assert_close(linear_scores(hidden, layer, targets), (each.detach(), logits.argmax(1)))
    assert_alike(3 * linear_cross_entropy(hidden, layer, targets, weights), 3 * each @ weights, hidden, layer, 1e-6)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS[1:])
def test_the_loss_in_half_precision(device, dtype, tolerance, biased):
    (hidden, layer, targets), weights = case(30, device, biased), torch.rand(30, device=device)
    with torch.autocast(device, dtype):
        loss = linear_cross_entropy(hidden, layer, targets, weights)
    expected = F.cross_entropy(logits_of(hidden, layer), targets, reduction="none") @ weights
    assert loss != expected
    assert_alike(loss, expected, hidden, layer, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
def test_log_probabilities_take_any_gradient_for_each_row(device, dtype, tolerance):
    hidden, layer, targets = case(30, device)
    probe = (torch.rand(30, device=device) - 0.5) * 2**16  # as under a loss scale
    with torch.autocast(device, dtype, enabled=dtype is not None):
        ours = linear_log_probs(hidden, layer, targets)
    theirs = -F.cross_entropy(logits_of(hidden, layer), targets, reduction="none")
    assert_alike(ours, theirs, hidden, layer, tolerance, probe)


@pytest.mark.parametrize(("weight", "temperature", "cap"), [(0.3, 2.0, None), (1.0, 0.5, 3.0)])
@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS[:2])
def test_distillation_mixes_in_the_divergence_from_a_wider_teacher(device, weight, temperature, cap, dtype, tolerance):
    (hidden, layer, targets), weights = case(12, device, cap=cap), torch.rand(12, device=device)
    teacher = Teacher(*case(12, device, cap=cap and 2 * cap, width=24)[:2], weight, temperature)
    with torch.autocast(device, dtype, enabled=dtype is not None):
        loss = linear_cross_entropy(hidden, layer, targets, weights, teacher)
    logits, taught = logits_of(hidden, layer), logits_of(teacher.hidden, teacher.layer).detach()
    log_p, log_q = ((each / temperature).log_softmax(1) for each in (logits, taught))
    hard, soft = F.cross_entropy(logits, targets, reduction="none"), (log_q.exp() * (log_q - log_p)).sum(1)
    assert_alike(loss, ((1 - weight) * hard + weight * temperature**2 * soft) @ weights, hidden, layer, tolerance)


@pytest.mark.parametrize("peaks", [{90: 25}, {90: 300}, {3: 100, 70: 125, 100: 126}, {5: -1e4}, {5: 200}])
def test_logits_far_above_or_below_the_targets_do_not_overflow(device, peaks):
    hidden, layer, _ = case(4, device)
    bias, targets = torch.zeros(101, device=device), torch.tensor([5, 5, 70, 100], device=device)
    bias[list(peaks)] = bias.new_tensor(list(peaks.values()))
    loss = linear_cross_entropy(hidden, layer._replace(bias=bias), targets, torch.ones(4, device=device))
    expected = F.cross_entropy(logits_of(hidden, layer._replace(bias=bias)), targets, reduction="sum")
    assert_alike(loss, expected, hidden, layer._replace(bias=None), 1e-5)


def test_the_kernel_gives_no_number_for_a_target_outside_the_vocabulary():
    hidden, layer, _ = case(3, "cpu")
    with using_kernels(hidden.device, Kernels(fused_loss=True)):
        assert linear_scores(hidden, layer, torch.tensor([-100, 100, 101]))[0].isnan().tolist() == [True, False, True]
        for target in (-100, 101):
            assert linear_cross_entropy(
                hidden, layer._replace(bias=None), torch.full((3,), target), torch.ones(3)
            ).isnan()

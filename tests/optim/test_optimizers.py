import math
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from pydantic import ValidationError
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.optimization import Adafactor as StockAdafactor

from accel_train.optim import batched
from accel_train.registry import OPTIMIZERS, SCHEDULES

pytestmark = pytest.mark.quick

SHAPES = [(7, 5), (5,), (7, 5), (1, 3), (2, 3, 4), (7, 5), (5,), (), (4, 1), (2, 3, 4)]
CHOICES = [
    ("adamw", {}),
    ("sgd", {}),
    ("sgd", {"momentum": 0.9}),
    ("adafactor", {}),
    ("adafactor", {"beta1": 0.9, "scale_parameter": True}),
    ("openai_adam", {}),
]


def weights(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    parameters = [torch.randn(shape, generator=generator, dtype=dtype) for shape in SHAPES]
    parameters[1].zero_()  # a fresh bias, whose scale is the floor
    return [torch.nn.Parameter(parameter) for parameter in parameters]


def set_gradients(parameters, step):
    """Of sizes on both sides of any clip, with an unused row, an all-zero tensor, and a tensor that misses a step."""
    generator = torch.Generator().manual_seed(step)
    for index, parameter in enumerate(parameters):
        noise = torch.randn(parameter.shape, generator=generator, dtype=parameter.dtype)
        parameter.grad = noise * 10.0 ** ((index + step) % 4 - 2)
    parameters[0].grad[2] = 0
    parameters[3].grad.zero_()
    if step == 2:
        parameters[2].grad = None


def train(optimizer, parameters, steps):
    for step in steps:
        set_gradients(parameters, step)
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1, "clip_threshold": 0.5, "decay_rate": -0.5, "eps": (1e-3, 1e-3)},
        {"beta1": 0.9, "weight_decay": 0.1, "scale_parameter": True, "eps": (1e-30, 0.1)},
        {"lr": 1, "relative_step": True, "scale_parameter": True},
        {"lr": 1, "relative_step": True, "warmup_init": True, "weight_decay": 0.1},
    ],
)
def test_adafactor_is_that_of_transformers(options, dtype, monkeypatch):
    monkeypatch.setattr(batched, "_CPU_STACK", 70)  # splits the three [7, 5] matrices into two stacks
    choice = OPTIMIZERS["adafactor"](**{"lr": 0.05, **options})
    stock = choice.model_dump(exclude={"name", "max_grad_norm"}) | ({"lr": None} if choice.relative_step else {})
    ours, theirs = weights(dtype), weights(dtype)
    train(choice.build(ours), ours, range(1, 9))
    train(StockAdafactor(choice.groups(theirs), **stock), theirs, range(1, 9))
    rounding = 16 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours, theirs, rtol=rounding, atol=rounding)


def test_adafactor_shares_its_kernels_between_tensors_of_a_shape():
    class Kernels(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            self.count += not operation.is_view and any(map(on_device, args))
            return operation(*args, **kwargs or {})

    def on_device(argument):
        return any(map(on_device, argument)) if isinstance(argument, list) else getattr(argument, "is_meta", False)

    def kernels(tensors):
        parameters = [torch.nn.Parameter(torch.empty(8, 8, device="meta")) for _ in range(tensors)]
        for parameter in parameters:
            parameter.grad = torch.empty_like(parameter)
        optimizer = OPTIMIZERS["adafactor"]().build(parameters)
        optimizer.step()
        with Kernels() as counter:
            optimizer.step()  # on `meta`, reading a value back to the host would raise
        return counter.count

    assert 0 < kernels(1) == kernels(20)


@pytest.mark.parametrize("decay_vectors", [False, True])
@pytest.mark.parametrize("clip", [0, 1])
def test_openai_adam_follows_its_formula(decay_vectors, clip):
    lr, beta1, beta2, eps, decay = 0.05, 0.8, 0.95, 1e-2, 0.1
    choice = OPTIMIZERS["openai_adam"](
        lr=lr, betas=(beta1, beta2), eps=eps, weight_decay=decay, max_grad_norm=clip, decay_vectors=decay_vectors
    )
    ours, plain = weights(torch.float64), weights(torch.float64)
    train(choice.build(ours), ours, range(1, 7))

    moments = [(0, 0, 0)] * len(plain)
    for step in range(1, 7):
        set_gradients(plain, step)
        for index, parameter in enumerate(plain):
            if parameter.grad is None:
                continue
            torch.nn.utils.clip_grad_norm_(parameter, clip or math.inf)
            t, m, v = moments[index]
            t, m, v = t + 1, beta1 * m + (1 - beta1) * parameter.grad, beta2 * v + (1 - beta2) * parameter.grad**2
            moments[index] = t, m, v
            parameter.data -= lr * math.sqrt(1 - beta2**t) / (1 - beta1**t) * m / (v.sqrt() + eps)
            if parameter.ndim > 1 or decay_vectors:
                parameter.data *= 1 - lr * decay
    torch.testing.assert_close(ours, plain, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(("name", "options"), CHOICES)
def test_state_resumes_bit_for_bit_from_safetensors(name, options):
    choice = OPTIMIZERS[name](lr=0.05, weight_decay=0.1, **options)
    straight, resumed = weights(), weights()
    train(choice.build(straight), straight, range(1, 7))

    first, second = choice.build(resumed), choice.build(resumed)
    train(first, resumed, range(1, 4))
    state = first.state_dict()["state"]
    file = safetensors.torch.save({f"{index} {key}": state[index][key] for index in state for key in state[index]})
    loaded = second.state_dict()
    for label, tensor in safetensors.torch.load(file).items():
        index, key = label.split()
        loaded["state"].setdefault(int(index), {})[key] = tensor
    second.load_state_dict(loaded)
    train(second, resumed, range(4, 7))
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "options"), CHOICES)
def test_only_matrices_decay_at_the_rate_that_the_loop_sets(name, options):
    matrix, vector = torch.nn.Parameter(torch.ones(3, 3)), torch.nn.Parameter(torch.ones(3))
    optimizer = OPTIMIZERS[name](weight_decay=0.5, **options).build([vector, matrix])
    matrix.grad, vector.grad = torch.zeros(3, 3), torch.zeros(3)
    for group in optimizer.param_groups:
        group["lr"] = 0.5
    optimizer.step()
    assert matrix.unique().tolist() == [0.75]
    assert vector.unique().tolist() == [1]


@pytest.mark.parametrize(("name", "options"), CHOICES)
def test_state_floats_is_what_is_kept(name, options):
    choice, matrix = OPTIMIZERS[name](**options), torch.nn.Parameter(torch.ones(64, 64))
    optimizer = choice.build([matrix])
    matrix.grad = torch.ones(64, 64)
    optimizer.step()
    assert len(optimizer.param_groups) == 1
    assert sum(tensor.numel() for tensor in optimizer.state[matrix].values()) // 64**2 == choice.state_floats


def test_who_clips_and_who_can_be_sharded():
    choices = {name: OPTIMIZERS[name](max_grad_norm=2) for name, _ in CHOICES}
    assert [name for name, choice in choices.items() if choice.global_clip != 2] == ["openai_adam"]
    assert choices["openai_adam"].global_clip == 0
    assert [name for name, choice in choices.items() if choice.needs_whole_tensors] == ["adafactor", "openai_adam"]


@pytest.mark.parametrize(
    ("name", "options", "remedy"),
    [
        ("adafactor", {"warmup_init": True}, "optimizer.relative_step=true"),
        ("adafactor", {"relative_step": True}, "optimizer.lr=1,"),
        ("adafactor", {"eps": (1e-30, 0.1)}, "optimizer.scale_parameter=true"),
        ("openai_adam", {"decay_vectors": True}, "set a decay"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(name, options, remedy):
    with pytest.raises(ValidationError, match=remedy):
        OPTIMIZERS[name](**options)


@pytest.mark.parametrize("registry", [OPTIMIZERS, SCHEDULES])
def test_each_choice_knows_its_name(registry):
    assert [registry[name]().name for name in registry.names()] == registry.names()


def test_choices_are_checked_without_torch():
    script = "import sys, accel_train.optim.optimizers, accel_train.optim.schedules; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0

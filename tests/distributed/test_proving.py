"""The start-up check, and whole runs on a GPU's branches, with stand-ins for its kernels."""

import gpu_stand_ins
import pytest
import torch
from gpu_stand_ins import as_a_gpu
from support import assert_same_run, assert_trains_as_plain_pytorch, load, train
from torch.utils._python_dispatch import TorchDispatchMode

from accel_train.distributed import proving
from accel_train.distributed.backend import Backend, TorchBackend
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.world import World
from accel_train.kernels import checks, triton_gelu, triton_norm, triton_softmax
from accel_train.kernels.switches import Kernels, kernels_on
from accel_train.models import fast_path
from accel_train.models.fused_modules import WorkingWeights
from accel_train.models.kinds import ModelKind

CPU = torch.device("cpu")
BRIEF = {"train.steps": 2, "train.batch_size": 2, "data.max_length": 16}
ALL_BUT_PADDED = Kernels(flash_attention=True, fused_loss=True, fp32_products=True)


def assert_near(run, exact):
    assert run.facts["fast_path"]
    assert run.values("train/loss") == pytest.approx(exact.values("train/loss"), rel=0.01)
    assert run.values("train/grad_norm") == pytest.approx(exact.values("train/grad_norm"), rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "precision", "generation", "expected"),
    [
        ("llama", "bf16", 9, ALL_BUT_PADDED),
        ("bert", "fp16", 7, Kernels(fused_loss=True, fp32_products=True)),
        ("gpt2", "bf16", 8, ALL_BUT_PADDED._replace(fused_gelu=True, fused_norm=True)),
        ("t5", "bf16", 9, Kernels(True, True, True, True, True)),
    ],
)
def test_a_run_on_a_generations_kernels_stays_near_fp32(job, name, precision, generation, expected):
    settings = job(name) | BRIEF | {"train.batch_size": 4, "optimizer.lr": 0.01}
    exact = train("exact", settings)
    with as_a_gpu(generation):
        run = train("run", settings | {"train.precision": precision})
        assert kernels_on(CPU) == expected
    assert "turned off" not in run.messages
    assert_near(run, exact)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bert", "llama", "t5"])
def test_a_steps_passes_read_no_value_back_from_the_device(job, name, monkeypatch):
    """A CPU's optimizer reads its counters, so only `tests/training/test_gpu.py` can hold a whole step to this."""
    reads, forward, backward = [], Backend.forward, TorchBackend.backward

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
            reads.append(operation._schema.name in ("aten::_local_scalar_dense", "aten::nonzero"))
            return operation(*args, **kwargs or {})

    def watched(method):
        def run(*arguments):
            with Watch():
                return method(*arguments)

        return run

    monkeypatch.setattr(Backend, "forward", watched(forward))
    monkeypatch.setattr(TorchBackend, "backward", watched(backward))
    with as_a_gpu():
        train("run", job(name) | BRIEF | {"train.precision": "bf16", "train.steps": 1})
    assert len(reads) > 100
    assert not any(reads)


@pytest.mark.slow
def test_t5_in_one_group_with_the_fused_loss_is_plain_pytorch(job):
    settings = job("t5") | {"train.steps": 2, "train.batch_size": 3}
    with as_a_gpu():
        run = train("run", settings)
        assert kernels_on(CPU) == Kernels(padded_attention=True, fused_loss=True)
    assert_trains_as_plain_pytorch(run, settings)


def wrong_backward(monkeypatch):
    def halved(*arguments, **options):
        return tuple(each / 2 for each in gpu_stand_ins.flash_backward(*arguments, **options))

    monkeypatch.setitem(gpu_stand_ins.STAND_INS, "_flash_attention_backward", halved)


def no_triton(monkeypatch):
    def unbuilt(*_):
        raise OSError("Failed to find C compiler")

    monkeypatch.setattr(triton_softmax, "softmax_loss", unbuilt)


def forgets_the_total(monkeypatch):
    def product(_total, *arguments, out):
        return gpu_stand_ins.product(*arguments, out=out)

    monkeypatch.setitem(gpu_stand_ins.STAND_INS, "addmm.dtype_out", product)


@pytest.mark.parametrize(
    ("spoil", "kernel", "words"),
    [
        pytest.param(wrong_backward, "flash_attention", "Flash attention is turned off", marks=pytest.mark.slow),
        (no_triton, "fused_loss", "The fused loss is turned off, since it failed its check here: Failed to find C"),
        pytest.param(forgets_the_total, "fp32_products", "straight to fp32 is turned off", marks=pytest.mark.slow),
    ],
)
def test_a_kernel_that_fails_is_turned_off_alone(job, monkeypatch, spoil, kernel, words):
    settings = job("llama") | BRIEF
    exact = train("exact", settings)
    spoil(monkeypatch)
    with as_a_gpu():
        run = train("run", settings | {"train.precision": "bf16"})
        assert kernels_on(CPU) == ALL_BUT_PADDED._replace(**{kernel: False})
    assert words in " ".join(run.messages.split())
    assert run.messages.count("turned off") == 1
    assert_near(run, exact)


@pytest.mark.parametrize(
    ("generation", "dropout", "is_right", "expected"),
    [(9, 0.0, True, ["FA3"]), (9, 0.0, False, []), (9, 0.1, True, []), (8, 0.0, True, [])],
)
def test_flash_attention_3_serves_only_where_it_suits_and_passes(
    network, monkeypatch, generation, dropout, is_right, expected
):
    active = []

    def activate(name):
        active.append(name)
        if not is_right:
            wrong_backward(monkeypatch)

    monkeypatch.setattr(checks, "find_spec", lambda _: "installed")
    monkeypatch.setattr(checks, "_check_fused_loss", lambda _: None)
    monkeypatch.setattr(checks.torch_attention, "activate_flash_attention_impl", activate)
    monkeypatch.setattr(checks.torch_attention, "current_flash_attention_impl", lambda: next(iter(active), None))
    monkeypatch.setattr(checks.torch_attention, "restore_flash_attention_impl", active.clear)
    network.model.config.attention_dropout = dropout
    with as_a_gpu(generation), World() as world:
        proving.prove_kernels(network, world, Hardware(CPU, "bf16"))
        assert kernels_on(CPU).flash_attention
    assert active == expected


def test_a_wrong_gradient_of_gelu_is_turned_off_alone(network, monkeypatch, capsys):
    right = triton_gelu.gelu_backward_product

    def with_half_the_sums(*arguments):
        gradient, sums = right(*arguments)
        return gradient, sums / 2

    monkeypatch.setattr(triton_gelu, "gelu_backward_product", with_half_the_sums)
    monkeypatch.setattr(checks, "_check_fused_loss", lambda _: None)
    network.model.config.hidden_act = "gelu"
    with as_a_gpu(), World() as world:
        proving.prove_kernels(network, world, Hardware(CPU, "bf16"))
        assert kernels_on(CPU) == ALL_BUT_PADDED
    assert "GELU's fused gradient is turned off" in capsys.readouterr().err


@pytest.mark.parametrize("spoiled", ["add_norm", "add_norm_backward"])
def test_a_norm_that_draws_a_wrong_mask_is_turned_off_alone(network, monkeypatch, capsys, spoiled):
    def at_another_rate(*arguments, **options):
        if options:
            return right(*arguments, **options | {"dropped": options["dropped"] // 2})
        return right(*arguments[:-1], arguments[-1] // 2)

    right = getattr(triton_norm, spoiled)
    monkeypatch.setattr(triton_norm, spoiled, at_another_rate)
    monkeypatch.setattr(checks, "_check_fused_loss", lambda _: None)
    network.model.model.norm = torch.nn.LayerNorm(32)
    with as_a_gpu(), World() as world:
        proving.prove_kernels(network, world, Hardware(CPU, "bf16"))
        assert kernels_on(CPU) == ALL_BUT_PADDED
    reason = "it drops out at another rate" if spoiled == "add_norm" else "its result is off"
    messages = " ".join(capsys.readouterr().err.split())
    assert f"The fused LayerNorm is turned off, since it failed its check here: {reason}" in messages


@pytest.fixture
def network(tiny):
    model = load(tiny("llama"))
    return fast_path.choose_network(model, ModelKind.CAUSAL, True)(model, fused=True)


def test_the_strict_check_finds_a_fault_in_one_small_parameter(network):
    def spoil(small):
        small.model.model.norm.weight.register_hook(lambda gradient: 1.3 * gradient)

    check = fast_path.DeviceCheck(network, ModelKind.CAUSAL, CPU, torch.bfloat16)
    check.changed(spoil)
    check.changed(lambda small: small.cast_stream(torch.bfloat16), strictly=True)
    with pytest.raises(checks.Mismatch):
        check.changed(spoil, strictly=True)


def test_a_macs_gpu_that_cannot_run_the_model_gives_way_to_the_cpu(network, capsys):
    """This build of PyTorch has no MPS, so the failure is a real one."""
    with World() as world:
        hardware = proving.prove_device(network, ModelKind.CAUSAL, world, Hardware(torch.device("mps"), "fp32"))
    assert hardware == Hardware(CPU, "fp32")
    assert "The Mac's GPU is turned off" in capsys.readouterr().err


def test_working_weights_that_fail_their_check_are_not_used(job, monkeypatch):
    make = WorkingWeights.__init__

    def blank(weights, model, dtype):
        make(weights, model, dtype)
        for layer in weights._layers:
            layer.working.zero_()

    settings = job("llama") | BRIEF
    exact = train("exact", settings)
    monkeypatch.setattr(WorkingWeights, "__init__", blank)
    run = train("run", settings | {"train.precision": "bf16"})
    assert "half precision between layers is turned off" in " ".join(run.messages.split())
    assert_near(run, exact)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "own"), [("gpt2", {}), ("llama", {"model.lora.rank": 4})])
def test_working_weights_follow_each_step_and_a_resume(job, name, own):
    settings = job(name, dropout=0.1) | own | {"train.precision": "bf16", "train.steps": 4, "optimizer.lr": 0.3}
    whole = train("whole", settings)
    train("resumed", settings | {"train.stop_after": 2})
    assert_same_run(train("resumed", settings), whole)

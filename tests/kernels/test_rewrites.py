"""What a GPU's compiled blocks do differently, under real inductor and Triton's interpreter."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch
from gpu_stand_ins import as_a_gpu, interpreting_products_of_bf16
from support import load
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import default_cache_dir
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional as F

from accel_train.kernels import triton_gelu
from accel_train.kernels.dropout import dropout, relu_dropout
from accel_train.kernels.rewrites import rewriting_options
from accel_train.kernels.switches import Kernels, use_kernels
from accel_train.models.fast_path import _gradients, choose_network
from accel_train.models.fused_modules import WorkingWeights
from accel_train.models.kinds import ModelKind
from accel_train.models.networks.padded import Padded
from accel_train.models.small_copy import EXAMPLES, made_up_batch, small_copy
from accel_train.training.compiling import Compiler, _compile

CPU, aten = torch.device("cpu"), torch.ops.aten
KERNELS = Kernels(flash_attention=True, padded_attention=True, fused_gelu=True, fused_norm=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "in_one", "sums_in_place", "norms", "tables"),
    [("gpt2", ModelKind.CAUSAL, False, 3, 0, 0), ("bert", ModelKind.MASKED, True, 4, 2, 3)],
)
def test_rewritten_blocks_give_the_stock_gradients(tiny, monkeypatch, name, kind, in_one, sums_in_place, norms, tables):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    monkeypatch.setenv("CI", "true")  # under which inductor refuses more than it does elsewhere
    monkeypatch.setattr(triton_gelu, "is_faster_in_one", lambda *_: in_one)
    torch._dynamo.reset()
    counters.clear()
    model, batches = small_copy(load(tiny(name))), [made_up_batch(kind), made_up_batch(kind, EXAMPLES[1:])]
    wanted = _gradients(Padded(copy.deepcopy(model)), kind, batches)
    network = choose_network(model, kind, True)(model, fused=True)
    options = {"graphs": False, "rewrites": KERNELS}
    network.cast_stream(torch.bfloat16)
    WorkingWeights(model, torch.bfloat16)
    _compile(network, partial(Compiler({}, required=True).compiled, **options), **options)
    with as_a_gpu():
        use_kernels(CPU, KERNELS)
        _gradients(network, kind, batches[:1], CPU, torch.bfloat16)
        with torch.profiler.profile() as profile:
            got = _gradients(network, kind, batches[1:], CPU, torch.bfloat16)

    calls, blocks = Counter({each.key: each.count for each in profile.key_averages()}), len(network.blocks)
    assert (calls["accel_train::gelu_backward_product"], calls["aten::addmm_"]) == (blocks, sums_in_place * blocks)
    assert (calls["accel_train::add_norm_backward"], calls["accel_train::embedding_backward"]) == (
        norms * blocks,
        tables,
    )
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1 + bool(tables), {})
    assert not counters["aot_autograd"]["autograd_cache_bypass"] + counters["inductor"]["fxgraph_cache_bypass"]
    noise = 1e-2 * torch.nn.utils.get_total_norm(wanted.values())  # some are zero but for rounding
    for parameter, gradient in wanted.items():
        assert (got[parameter] - gradient).norm() <= 0.05 * (gradient.norm() + noise), parameter
    assert [each for each in got if not got[each].any()] == [each for each in got if each.endswith("key.bias")]
    with network.stock() as stock:
        assert not any("forward" in vars(each) for each in stock.modules())


def test_t5_looks_up_both_sides_at_once_with_the_stock_gradients(tiny):
    kind, model = ModelKind.SEQ2SEQ, small_copy(load(tiny("t5")))
    wanted = _gradients(Padded(copy.deepcopy(model)), kind, [made_up_batch(kind)])
    network, lookups = choose_network(model, kind, True)(model, fused=True), []
    network.cast_stream(torch.float32)
    for table in {model.encoder.embed_tokens, model.decoder.embed_tokens}:
        table.register_forward_hook(lambda *_: lookups.append(True))
    torch.testing.assert_close(_gradients(network, kind, [made_up_batch(kind)]), wanted, rtol=1e-3, atol=1e-3)
    assert len(lookups) == 1


@pytest.mark.parametrize("padding", [None, 2, -1])
def test_a_compiled_table_has_the_plain_gradient(padding):
    def backend(graph, _inputs):
        rewriting_options(KERNELS)["pre_grad_custom_pass"](graph.graph)
        assert F.embedding not in [node.target for node in graph.graph.nodes]
        graph.recompile()
        return graph

    torch._dynamo.reset()
    table, ids, probe = torch.randn(5, 3, requires_grad=True), torch.tensor([[4, 2, 0, 2]]), torch.randn(1, 4, 3)
    lookups = (torch.compile(lambda *given: F.embedding(*given), backend=backend), F.embedding)
    torch.testing.assert_close(*(torch.autograd.grad(each(ids, table, padding), table, probe) for each in lookups))


def joined_and_read(x, w, *_):
    joined = torch.cat(x.split([2, 4], 1)[::-1], 1)
    return joined @ w, x.T @ joined, joined.sum(0, keepdim=True, dtype=torch.float64)


@pytest.mark.parametrize(
    ("function", "in_place", "products"),
    [
        pytest.param(lambda x, w, b: x @ w + x @ w.T + x.T @ w, 2, 3, id="a sum of products"),
        pytest.param(lambda x, w, b: (y := x.sin(), y + F.linear(y, w, b)), 1, 1, id="a residual that is kept"),
        pytest.param(lambda x, w, b: x + x @ w, 0, 1, id="an input"),
        pytest.param(lambda x, w, b: torch.addmm(x, w, w), 0, 1, id="an input of addmm"),
        pytest.param(lambda x, w, b: (y := x @ w, z := w @ x, y + z), 0, 2, id="products that are kept"),
        pytest.param(lambda x, w, b: torch.addmm(y := x @ w, y, w), 0, 2, id="its own factor"),
        pytest.param(lambda x, w, b: (x @ w).add(w @ x, alpha=2), 0, 2, id="a multiple"),
        pytest.param(lambda x, w, b: x @ w + x[:1] @ w, 0, 2, id="a broadcast"),
        pytest.param(lambda x, w, b: x @ w + 2 * (w @ x), 0, 2, id="a term that would need a kernel"),
        pytest.param(joined_and_read, 1, 4, id="a concatenation"),
        pytest.param(lambda x, w, b: torch.cat(x.split(3)).view(3, 12) @ w.repeat(2, 1), 0, 1, id="joined by rows"),
    ],
)
def test_rewrites_keep_the_results_and_overwrite_nothing_that_is_still_needed(function, in_place, products):
    torch.manual_seed(0)
    inputs = [torch.randn(*shape) for shape in [(6, 6), (6, 6), (6,)]]
    traced, copies = make_fx(function, tracing_mode="fake")(*inputs), copy.deepcopy(inputs)
    rewriting_options(KERNELS)["post_grad_custom_post_pass"](traced.graph)
    traced.recompile()
    torch.testing.assert_close(traced(*copies), function(*inputs))
    torch.testing.assert_close(copies, inputs)
    targets = [node.target for node in traced.graph.nodes]
    assert targets.count(aten.addmm_.default) == in_place
    assert sum(map(targets.count, [aten.mm.default, aten.addmm.default, aten.addmm_.default])) == products


@pytest.mark.parametrize("in_one", [False, True])
@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelus_gradient_and_its_sum_are_the_plain_ones(in_one, approximate):
    torch.manual_seed(0)
    grad, weight, x = torch.randn(131, 70), torch.randn(150, 70).T, 2 * torch.randn(131, 150)
    wanted = aten.gelu_backward(grad @ weight, x, approximate=approximate)
    got = triton_gelu.gelu_backward_product(grad, weight, x, approximate, in_one)
    torch.testing.assert_close(got, (wanted, wanted.sum(0)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("in_one", "expected"), [(0.8, True), (0.98, False), (1.3, False)])
def test_triton_makes_the_product_only_if_it_is_clearly_faster(monkeypatch, in_one, expected):
    def timed(work):
        assert work()[0].shape == (3, 32)
        return in_one if work.args[-1] else 1.0

    monkeypatch.setattr(triton_gelu, "do_bench", timed)
    monkeypatch.setattr(triton_gelu, "_TIMED_ROWS", 3)
    state = torch.get_rng_state()
    with interpreting_products_of_bf16():
        assert triton_gelu.is_faster_in_one.__wrapped__((16, 32), (1, 16), torch.bfloat16, CPU, "tanh") == expected
    assert torch.equal(torch.get_rng_state(), state)  # or compiling would change a step's dropout


@pytest.mark.parametrize("rate", [0.0, 0.25, 1.0])
def test_relu_and_dropout_together_have_the_gradient_of_the_two(rate):
    x, probe, results = torch.randn(40, 50, requires_grad=True), torch.randn(40, 50), []
    for function in (relu_dropout, lambda x, rate: dropout(x.relu(), rate)):
        torch.manual_seed(0)
        results.append((y := function(x, rate), *torch.autograd.grad(y, x, probe)))
    torch.testing.assert_close(*results)

import os
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from gpu_stand_ins import as_a_gpu
from support import (
    OBJECTIVES,
    Run,
    assert_trains_as_plain_pytorch,
    cli,
    load,
    refusal,
    train,
    with_objective,
    words,
    write_lines,
)
from torch._dynamo.exc import TorchDynamoException
from torch._dynamo.utils import counters
from torch._inductor.runtime.cache_dir_utils import default_cache_dir

from accel_train.data.batch import Batch
from accel_train.data.ragged import Ragged
from accel_train.kernels.switches import Kernels, use_kernels
from accel_train.models import fast_path
from accel_train.models.fast_path import choose_network
from accel_train.models.fused_modules import WorkingWeights
from accel_train.models.kinds import ModelKind
from accel_train.training import compiling

CPU = torch.device("cpu")
COUNTING = """
import sys
from accel_train.cli.main import main

main(sys.argv[1:], standalone_mode=False)
from torch._dynamo.utils import counters

print(counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_miss"])
"""


@pytest.fixture(autouse=True)
def _fresh_compiler(monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", default_cache_dir())
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch._dynamo.reset()
    counters.clear()


@pytest.mark.slow
@pytest.mark.parametrize(("name", "checkpointing"), [("summaries", False), ("t5", True)])
def test_compiled_blocks_give_the_same_gradients(job, monkeypatch, name, checkpointing):
    """T5's encoder and decoder share compiled code, so a block could be recomputed by the other's variant."""
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "AOT_EAGER")  # the whole graph, without a C++ compiler
    settings = job(name) | {"train.gradient_checkpointing": checkpointing}
    assert_trains_as_plain_pytorch(train("run", settings), settings)
    assert checkpointing or counters["aot_autograd"]["ok"] > 0


def test_a_failure_to_compile_is_reported_or_refused(job, monkeypatch):
    def broken(graph, inputs):
        raise OSError("no compiler here")

    torch._dynamo.register_backend(broken)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "BROKEN")
    run = train("run", job("summaries"))
    assert_trains_as_plain_pytorch(run, job("summaries"))
    assert run.messages.count("no compiler here") == 1
    assert "train.compile=true, but" in refusal("train", **job("summaries") | {"train.compile": True})


def test_a_signal_that_ends_the_compiler_saves_the_run_and_is_no_failure(job, monkeypatch):
    def signalled(graph, inputs):
        os.kill(os.getpid(), signal.SIGTERM)
        raise OSError("a compiler's process has ended")

    torch._dynamo.register_backend(signalled)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "SIGNALLED")
    messages = cli("train", **job("summaries") | {"train.compile": True}, output_dir="run").stderr
    assert "ompiling failed" not in messages
    assert (Run("run").facts["status"], Run("run").checkpoints) == ("stopped", [1])


@pytest.mark.parametrize(
    ("cores", "steps", "expected"),
    [(0, 10**7, (False, False)), (132, 100, (False, False)), (132, 10**7, (True, True)), (1e-6, 100, (True, False))],
)
def test_auto_compiles_a_run_that_repays_it_and_wants_graphs_if_launches_bind(job, monkeypatch, cores, steps, expected):
    verdicts, forecast = [], compiling._forecast
    monkeypatch.setattr(compiling, "multiprocessors", lambda _: cores)
    monkeypatch.setattr(compiling, "_forecast", lambda *given: verdicts.append(forecast(*given)) or (False,) * 3)
    train("run", job("bert") | {"train.steps": steps, "train.stop_after": 1})
    assert [each[:2] for each in verdicts] == [expected]


@pytest.mark.slow
@pytest.mark.parametrize("is_right", [True, False])
def test_a_gpu_uses_compiled_blocks_only_if_they_pass_the_check(job, monkeypatch, is_right):
    def backend(graph, inputs):
        return lambda *given: [each if is_right else 1.1 * each for each in graph(*given)]

    torch._dynamo.register_backend(backend, name=f"right_{is_right}".lower())
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", f"right_{is_right}")
    monkeypatch.setattr(compiling, "multiprocessors", lambda _: 132)
    run = train("run", job("summaries"))
    assert ("Compiling failed: the gradients are off" in run.messages) != is_right
    assert_trains_as_plain_pytorch(run, job("summaries"))


@pytest.mark.parametrize(
    ("fails", "expected", "warning"),
    [
        (lambda graphs, rewrites: False, [(True, True)], ""),
        (lambda graphs, rewrites: graphs, [(False, True)], "CUDA graphs are turned off"),
        (lambda graphs, rewrites: rewrites, [(True, False)], "Rewrites of compiled layers are turned off"),
        (lambda graphs, rewrites: True, [], "Compiling failed"),
    ],
)
def test_graphs_or_rewrites_that_fail_their_check_are_left_out_alone(monkeypatch, capsys, fails, expected, warning):
    applied, compiler = [], compiling.Compiler({}, required=False)
    monkeypatch.setattr(compiling, "_fault", lambda *_, **tried: "it is wrong" if fails(**tried) else None)
    monkeypatch.setattr(compiler, "apply", lambda _, graphs, rewrites: applied.append((graphs, bool(rewrites))))
    compiling._apply_what_passes(Mock(hardware=Mock(device=CPU)), None, compiler, graphs=True)
    messages = capsys.readouterr().err
    assert applied == expected
    assert warning in messages
    assert " ".join(messages.split()).count("it is wrong") == bool(warning)


def test_rewrites_that_fail_only_in_the_run_leave_the_blocks_compiled(monkeypatch, capsys):
    def compiled(plain, *, graphs, rewrites):
        def forward(x):
            if rewrites:
                raise TorchDynamoException("no such pattern")
            return f"compiled {plain(x)}"

        return forward

    compiler = compiling.Compiler({}, required=True)
    monkeypatch.setattr(compiler, "compiled", compiled)
    blocks = [compiler._with_fallback(Mock(training=True), Kernels(), str) for _ in range(2)]
    assert [block(1) for block in blocks] == ["compiled 1"] * 2
    assert capsys.readouterr().err.count("turned off: no such pattern") == 1


def gradients_on_a_gpus_branches(model, kind, lengths, compiler=None, checkpointing=False):
    """Returns them for each set of lengths, in bf16."""
    network, found = choose_network(model, kind, True)(model, fused=True).train(), []
    network.cast_stream(torch.bfloat16)
    WorkingWeights(model, torch.bfloat16)
    if checkpointing:
        network.checkpoint_blocks(CPU)
    if compiler:
        compiler.apply(network, graphs=False)
    with as_a_gpu():
        use_kernels(CPU, Kernels(flash_attention=True, padded_attention=True))
        for each in lengths:
            tokens, other = (Ragged.of([np.arange(5, 5 + length) for length in side]) for side in (each, each[::-1]))
            rows = np.flatnonzero(tokens.column % 2 == 0)
            batch = Batch.of_pairs(other, tokens, 0) if kind is ModelKind.SEQ2SEQ else Batch(tokens, rows, rows)
            with torch.autocast("cpu", torch.bfloat16):
                loss = network.cross_entropy(network.load(batch, CPU))[0]
            found.append(torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))]))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "kind", "backend", "graphs"),
    [
        ("llama", ModelKind.CAUSAL, "inductor", 1),
        ("gpt2", ModelKind.CAUSAL, "aot_eager", 1),
        ("openai", ModelKind.CAUSAL, "aot_eager", 1),
        ("bert", ModelKind.MASKED, "aot_eager", 1),
        ("flan", ModelKind.SEQ2SEQ, "aot_eager", 2),
    ],
)
def test_each_kind_of_block_is_one_graph_for_any_lengths(tiny, name, kind, backend, graphs):
    lengths = [[5, 9], [4, 7, 30], [3, 12, 3, 3], [40, 2], [2, 5, 11, 23, 47]]
    wanted = gradients_on_a_gpus_branches(load(tiny(name)), kind, lengths)
    compiler = compiling.Compiler({"backend": backend}, required=True)
    got = gradients_on_a_gpus_branches(load(tiny(name)), kind, lengths, compiler)
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (graphs, {})
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours - theirs).norm() <= 0.03 * theirs.norm()


@pytest.mark.slow
def test_a_checkpointed_block_is_one_graph_too(tiny):
    compiler = compiling.Compiler({"backend": "aot_eager"}, required=True)
    [wanted] = gradients_on_a_gpus_branches(load(tiny("llama")), ModelKind.CAUSAL, [[5, 9]])
    [got] = gradients_on_a_gpus_branches(load(tiny("llama")), ModelKind.CAUSAL, [[5, 9]], compiler, checkpointing=True)
    assert (counters["stats"]["unique_graphs"], dict(counters["graph_break"])) == (1, {})
    assert (got - wanted).norm() <= 0.03 * wanted.norm()


@pytest.mark.parametrize(("setting", "is_compiled"), [("auto", False), (True, True)])
def test_a_model_that_cannot_be_checked_is_compiled_only_on_request(job, monkeypatch, setting, is_compiled):
    applied = []
    monkeypatch.setattr(compiling, "multiprocessors", lambda _: 1e-9)
    monkeypatch.setattr(compiling.Compiler, "apply", lambda *_, graphs: applied.append(graphs))
    monkeypatch.setattr(fast_path, "small_copy", lambda _: 1 / 0)
    run = train("run", job("bert") | {"train.compile": setting, "train.fast_path": False, "train.steps": 1})
    assert "cannot be checked" in run.messages
    assert applied == [False] * is_compiled


@pytest.mark.parametrize(("folder", "is_used"), [("cache", True), ("my cache", False)])
def test_compiled_code_goes_to_the_cache_unless_its_path_would_break_the_compiler(folder, is_used):
    compiling._use_cache(Path(folder))
    assert (folder in os.environ["TORCHINDUCTOR_CACHE_DIR"].split("/")) == is_used


@pytest.mark.slow
def test_a_resumed_run_finds_its_compiled_code_in_the_cache(job):
    settings = job("summaries", dropout=0.1) | {"train.compile": True, "data.cache_dir": "cache", "output_dir": "run"}

    def hits_and_misses(own):
        command = [sys.executable, "-c", COUNTING, "train", *words(settings | own)]
        return [int(each) for each in subprocess.check_output(command, text=True).split()[-2:]]

    hits, misses = hits_and_misses({"train.stop_after": 1})
    assert hits == 0 < misses
    hits, misses = hits_and_misses({})
    assert misses == 0 < hits
    assert list(Path("cache/compiled").rglob("*.so"))


@pytest.mark.slow
def test_a_compiled_first_pass_drops_out_what_the_second_does(job, monkeypatch, forget_plugins):
    """Inductor draws its masks in its own way, and compiles a pass without gradients apart."""
    from accel_train.models.networks.flat import Flat

    seen, hidden = [], Flat.hidden

    def noted(network, inputs):
        states = hidden(network, inputs)
        seen.extend([states.detach()] * network.model.training)
        return states

    monkeypatch.setattr(Flat, "hidden", noted)
    write_lines("objectives.py", OBJECTIVES)
    own = {"train.compile": True, "train.steps": 1, "train.batch_size": 4, "train.micro_batch_size": 2}
    train("run", with_objective(job, "neighbours", dropout=0.1) | own)
    assert len(seen) == 4
    torch.testing.assert_close(seen[:2], seen[2:], rtol=1e-4, atol=1e-4)

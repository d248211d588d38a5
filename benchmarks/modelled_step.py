"""Counts one compiled bf16 step of full-size models as an H100 would run it. The times are modelled, not measured.

    python benchmarks/modelled_step.py [gpt2 bert t5 t5-short qwen3] [--kernels] [--triton-products] [--json FILE]

The step is the real one, on `meta` tensors. `h100.py` holds the assumed rates.
"""

import argparse
import json
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from common import workload
from h100 import META, SECONDS_TO_LAUNCH, Ledger, as_on_an_h100

from accel_train.console import terminal
from accel_train.data.batch import Batch
from accel_train.data.ragged import Ragged
from accel_train.distributed.ddp import DDP
from accel_train.distributed.hardware import Hardware
from accel_train.distributed.world import World
from accel_train.kernels.switches import kernels_on
from accel_train.models.fast_path import choose_network
from accel_train.optim.optimizers import optimizer_of
from accel_train.plan.memory import MemoryPlanner
from accel_train.plan.plan import Plan
from accel_train.plan.tracing import PeakMemory
from accel_train.training.compiling import Compiler
from accel_train.training.objective import Objective
from accel_train.training.step import MicroBatch, train_step


class Case(NamedTuple):
    recipe: str
    model_type: str
    config: dict[str, Any]
    sequences: int
    length: int


_T5_BASE = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12}
_QWEN3 = {"hidden_size": 1024, "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8}
_QWEN3 |= {"head_dim": 128, "intermediate_size": 3072, "tie_word_embeddings": True}
CASES = {
    "gpt2": Case("causal_lm", "gpt2", {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}, 64, 1024),
    "bert": Case("bert_mlm", "bert", {}, 256, 128),
    "t5": Case("seq2seq", "t5", _T5_BASE, 64, 512),
    "t5-short": Case("seq2seq", "t5", _T5_BASE, 32, 45),
    "qwen3": Case("causal_lm", "qwen3", _QWEN3, 8, 2048),
}


class OnMeta(Hardware):
    """`meta` has no autocast. With working weights and the stream in bf16, these models need none."""

    def autocast(self, *, cache_weights: bool = True) -> AbstractContextManager[None]:
        return nullcontext()


def batch_of(name: str, case: Case) -> Batch:
    def ones(lengths: np.ndarray) -> Ragged:
        return Ragged(np.ones(lengths.sum(), np.int64), lengths)

    def drawn(median: int, sigma: float) -> Ragged:
        return ones(np.random.default_rng(median).lognormal(np.log(median), sigma, case.sequences).astype(int) + 1)

    tokens = ones(np.full(case.sequences, case.length))
    if name == "t5-short":
        return Batch.of_pairs(drawn(case.length, 0.5), drawn(16, 0.33), 0)
    if name == "t5":
        return Batch.of_pairs(tokens, ones(np.full(case.sequences, 114)), 0)
    rows = np.flatnonzero(tokens.column % 20 < 3 if name == "bert" else tokens.column < case.length - 1)
    return Batch(tokens, rows, tokens.values[rows])


def backend_of(plan: Plan, world: World) -> DDP:
    spec, hardware = plan.spec, OnMeta(META, "bf16")
    model = spec.build()
    network = choose_network(model, spec.kind, True)(model, fused=True).train()
    network.cast_stream(hardware.dtype)
    backend = DDP(spec, network, optimizer_of(plan.settings), world, hardware)
    backend.keep_working_weights()
    return backend


def take_step(plan: Plan, backend: DDP, batch: Batch, micro_batches: int = 1) -> None:
    batches = [MicroBatch(backend.network.load(batch, META), 0, is_filler=False)] * micro_batches
    train_step(backend, Objective(plan.stages[0].train.task), batches, divisor=1, lr=1e-3)


def counted_step(plan: Plan, batch: Batch, world: World) -> Ledger:
    ledger, backend, vocabulary = Ledger(), backend_of(plan, world), plan.spec.costs.vocabulary
    ledger.vocabulary = range(vocabulary, vocabulary + 64)
    backend.step = ledger.under("optimizer")(backend.step)
    torch._dynamo.reset()
    real_compile = torch.compile

    def compile_for_h100(forward: Any, **options: Any) -> Any:
        return real_compile(forward, **options | {"backend": ledger.backend})

    compiler = Compiler({}, required=True)
    with mock.patch.object(torch, "compile", compile_for_h100):
        compiler.apply(backend.network, graphs=False, rewrites=kernels_on(META))
    take_step(plan, backend, batch)  # which compiles, and lays out the optimizer's state
    if compiler.rewrites_failed:
        raise SystemExit("The rewrites did not compile, so these would be the counts of another step.")
    ledger.accounts.clear()
    ledger.by_kernel.clear()
    with ledger:
        take_step(plan, backend, batch)
    return ledger


def memory_ratio(plan: Plan, batch: Batch, world: World) -> float:
    """Returns the planner's estimate over the peak of whole steps that are not compiled, from the weights on."""
    with PeakMemory() as memory:
        backend = backend_of(plan, world)
        for micro_batches in (1, 2):
            take_step(plan, backend, batch, micro_batches)
    planner = MemoryPlanner(plan.settings, backend)
    return (planner.state_bytes() + planner.pass_bytes(plan.stages[0].train.task, batch)) / memory.peak


def figures(name: str, world: World, *, with_kernels: bool) -> dict[str, float]:
    case = CASES[name]
    words = [f"model.config.{key}={value}" for key, value in case.config.items()]
    plan = workload(case.recipe, f"model.type={case.model_type}", "optimizer.name=adamw", *words).prepare(world)
    batch = batch_of(name, case)
    ledger = counted_step(plan, batch, world)
    seconds = sum(each.seconds for each in ledger.accounts.values())
    launches = sum(each.launches for each in ledger.accounts.values())
    for kernel, own in sorted(ledger.by_kernel.items(), key=lambda item: -item[1].seconds) if with_kernels else ():
        print(f"{own.launches:6} launches {own.bytes / 1e9:7.2f} GB {own.seconds * 1e3:7.2f} ms  {kernel}")
    return {
        "launches": launches,
        "tokens_per_second": batch.token_count / max(seconds, launches * SECONDS_TO_LAUNCH),
        **{heading: own.seconds / seconds for heading, own in sorted(ledger.accounts.items())},
        "bytes_per_logit": ledger.logit_bytes / ledger.logits,
        "memory_ratio": memory_ratio(plan, batch, world),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--kernels", action="store_true", help="also list each kind of kernel")
    parser.add_argument("--triton-products", action="store_true", help="suppose that the device chooses them")
    parser.add_argument("--json", type=Path)
    options, terminal.quiet, world = parser.parse_args(), True, World()
    with as_on_an_h100(triton_products=options.triton_products):
        results = {name: figures(name, world, with_kernels=options.kernels) for name in options.cases}
    shares = ["products", "attention", "element-wise", "optimizer"]
    headers = ["model", "launches", "modelled tokens/s", *shares, "bytes a logit", "memory: estimate ÷ traced peak"]
    print(f"| {' | '.join(headers)} |\n{'|---' * len(headers)}|")
    for name, own in results.items():
        cells = [name, f"{own['launches']:,}", f"{round(own['tokens_per_second'], -3):,.0f}"]
        cells += [
            *(f"{own[each]:.1%}" for each in shares),
            f"{own['bytes_per_logit']:.1f}",
            f"{own['memory_ratio']:.3f}",
        ]
        print(f"| {' | '.join(cells)} |")
    if options.json:
        options.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()

"""Decides whether a run's blocks go through `torch.compile`, and whether they are replayed as CUDA graphs.

It goes by the plan and the device, never by a clock, so that a resumed run decides the same. Only the tuning of
single kernels is timed, which changes their rounding, and is kept in the cache.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from accel_train.console import say, warn
from accel_train.data.cache_folder import cached_folder
from accel_train.data.sampler import MicroBatchLimit
from accel_train.distributed import launcher
from accel_train.distributed.backend import Backend
from accel_train.distributed.proving import fault_on_any_rank
from accel_train.errors import UserError, first_line
from accel_train.files import Unwritable
from accel_train.kernels.devices import multiprocessors
from accel_train.kernels.switches import Kernels, kernels_on
from accel_train.models.fast_path import DeviceCheck
from accel_train.models.fused_modules import WorkingWeights
from accel_train.models.networks.base import Forward, Network
from accel_train.models.networks.buckets import bucketed_tokens
from accel_train.plan.plan import Plan

# These four are estimates, and no GPU has confirmed them.
_SECONDS_THAT_REPAY = 240
"""Compiling and its check take about 80 seconds, and save a third of each step."""
_FLOPS_PER_CORE = 2e12
"""Each of a GPU's multiprocessors does this many a second in a step that is not compiled."""
_HOST_SECONDS_PER_BLOCK = 1e-3
"""The host takes this long to launch the kernels of a block's two passes, and half as long once it is compiled."""
_FEWEST_PASSES_FOR_GRAPHS = 500
"""Recording the graphs for each size of batch takes about as long as so many passes save."""

_MOST_VARIANTS = 32
"""A block is compiled once for any sizes, and again for a size of 1, a pass without gradients, or another mask."""
_GRAPHS = "triton.cudagraphs"


def compile_if_wanted(
    plan: Plan, backend: Backend, limits: Sequence[MicroBatchLimit], signalled: Callable[[], bool]
) -> None:
    setting, asked = plan.settings.train.compile, launcher.compile_options()
    if setting is False:
        return
    repays, is_bound_by_launches, has_room = _forecast(plan, backend, limits)
    is_asked = setting is True or "backend" in asked
    if not is_asked and not (repays and backend.compiles_by_default):
        return
    hardware, world = backend.hardware, backend.world
    check = DeviceCheck(backend.network, backend.spec.kind, hardware.device, hardware.dtype)
    is_checked = bool(multiprocessors(hardware.device))
    if is_checked and fault_on_any_rank(world, check.prepare):
        say(
            "No small copy of this model runs, so compiling it cannot be checked." + " It is left off." * (not is_asked)
        )
        if not is_asked:
            return
        is_checked = False
    say("Each layer is compiled, so the first steps are slow.")
    _use_cache(plan.settings.data.cache)
    compiler = Compiler(asked, required=setting is True, signalled=signalled)
    can_replay = is_checked and has_room and _can_replay(plan, backend)
    wants_graphs = can_replay and (is_bound_by_launches or compiler.asks_for_graphs)
    if compiler.asks_for_graphs and not wants_graphs:
        say(
            "The launcher's CUDA graphs are set aside: they need flash attention, whole weights and spare memory, "
            "with no router and no gradient checkpointing."
        )

    if is_checked:
        _apply_what_passes(backend, check, compiler, graphs=wants_graphs)
    else:
        compiler.apply(backend.network, graphs=False)


class Compiler:
    """Compiles blocks for training, and falls back to the plain ones if that fails."""

    def __init__(self, asked: dict[str, str], *, required: bool, signalled: Callable[[], bool] = bool) -> None:
        """`asked` holds the launcher's backend and mode, if it has them."""
        from torch._inductor import list_mode_options, list_options

        self._backend, self._required, self._signalled = asked.get("backend", "inductor"), required, signalled
        self._options = list_mode_options(asked.get("mode", "default"), dynamic=True)
        self.is_inductor = self._backend == "inductor"
        self.asks_for_graphs = self.is_inductor and bool(self._options.get(_GRAPHS))
        if "triton.mix_order_reduction_non_strict_mode" in list_options():  # or it compiles again as batches grow
            self._options |= {"triton.mix_order_reduction_non_strict_mode": True}
        self._failed = self.rewrites_failed = False

    def apply(self, network: Network, *, graphs: bool, rewrites: Kernels | None = None) -> None:
        _compile(network, partial(self._with_fallback, network, rewrites), graphs=graphs, rewrites=rewrites)

    def compiled(self, plain: Forward, *, graphs: bool, rewrites: Kernels | None = None) -> Forward:
        """Compiles for any sizes from the start, so that a resumed run finds the same code in the cache.

        With `rewrites`, the graphs are rewritten for a GPU that has those kernels.
        """
        from torch._dynamo import config as dynamo
        from torch._functorch import config as autograd
        from torch.fx.experimental import _config as shapes

        from accel_train.kernels.rewrites import rewriting_options

        dynamo.recompile_limit = max(dynamo.recompile_limit, _MOST_VARIANTS)
        dynamo.optimize_ddp = False  # it would cut each block at DDP's buckets, though blocks already part the passes
        dynamo.specialize_float = True  # such as the rate of dropout
        dynamo.skip_fwd_side_effects_in_bwd_under_checkpoint = True  # Llama's attention sets a global, for `kernels`
        autograd.graphsafe_rng_functionalization = False  # whose own generators would ignore each micro-batch's seed
        shapes.use_duck_shape = False  # two sizes that happen to be equal at first may differ later
        autograd.force_non_lazy_backward_lowering = True  # so that whatever fails does so here, before backward
        autograd.autograd_cache_allow_custom_autograd_functions = True  # ours are traced, so the key holds their code
        options = self._options | {_GRAPHS: graphs} | (rewriting_options(rewrites) if rewrites else {})
        return torch.compile(plain, backend=self._backend, dynamic=True, options=options if self.is_inductor else None)

    def give_up(self, reason: str) -> None:
        if self._failed:
            return
        self._failed = True
        if self._signalled():  # the signal has ended the compiler's processes too, and the run is about to save
            return
        if self._required:
            raise UserError(f"train.compile=true, but compiling failed: {reason}. Add train.compile=false.")
        warn(f"Compiling failed: {reason}. The run goes on without it.")

    def _with_fallback(self, network: Network, rewrites: Kernels | None, plain: Forward) -> Forward:
        from torch._dynamo.exc import TorchDynamoException

        compiled = {
            each: self.compiled(plain, graphs=network.replays_graphs, rewrites=each) for each in {rewrites, None}
        }

        def forward(*arguments: Any, **options: Any) -> Any:
            while network.training and not self._failed:  # validation is too short to repay variants of its own
                tried = None if self.rewrites_failed else rewrites
                try:
                    return compiled[tried](*arguments, **options)
                except TorchDynamoException as error:
                    reason = " ".join(str(error).partition("\n\n")[0].split())[:300] or first_line(error)
                    if tried and not self._signalled():  # the check's small copy need not have had this graph
                        self.rewrites_failed = True
                        warn(f"Rewrites of compiled layers are turned off: {reason}.")
                    else:
                        self.give_up(reason)
            return plain(*arguments, **options)

        return forward


def _compile(
    network: Network, compiled: Callable[[Forward], Forward], *, graphs: bool, rewrites: Kernels | None
) -> None:
    if graphs:
        network.prepare_for_graphs()
    elif rewrites:  # which keep the tables' gradients from being added up atomically
        network.compile_embedder(compiled)
    network.compile_blocks(compiled)


def _forecast(plan: Plan, backend: Backend, limits: Sequence[MicroBatchLimit]) -> tuple[bool, bool, bool]:
    """Tells from the first micro-batch whether compiling would repay itself, and whether graphs would too, and fit."""
    if not (cores := multiprocessors(backend.hardware.device)):
        return False, False, False
    step = next(plan.sampler.steps())
    limit, dataset = limits[step.stage], plan.stages[step.stage].train
    batches = [batch for batch, _ in dataset.micro_batches(step.indices, step.key, limit, 0, backend.world.size)]
    passes = len(batches) * plan.sampler.total_steps
    on_device = plan.spec.costs.flops(batches[0]) / (cores * _FLOPS_PER_CORE)
    on_host = len(backend.network.blocks) * _HOST_SECONDS_PER_BLOCK
    tokens = bucketed_tokens(batches[0], padded=limit.padded)
    has_room = not limit.tokens or 2 * tokens <= limit.tokens  # half is the pool's
    is_bound_by_launches = on_device < on_host and passes >= _FEWEST_PASSES_FOR_GRAPHS
    verdicts = passes * max(on_device, on_host) > _SECONDS_THAT_REPAY, is_bound_by_launches, has_room
    return backend.world.on_main(lambda: verdicts)


def _can_replay(plan: Plan, backend: Backend) -> bool:
    """A graph needs fixed sizes and addresses, and a router would count the tokens that pad a batch to its size."""
    has_experts = any(each.ndim > 2 for each in backend.network.parameters()) or plan.router_loss is not None
    reads_generator = plan.settings.train.gradient_checkpointing  # on the host, to repeat its dropout
    is_fixed = not (backend.shards_weights or has_experts or reads_generator)
    return is_fixed and kernels_on(backend.hardware.device).flash_attention


def _apply_what_passes(backend: Backend, check: DeviceCheck, compiler: Compiler, *, graphs: bool) -> None:
    """Compiles with the rewrites and, if wanted, with graphs. Of those two, one that fails is left out alone."""
    offered = kernels_on(backend.hardware.device) if compiler.is_inductor else None
    faults = []
    for rewrites, replays in dict.fromkeys([(offered, graphs), (offered, False), (None, graphs), (None, False)]):
        if fault := _fault(backend, check, compiler, graphs=replays, rewrites=rewrites):
            faults.append(fault)
            continue
        for name, is_lost in [("CUDA graphs", replays != graphs), ("Rewrites of compiled layers", rewrites != offered)]:
            if is_lost:
                warn(f"{name} are turned off, since they failed their check here: {faults[0]}. That costs only speed.")
        compiler.apply(backend.network, graphs=replays, rewrites=rewrites)
        return
    compiler.give_up(faults[-1])


def _fault(
    backend: Backend, check: DeviceCheck, compiler: Compiler, *, graphs: bool, rewrites: Kernels | None
) -> str | None:
    """Tries the compiled blocks of a small copy. A graph is warmed up, recorded and then replayed."""

    def compile_small(network: Network) -> None:
        if backend.working_weights:
            WorkingWeights(network.model, backend.hardware.dtype)
        compiled = partial(compiler.compiled, graphs=graphs, rewrites=rewrites)
        _compile(network, compiled, graphs=graphs, rewrites=rewrites)

    tried = partial(check.changed, compile_small, passes=4 if graphs else 1, strictly=rewrites is not None)
    fault = fault_on_any_rank(backend.world, tried)
    torch._dynamo.reset()  # or the copy's variants would be tried first at every call
    return fault


def _use_cache(cache: Path) -> None:
    """Keeps compiled code with the tokens, since inductor's own place, in /tmp, seldom outlives a job."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    if cache_dir() == default_cache_dir() and " " not in str(cache.resolve()):  # it hands g++ the path unquoted
        with suppress(Unwritable):
            folder = cached_folder(cache, "compiled", [torch.__version__, os.getuid()], "compiled layers", bool)
            if folder.stat().st_uid == os.getuid() and os.access(folder, os.W_OK):  # it holds code that will run
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder)

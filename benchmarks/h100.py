"""A model of an H100: it counts the kernels of work on `meta` tensors, and prices them at assumed rates.

Compiled blocks are lowered by inductor as for that GPU, as far as its scheduler, which says what it has fused and how
many bytes each kernel moves. No kernel is built or run, so nothing here is a measurement.
"""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch._dynamo.utils import detect_fake_mode
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import scheduler
from torch._inductor.compile_fx import (
    _recursive_post_grad_passes,
    compile_fx,
    partition_fn,
    record_original_output_strides,
)
from torch._inductor.debug import DebugContext
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.runtime.runtime_utils import last_power_of_2
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from accel_train.kernels import triton_norm
from accel_train.kernels.switches import Kernels, using_kernels

META, CUDA = torch.device("meta"), torch.device("cuda", 0)
FLOPS = {"products": 650e12, "flash": 280e12, "biased attention": 130e12}
BYTES_PER_SECOND, SHORTEST_KERNEL, SECONDS_TO_LAUNCH = 2.6e12, 2e-6, 12e-6
PROPERTIES = DeviceProperties(
    "cuda", 0, multi_processor_count=132, cc=90, major=9, regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048, max_threads_per_block=1024, warp_size=32,
)  # fmt: skip
_WITHOUT_A_DEVICE = {"joint_graph_constant_folding": False, "shape_padding": False, "force_disable_caches": True}
"""The first two of inductor's passes would run kernels."""
_ENTERED_AS_THEY_RUN = "None", "mm", "product", "attention", "add_norm", "embedding_backward"
_TENSORS_PER_LAUNCH, _ELEMENTS_PER_LAUNCH = 36, 320 * 65536
"""These are the limits of one launch of an operation on lists of tensors."""


@dataclass
class Account:
    launches: int = 0
    bytes: int = 0
    seconds: float = 0.0


class Ledger(TorchDispatchMode):
    """Enters each kernel under products, attention, or else the present `heading`."""

    def __init__(self) -> None:
        super().__init__()
        self.accounts: dict[str, Account] = defaultdict(Account)
        self.by_kernel: dict[str, Account] = defaultdict(Account)
        self.heading: str | None = "element-wise"
        self.logit_bytes = self.logits = 0
        self.vocabulary = range(0)
        """A matrix of logits is this wide, with or without padding."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def enter(self, heading: str, name: str, moved: int, seconds: float = 0.0, launches: int = 1) -> None:
        for account in (self.accounts[heading], self.by_kernel[f"{heading}: {name}"]):
            account.launches += launches
            account.bytes += moved
            account.seconds += max(seconds, moved / BYTES_PER_SECOND, launches * SHORTEST_KERNEL)

    @contextmanager
    def under(self, heading: str | None) -> Iterator[None]:
        """None leaves out all but products and attention."""
        before, self.heading = self.heading, heading
        try:
            yield
        finally:
            self.heading = before

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        name, read, written = operation._schema.name.split("::")[1], _tensors((args, kwargs)), _tensors(result)
        if _is_product(name):
            self._enter_product(name, args, _bytes(_tensors(args) + written), in_place=result is args[0])
        elif "attention" in name:
            self._enter_attention(name, args, _bytes(read + written))
        elif name.startswith("add_norm"):
            self._enter_norm(name, args, _bytes(read + written))
        elif name in ("embedding_backward", "embedding_dense_backward"):
            self._enter_table_gradient(args[1].numel(), *result.shape, _bytes(read + written))
        elif self.heading and read + written and not (operation.is_view or _is_free(name)):
            touched = _touched(name, args, read, written)
            self.logit_bytes += _bytes([each for each in touched if self._holds_logits(each)])
            self.logits += args[0].numel() if name.endswith("softmax_loss") else 0
            self.enter(self.heading, name, _bytes(touched), launches=_launches(name, args))
        return result

    def _holds_logits(self, tensor: Tensor) -> bool:
        return tensor.ndim == 2 and tensor.shape[1] in self.vocabulary

    def _enter_product(self, name: str, args: Any, moved: int, *, in_place: bool) -> None:
        a, b = args[name.startswith("addmm") :][:2]
        if b.shape[1] == 1:  # a weighted sum, which is all reading
            self.logit_bytes += a.nbytes * self._holds_logits(a.T)
            self.enter("element-wise", "product with a vector", moved)
            return
        self.enter("products", name, moved, 2 * a.numel() * b.shape[1] / FLOPS["products"])
        if name == "addmm" and args[0].ndim == 2 and not in_place:  # only a vector is added without a copy
            self.enter("element-wise", "copy for addmm", 2 * args[0].nbytes)
        if name == "gelu_backward_product":
            if not args[4]:  # a second kernel reads the product and the GELU's input, and overwrites the first
                self.enter("element-wise", "GELU's gradient and its sums", 3 * args[2].nbytes)
            self.enter("element-wise", "partial sums", 2 * 4 * math.ceil(len(a) / 128) * b.shape[1])

    def _enter_table_gradient(self, ids: int, rows: int, width: int, moved: int) -> None:
        """For many ids, CUDA sorts them, and adds up partial sums in fp32: one for each ten, and each distinct one."""
        self.enter("element-wise", "embedding_backward", moved)
        if ids > 3072:
            self.enter("element-wise", "sorting ids", 0, launches=11)
            self.enter("element-wise", "partial sums", 2 * 4 * width * (ids // 10 + min(ids, rows)))

    def _enter_norm(self, name: str, args: Any, moved: int) -> None:
        self.enter("element-wise", name, moved)
        if name.endswith("backward"):
            rows, width = args[0].shape
            sums = 3 * width * triton_norm.bands(rows, width, PROPERTIES.multi_processor_count)
            self.enter("element-wise", "partial sums", 2 * 4 * sums)

    def _enter_attention(self, name: str, args: Any, moved: int) -> None:
        is_backward = "backward" in name
        q, k = args[is_backward:][:2]
        if "flash" in name:
            longest, causal = (args[9], args[11]) if is_backward else (args[6], args[8])
            seconds = 4 * q.numel() * longest * (0.5 if causal else 1) / FLOPS["flash"]
        else:
            seconds = 4 * q.numel() * k.shape[2] / FLOPS["biased attention"]
        self.enter("attention", name, moved, seconds * (2.5 if is_backward else 1))

    def backend(self, graph: fx.GraphModule, inputs: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
        """This backend for `torch.compile` gives functions that enter the kernels which inductor would build."""

        def partition(joint: fx.GraphModule, *arguments: Any, **flags: Any) -> Any:
            return partition_fn(_moved(joint, META, CUDA), *arguments, **flags)

        def lower(part: fx.GraphModule, _examples: list[Any], **flags: Any) -> Callable[..., Any]:
            kernels = _fused_kernels(part, flags.get("is_backward", False))
            on_meta = _moved(part, CUDA, META)  # with its products as inductor's passes have left them

            def run(*arguments: Any) -> Any:
                for name, moved in kernels:
                    self.enter("element-wise", name, moved)
                with self.under(None):
                    return on_meta(*arguments)

            return make_boxed_func(run)

        with _h100_present(), mock.patch("torch._inductor.compile_fx.partition_fn", partition):
            return compile_fx(graph, inputs, lower, config_patches=options | _WITHOUT_A_DEVICE)


@contextmanager
def as_on_an_h100(*, triton_products: bool = False) -> Iterator[None]:
    """Makes `meta` take the kernels that CUDA would. Whether it takes Triton's products, only a device can measure."""
    with ExitStack() as changes:
        changes.enter_context(using_kernels(META, Kernels(*[True] * len(Kernels._fields))))
        changes.enter_context(
            mock.patch("accel_train.kernels.triton_gelu.is_faster_in_one", return_value=triton_products)
        )
        changes.enter_context(mock.patch.object(F, "scaled_dot_product_attention", _biased_attention))
        changes.enter_context(mock.patch.object(torch._VF, "dropout", _dropout))
        changes.enter_context(mock.patch.object(torch, "layer_norm", _layer_norm))
        for module, kind in [("torch.utils._foreach_utils", "foreach"), ("torch.optim.optimizer", "fused")]:
            changes.enter_context(mock.patch(f"{module}._get_{kind}_kernels_supported_devices", return_value=["meta"]))
        yield


def _biased_attention(q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> Tensor:
    if not q.is_meta:
        return torch._C._nn.scaled_dot_product_attention(q, k, v, *others, **options)
    bias, rate, causal = others
    bias = bias.expand(*q.shape[:3], k.shape[2])
    return torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, rate, causal, **options)[0]


def _dropout(x: Tensor, p: float, training: bool) -> Tensor:
    """CUDA has one kernel for it, where other devices take three."""
    return torch.native_dropout(x, p, True)[0] if p and training else x


def _layer_norm(x: Tensor, shape: Any, weight: Any, *others: Any) -> Tensor:
    """CUDA's autocast casts its input to fp32, unless the caller has turned that off and cast the weights."""
    return torch._VF.layer_norm(x.to(weight.dtype) if x.is_meta and weight is not None else x, shape, weight, *others)


def _fused_kernels(part: fx.GraphModule, is_backward: bool) -> list[tuple[str, int]]:
    """Returns the name and bytes of each kernel of a graph, other than its products and attention."""
    inputs = [node.meta["val"] for node in part.graph.find_nodes(op="placeholder")]
    fake_mode = detect_fake_mode(inputs)
    with V.set_fake_mode(fake_mode), V.set_debug_handler(DebugContext()), torch.no_grad():
        record_original_output_strides(part)
        view_to_reshape(part)
        _recursive_post_grad_passes(part)
        lowering = GraphLowering(part, inputs, fake_mode.shape_env, is_backward=is_backward)
        with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
            lowering.run(*inputs)
            lowering.init_wrapper_code()
            lowering._update_scheduler()
            return [each for node in lowering.scheduler.nodes for each in _kernels(node)]


def _kernels(node: scheduler.BaseSchedulerNode) -> Iterator[tuple[str, int]]:
    if node.is_extern():
        name = str(getattr(node.node, "op_overload", None) or getattr(node.node, "python_kernel_name", None))
        if not any(word in name for word in _ENTERED_AS_THEY_RUN):
            yield name, node.get_read_write_buffers_sizes()
    elif not isinstance(node, scheduler.NopKernelSchedulerNode):
        targets = (str(each.target) for one in node.get_nodes() for each in one.node.get_origins())
        origins = {each.split(".")[1] for each in targets if "." in each}
        name = "+".join(sorted(origins - {"reshape", "convert_element_type", "permute"})) or "cast"
        yield name, node.get_read_write_buffers_sizes() + _overwritten_bytes(node)
    if isinstance(node, scheduler.FusedMixOrderReductions):  # it writes partial sums of rows, for others to add up
        rows, width = map(V.graph.sizevars.optimization_hint, node.node1.group[1])
        band = min(max(last_power_of_2(rows // (8 * PROPERTIES.multi_processor_count)), 16), 128)
        sums = sum(each.is_reduction() for each in node.node2.get_nodes())
        yield from [("partial sums", 2 * 4 * math.ceil(rows / band) * width)] * sums


def _overwritten_bytes(node: scheduler.BaseSchedulerNode) -> int:
    """Returns what it reads of products that were added in place, which inductor counts as nothing."""
    names, real = {each.name for each in node.read_writes.reads}, node.scheduler.mutation_real_name
    buffers = [V.graph.get_buffer(real[name]) for name in names & real.keys()]
    return sum(V.graph.sizevars.optimization_hint(each.get_numel()) * each.get_dtype().itemsize for each in buffers)


def _moved(part: fx.GraphModule, source: torch.device, target: torch.device) -> fx.GraphModule:
    """Returns the graph for another device. Autograd cannot trace for CUDA without one, and inductor skips `meta`."""

    def device(value: Any) -> Any:
        return target if isinstance(value, torch.device) and value == source else value

    def tensor(value: FakeTensor) -> Tensor:
        with value.fake_mode:
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device(value.device))

    graph = fx.Graph()
    graph.output(graph.graph_copy(part.graph, {})).meta = copy.copy(part.graph.output_node().meta)
    for node in graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), device)
        if "val" in node.meta:
            node.meta["val"] = tree_map_only(FakeTensor, tensor, node.meta["val"])
    return fx.GraphModule(part, graph)


@contextmanager
def _h100_present() -> Iterator[None]:
    described = SimpleNamespace(
        **PROPERTIES._asdict(), minor=0, name="H100", total_memory=80 * 2**30, L2_cache_size=50 * 2**20
    )
    with (
        mock.patch.object(DeviceProperties, "create", return_value=PROPERTIES),
        mock.patch.object(torch.cuda, "get_device_properties", return_value=described),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=(9, 0)),
        mock.patch("torch._inductor.fx_passes.joint_graph.lazy_init"),  # whose patterns are traced on the device
        mock.patch.object(FakeTensor, "copy_", lambda *tensors: torch.ops.aten.copy_(*tensors), create=True),
        mock.patch.object(scheduler, "has_triton", return_value=True),
    ):
        yield


def _touched(name: str, args: Any, read: list[Tensor], written: list[Tensor]) -> list[Tensor]:
    """Returns each tensor as often as the kernel reads or writes it."""
    if name == "softmax_loss":
        return [args[0]] * 3
    if name == "unnormalised_softmax_loss":
        return [args[0]] * 2
    if name == "_fused_adamw_":  # the weights and both averages both ways, and the gradients
        return [*args[0] * 2, *args[1], *args[2] * 2, *args[3] * 2]
    if name in ("embedding", "index_select", "gather"):
        return written * 2
    if name in ("copy_", "_foreach_copy_"):
        return read
    if name.endswith("_like") or name.startswith("new_") or name in ("fill_", "zero_"):
        return written
    return read + (written or _tensors(args[0]))


def _launches(name: str, args: Any) -> int:
    if not name.startswith(("_foreach", "_fused_adam")):
        return 1
    return math.ceil(max(len(args[0]) / _TENSORS_PER_LAUNCH, sum(map(Tensor.numel, args[0])) / _ELEMENTS_PER_LAUNCH))


def _is_product(name: str) -> bool:
    return name in ("mm", "addmm", "addmm_", "gelu_backward_product")


def _is_free(name: str) -> bool:
    return "empty" in name or name in ("_unsafe_view", "resize_")


def _tensors(tree: Any) -> list[Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, Tensor) and each.is_meta]


def _bytes(tensors: list[Tensor]) -> int:
    return sum(min(each.nbytes, each.untyped_storage().nbytes()) for each in tensors)

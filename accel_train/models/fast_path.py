"""Picks the fastest network for a model. The start-up check admits one only if it gives the stock model's results."""

import copy
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accel_train.config.settings import Switch
from accel_train.console import warn
from accel_train.data.batch import Batch
from accel_train.errors import UserError, first_line
from accel_train.kernels.checks import Mismatch
from accel_train.kernels.switches import Kernels, using_kernels
from accel_train.models.kinds import ModelKind
from accel_train.models.networks.base import Network
from accel_train.models.networks.flat import Flat, FlatClassifier, FlatWithStockHead
from accel_train.models.networks.openai_gpt import OpenAIGPT
from accel_train.models.networks.padded import Padded
from accel_train.models.networks.t5 import T5
from accel_train.models.small_copy import EXAMPLES, made_up_batch, small_copy
from accel_train.models.transformers_log import muted

_OWN_NETWORKS: dict[tuple[str, ModelKind], type[Network]] = {
    ("t5", ModelKind.SEQ2SEQ): T5,
    ("mt5", ModelKind.SEQ2SEQ): T5,
    ("openai-gpt", ModelKind.CAUSAL): OpenAIGPT,
}
_GENERAL_NETWORKS: dict[ModelKind, list[type[Network]]] = {
    ModelKind.MASKED: [Flat, FlatWithStockHead],
    ModelKind.CAUSAL: [Flat, FlatWithStockHead],
    ModelKind.CLASSIFIER: [FlatClassifier],
    ModelKind.TAGGER: [Flat],
    ModelKind.EMBEDDER: [Flat],
    ModelKind.SEQ2SEQ: [],
}
_TOLERANCE = 1e-3
_CPU = torch.device("cpu")


def choose_network(model: PreTrainedModel, kind: ModelKind, fast_path: Switch) -> type[Network]:
    """Returns the first candidate that passes the check, or else `Padded`. It reads none of the model's weights."""
    if fast_path is False:
        return Padded
    own = _OWN_NETWORKS.get((model.config.model_type, kind))
    candidates = [own] if own else _GENERAL_NETWORKS[kind]
    reason = "of the encoder-decoders, only the T5 family has one"
    for network in candidates:
        try:
            check_network(network, model, kind)
        except Exception as error:  # an architecture can object to a flat batch in any way
            reason = first_line(error)
        else:
            return network
    problem = f"{type(model).__name__} cannot take the fast path: {reason}."
    if fast_path is True:
        raise UserError(f"train.fast_path=true, but {problem} Leave it at auto to train on padded batches.")
    warn(f"{problem} It runs on padded batches, to the same result.")
    return Padded


@muted()
@using_kernels(_CPU, Kernels())
def check_network(network: type[Network], model: PreTrainedModel, kind: ModelKind) -> None:
    """Raises unless `network` matches a small copy of `model` run one example at a time, in fp32 without dropout."""
    stock, batch = small_copy(model), made_up_batch(kind)
    fast, plain = network(copy.deepcopy(stock), fused=True), Padded(stock)
    got = _gradients(fast, kind, [batch])
    wanted = _gradients(plain, kind, [made_up_batch(kind, example) for example in EXAMPLES[:, None]])
    noise = 1e-2 * torch.cat([each.flatten() for each in wanted.values()]).norm()  # some are zero but for rounding
    for name, gradient in wanted.items():
        error = (got.get(name, 0) - gradient).norm() / (gradient.norm() + noise)
        if not error <= _TOLERANCE:
            raise Mismatch(f"the gradient of {name} differs from the stock model's by {error:.0e}")
    for output in ["hidden"] if kind is ModelKind.EMBEDDER else ["hidden", "logits", "log_probs"]:
        with torch.no_grad():
            ours, theirs = (getattr(each, output)(each.load(batch, _CPU)) for each in (fast, plain))
        if not (error := (ours - theirs).norm() / theirs.norm()) <= _TOLERANCE:
            raise Mismatch(f"its `{output}` differs from the stock model's by {error:.0e}")


class DeviceCheck:
    """Runs a small copy of a model on a device, and holds its gradients against those of a CPU in fp32."""

    def __init__(self, network: Network, kind: ModelKind, device: torch.device, dtype: torch.dtype) -> None:
        self._network, self._kind, self._device, self._dtype = network, kind, device, dtype

    @muted()
    def prepare(self) -> None:
        """Raises if the small copy does not run even on a CPU, so that nothing can be checked on it."""
        try:
            _ = self._wanted
        except Exception as error:  # not every architecture can be made small
            raise Mismatch("no small copy of this model runs, so nothing can be checked") from error

    def as_it_is(self) -> None:
        """Raises unless the device runs it right, and also has dropout where no gradient is recorded."""
        self.prepare()
        self._require(self._overall(self._own_errors), _TOLERANCE if self._dtype == torch.float32 else 0.5)
        network = self._network.like(copy.deepcopy(self._small)).to(self._device).train()
        with torch.no_grad():
            network.hidden(network.load(made_up_batch(self._kind), self._device))

    def changed(self, change: Callable[[Network], object], passes: int = 1, *, strictly: bool = False) -> None:
        """Raises if `change` adds much to the precision's own error: overall or, `strictly`, in any one parameter."""
        rounding = _TOLERANCE if self._dtype == torch.float32 else 0.02
        measure = self._worst if strictly else self._overall
        self._require(measure(self._errors(change, passes)), rounding + 3 * measure(self._own_errors))

    def _overall(self, errors: Tensor) -> float:
        return float(errors.norm() / torch.nn.utils.get_total_norm(self._wanted.values()))

    def _worst(self, errors: Tensor) -> float:
        norms = torch.stack([each.norm() for each in self._wanted.values()])
        return float((errors / (norms + 1e-2 * norms.norm())).max())  # some are zero but for rounding

    @staticmethod
    def _require(error: float, allowed: float) -> None:
        if not error <= allowed:
            raise Mismatch(f"the gradients are off by {error:.0e}")

    @cached_property
    def _own_errors(self) -> Tensor:
        return self._errors(lambda _: None, 1)

    @muted()
    def _errors(self, change: Callable[[Network], object], passes: int) -> Tensor:
        network = self._network.like(copy.deepcopy(self._small)).to(self._device)
        change(network)
        got = _gradients(network, self._kind, [made_up_batch(self._kind)] * passes, self._device, self._dtype)
        return torch.stack([(got[name].cpu() / passes - each).norm() for name, each in self._wanted.items()])

    @cached_property
    def _small(self) -> PreTrainedModel:
        return small_copy(self._network.model)

    @cached_property
    def _wanted(self) -> dict[str, Tensor]:
        with using_kernels(_CPU, Kernels()):
            return _gradients(Padded(copy.deepcopy(self._small)), self._kind, [made_up_batch(self._kind)])


@muted()
def has_idle_parameters(model: PreTrainedModel, kind: ModelKind) -> bool:
    """Tells whether some parameter may get no gradient. DDP has to be told, and is then slower."""
    try:
        small = small_copy(model)
        return len(_gradients(Padded(small), kind, [made_up_batch(kind, EXAMPLES[:2])])) < len(list(small.parameters()))
    except Exception:  # not every architecture can be made small
        return True


@torch.enable_grad()
def _gradients(
    network: Network,
    kind: ModelKind,
    batches: Iterable[Batch],
    device: torch.device = _CPU,
    dtype: torch.dtype = torch.float32,
) -> dict[str, Tensor]:
    for batch in batches:
        inputs = network.load(batch, device)
        network.begin_pass()
        with nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype):
            is_embedder = kind is ModelKind.EMBEDDER
            loss = network.hidden(inputs).sin().sum() if is_embedder else network.cross_entropy(inputs)[0]
        loss.backward()
    return {name: each.grad for name, each in network.model.named_parameters() if each.grad is not None}

"""Picks the fastest network for a model. The start-up check admits one only if it gives the stock model's results."""

import copy
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from accel_train.config.settings import Switch
from accel_train.console import warn
from accel_train.data.batch import Batch
from accel_train.data.hashing import below, hashed
from accel_train.data.ragged import Ragged, ragged_arange
from accel_train.errors import UserError
from accel_train.kernels.attention import AttentionConfig, flash_attention, grouped_attention, suits_flash
from accel_train.kernels.layout import plan_layout
from accel_train.models.kinds import ModelKind
from accel_train.models.lora import adapt_alike
from accel_train.models.networks.base import Network
from accel_train.models.networks.flat import Flat, FlatClassifier, FlatWithStockHead
from accel_train.models.networks.openai_gpt import OpenAIGPT
from accel_train.models.networks.padded import Padded
from accel_train.models.networks.t5 import T5
from accel_train.models.overrides import edited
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
_LENGTHS = np.array([2, 23, 7, 19])
_VOCABULARY, _SPECIALS, _POSITIONS = 100, 10, 64
_TOLERANCE = 1e-3
_CPU = torch.device("cpu")
_SMALL = {
    "vocab_size": _VOCABULARY,
    "num_attention_heads": 4,
    **dict.fromkeys(["hidden_size", "embedding_size", "pooler_hidden_size"], 64),
    **dict.fromkeys(["head_dim", "d_kv"], 16),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "hidden_dim", "n_inner", "d_ff", "ffn_dim"], 96),
    "num_decoder_layers": 2,
}
_REACH = re.compile(r"sliding_window|window_size|local_attention|attention_chunk_size")


def choose_network(
    model: PreTrainedModel, kind: ModelKind, fast_path: Switch, device: torch.device, dtype: torch.dtype
) -> type[Network]:
    """Returns the first candidate that passes the check, or else `Padded`. It reads none of the model's weights."""
    if fast_path is False:
        return Padded
    own = _OWN_NETWORKS.get((model.config.model_type, kind))
    candidates = [own] if own else _GENERAL_NETWORKS[kind]
    reason = "of the encoder-decoders, only the T5 family has one"
    for network in candidates:
        try:
            check_network(network, model, kind)
            check_flash_attention(device, dtype)
        except Exception as error:  # an architecture can object to a flat batch in any way
            reason = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        else:
            return network
    problem = f"{type(model).__name__} cannot take the fast path: {reason}."
    if fast_path is True:
        raise UserError(f"train.fast_path=true, but {problem} Leave it at auto to train on padded batches.")
    warn(f"{problem} It runs on padded batches, to the same result.")
    return Padded


class Mismatch(Exception):
    """A fast network or kernel has given another result than the stock one."""


@muted()
def check_network(network: type[Network], model: PreTrainedModel, kind: ModelKind) -> None:
    """Raises unless `network` matches a small copy of `model` run one example at a time, in fp32 without dropout."""
    stock = _small_copy(model)
    fast, plain, examples = network(copy.deepcopy(stock), fused=True), Padded(stock), np.arange(len(_LENGTHS))
    got = _gradients(fast, kind, [_batch(kind, examples)])
    wanted = _gradients(plain, kind, [_batch(kind, example) for example in examples[:, None]])
    noise = 1e-2 * torch.cat([each.flatten() for each in wanted.values()]).norm()  # some are zero but for rounding
    for name, gradient in wanted.items():
        error = (got.get(name, 0) - gradient).norm() / (gradient.norm() + noise)
        if not error <= _TOLERANCE:
            raise Mismatch(f"the gradient of {name} differs from the stock model's by {error:.0e}")
    for output in ["hidden"] if kind is ModelKind.EMBEDDER else ["hidden", "logits", "log_probs"]:
        with torch.no_grad():
            ours, theirs = (getattr(each, output)(each.load(_batch(kind, examples), _CPU)) for each in (fast, plain))
        if not (error := (ours - theirs).norm() / theirs.norm()) <= _TOLERANCE:
            raise Mismatch(f"its `{output}` differs from the stock model's by {error:.0e}")


@muted()
def has_idle_parameters(model: PreTrainedModel, kind: ModelKind) -> bool:
    """Tells whether some parameter may get no gradient. DDP has to be told, and is then slower."""
    try:
        small = _small_copy(model)
        return len(_gradients(Padded(small), kind, [_batch(kind, np.arange(2))])) < len(list(small.parameters()))
    except Exception:  # not every architecture can be made small
        return True


def check_flash_attention(device: torch.device, dtype: torch.dtype) -> None:
    """Raises if this device would use the flash kernel, and that disagrees with the grouped one."""
    generator, layout = torch.Generator().manual_seed(0), plan_layout(_LENGTHS, device)
    q, k, v, probe = (torch.randn(_LENGTHS.sum(), heads, 64, generator=generator) for heads in (4, 2, 2, 4))
    if not suits_flash(q.to(device, dtype)):
        return

    def results(kernel: Callable[..., Tensor], pattern: AttentionConfig, precision: torch.dtype) -> Tensor:
        inputs = [each.to(device, dtype).to(precision).requires_grad_() for each in (q, k, v)]
        output = kernel(*inputs, layout, pattern)
        gradients = torch.autograd.grad(output, inputs, probe.to(output))
        return torch.cat([each.float().flatten() for each in (output, *gradients)])

    for pattern in (AttentionConfig(0.2, causal, window=window) for causal in (False, True) for window in (None, 5)):
        got, wanted = results(flash_attention, pattern, dtype), results(grouped_attention, pattern, torch.float32)
        if not (error := (got - wanted).norm() / wanted.norm()) <= 0.02:
            raise Mismatch(f"this device's flash attention is off by {error:.0e}")


@torch.random.fork_rng(devices=[])
def _small_copy(model: PreTrainedModel) -> PreTrainedModel:
    torch.default_generator.manual_seed(0)
    small = type(model)(small_config(model.config)).float()
    adapt_alike(small, model)  # a network that read a layer's weight without calling it would miss its adapter
    with torch.no_grad():
        # Fresh biases and norms are constants and fresh attention is nearly uniform, which would hide mistakes.
        for parameter in small.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        if (head := small.get_output_embeddings()) is not None:
            head.weight *= 8 / (head.weight.norm(dim=1).mean())  # logits large enough for a cap on them to show
    return small.eval()


def small_config(config: PreTrainedConfig) -> PreTrainedConfig:
    values = config.to_dict()
    changes: dict[str, Any] = {
        key: size for key, size in _SMALL.items() if values.get(config.attribute_map.get(key, key))
    }
    if shared_heads := values.get("num_key_value_heads"):
        changes["num_key_value_heads"] = 2 if shared_heads < config.num_attention_heads else 4
    if 0 < (getattr(config, "max_position_embeddings", None) or 0) < _POSITIONS:
        changes["max_position_embeddings"] = _POSITIONS
    kinds = values.get("layer_types") or [None]
    changes["num_hidden_layers"] = min(config.num_hidden_layers, max(2, 1 + max(map(kinds.index, kinds))))
    for key, value in values.items():
        if _REACH.fullmatch(key) and type(value) is int:  # short enough to matter in these sequences
            changes[key] = 8
        elif key.endswith("_token_id") and value is not None:
            changes[key] = min(value, _SPECIALS - 1) if isinstance(value, int) else _SPECIALS - 1
    small = edited(config, changes)
    small.num_labels = 2  # a single output, as in regression, has no cross-entropy
    return small


def _batch(kind: ModelKind, examples: np.ndarray) -> Batch:
    """Returns made-up examples, each the same in whichever batch it stands."""

    def ids(lengths: np.ndarray, salt: int) -> Ragged:
        bits = hashed(salt, np.repeat(examples, lengths), ragged_arange(lengths))
        return Ragged(_SPECIALS + below(bits, _VOCABULARY - _SPECIALS), lengths)

    tokens = ids(_LENGTHS[examples], 0)
    if kind is ModelKind.CLASSIFIER:
        return Batch(tokens, tokens.starts, examples % 2)
    rows = np.flatnonzero(tokens.column % 3 != 1)
    source = ids(_LENGTHS[::-1][examples], 1) if kind is ModelKind.SEQ2SEQ else None
    targets = ids(tokens.lengths, 2).values[rows]
    return Batch(tokens, rows, targets % 2 if kind.has_labels else targets, source=source)


def _gradients(network: Network, kind: ModelKind, batches: Iterable[Batch]) -> dict[str, Tensor]:
    with torch.enable_grad():
        for batch in batches:
            inputs = network.load(batch, _CPU)
            loss = (
                network.hidden(inputs).sin().sum() if kind is ModelKind.EMBEDDER else network.cross_entropy(inputs)[0]
            )
            loss.backward()
    return {name: each.grad for name, each in network.model.named_parameters() if each.grad is not None}

"""A small copy of a model, with made-up examples, lets a check run without the model's weights."""

import re
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from accel_train.data.batch import Batch
from accel_train.data.hashing import Ints, below, hashed
from accel_train.data.ragged import Ragged, ragged_arange
from accel_train.models.kinds import ModelKind
from accel_train.models.lora import adapt_alike
from accel_train.models.overrides import edited

_LENGTHS = np.array([2, 23, 7, 19])
EXAMPLES = np.arange(len(_LENGTHS))
_VOCABULARY, _SPECIALS, _POSITIONS = 100, 10, 64
_SMALL = {
    "vocab_size": _VOCABULARY,
    "num_attention_heads": 4,
    **dict.fromkeys(["hidden_size", "embedding_size", "pooler_hidden_size"], 64),
    **dict.fromkeys(["head_dim", "d_kv"], 16),
    **dict.fromkeys(["intermediate_size", "moe_intermediate_size", "hidden_dim", "n_inner", "d_ff", "ffn_dim"], 96),
    "num_decoder_layers": 2,
}
_REACH = re.compile(r"sliding_window|window_size|local_attention|attention_chunk_size")


@torch.random.fork_rng(devices=[])
def small_copy(model: PreTrainedModel) -> PreTrainedModel:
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


def made_up_batch(kind: ModelKind, examples: Ints = EXAMPLES) -> Batch:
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

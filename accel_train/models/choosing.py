"""Picks the fastest network that is right for a model."""

import torch
from transformers import PreTrainedModel

from accel_train.config.settings import Switch
from accel_train.console import warn
from accel_train.errors import UserError
from accel_train.models.check import check_flash_attention, check_network
from accel_train.models.kinds import ModelKind
from accel_train.models.leaves import swap_leaves
from accel_train.models.networks.base import Network
from accel_train.models.networks.classifier import FlatClassifier
from accel_train.models.networks.flat import Flat, FlatWithStockHead
from accel_train.models.networks.openai_gpt import OpenAIGPT, widen_causal_mask
from accel_train.models.networks.padded import Padded
from accel_train.models.networks.t5 import T5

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
    ModelKind.SEQ2SEQ: [],
}


def choose_network(
    model: PreTrainedModel, kind: ModelKind, fast_path: Switch, device: torch.device, dtype: torch.dtype
) -> type[Network]:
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


def build_network(network: type[Network], model: PreTrainedModel, fast_path: Switch) -> Network:
    if fast_path is not False:
        swap_leaves(model)
    if network is Padded and model.config.model_type == "openai-gpt":
        widen_causal_mask(model)
    return network(model)

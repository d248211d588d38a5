"""Transformers configs: loading one, overriding its fields, and fitting it to a tokenizer."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import GENERATION_CONFIG_NAME, cached_file

from accel_train.config.model import ModelSettings
from accel_train.errors import UserError, suggest
from accel_train.models.kinds import ModelKind
from accel_train.models.origin import Origin

_SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "mask_token_id")


def model_origin(settings: ModelSettings) -> Origin | None:
    name = settings.name
    return None if name is None else Origin("model.name", name, settings.revision, settings.trust_remote_code)


def read_config(origin: Origin) -> PreTrainedConfig:
    with origin.opened() as arguments:
        return AutoConfig.from_pretrained(**arguments)


def starting_config(settings: ModelSettings, kind: ModelKind) -> PreTrainedConfig:
    """The config that the settings describe, if it is of a model that can do the job."""
    if origin := model_origin(settings):
        config, label = read_config(origin), f"model.name={settings.name}"
    elif settings.type in transformers.CONFIG_MAPPING:
        config, label = AutoConfig.for_model(settings.type), f"model.type={settings.type}"
    else:
        offer = suggest(str(settings.type), transformers.CONFIG_MAPPING.keys())
        raise UserError(f"model.type={settings.type} is not a Transformers model type. {offer}")
    if origin and settings.pretrained and kind is ModelKind.CAUSAL:
        _keep_end_tokens(config, origin)
    config = _with_overrides(config, settings.config)
    if not _is_of_kind(config, kind):
        raise UserError(f"{label} is a {config.model_type} model, and this task needs {kind.description}.")
    if getattr(config, "router_aux_loss_coef", 0):
        raise UserError(
            f"{label} is a mixture of experts, and its router loss would be left out. "
            "To train without that loss, add model.config.router_aux_loss_coef=0."
        )
    return config


def edited(config: PreTrainedConfig, changes: Mapping[str, Any]) -> PreTrainedConfig:
    """A copy with `changes`, built anew so that the fields which derive from them follow."""
    cls, values = type(config), config.to_dict()
    declared = {field.name for field in dataclasses.fields(cls)}
    plain = cls(**{key: value for key, value in values.items() if key in declared}).to_dict()
    values = {key: value for key, value in values.items() if key in declared or plain.get(key) != value}
    changes = {cls.attribute_map.get(key, key): value for key, value in changes.items()}
    if layers := changes.get(cls.attribute_map.get("num_hidden_layers", "num_hidden_layers")):
        for key, value in list(values.items()):  # lists with an entry for each layer
            if "layer" in key and isinstance(value, list) and len(value) == config.num_hidden_layers:
                values[key] = value[:layers] if layers <= len(value) else None
    return cls(**_merged(values, changes))


def follow_tokenizer(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, settings: ModelSettings) -> None:
    """Gives a model with random weights its tokenizer's size and special ids, and checks any other's size."""
    if settings.pretrained:
        needed = tokenizer.vocab_size  # added tokens get new embeddings
    else:
        needed = len(tokenizer)
        start = getattr(config, "decoder_start_token_id", None)
        starts_with_eos = start is not None and start == config.eos_token_id
        ids = {key: getattr(tokenizer, key) for key in _SPECIAL_IDS if hasattr(config, key)}
        if config.is_encoder_decoder:
            ids["decoder_start_token_id"] = tokenizer.eos_token_id if starts_with_eos else tokenizer.pad_token_id
        config.update(
            {key: value for key, value in {"vocab_size": needed, **ids}.items() if key not in settings.config}
        )
    if needed > config.vocab_size:
        raise UserError(
            f"The tokenizer has {needed:,} tokens and the model has embeddings for {config.vocab_size:,}. "
            "Leave out tokenizer.name and model.config.vocab_size, or add model.pretrained=false."
        )


def _keep_end_tokens(config: PreTrainedConfig, origin: Origin) -> None:
    """A chat model often lists its end of turn in `generation_config.json` alone."""
    with origin.opened():
        file = cached_file(
            origin.location(),
            GENERATION_CONFIG_NAME,
            revision=origin.revision,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        listed = _listed(json.loads(Path(file).read_bytes()).get("eos_token_id")) if file else []
    own = _listed(getattr(config, "eos_token_id", None))
    if more := [each for each in listed if each not in own]:
        config.eos_token_id = own + more


def _listed(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def _with_overrides(config: PreTrainedConfig, overrides: Mapping[str, Any]) -> PreTrainedConfig:
    known = [*config.to_dict(), *config.attribute_map]
    if unknown := [key for key in overrides if not hasattr(config, key)]:
        model = config.model_type
        raise UserError(*(f"model.config.{key}: {model} has no such field. {suggest(key, known)}" for key in unknown))
    try:
        return edited(config, overrides) if overrides else config
    except (StrictDataclassError, ValueError, TypeError) as error:
        raise misconfigured(overrides, error) from error


def misconfigured(overrides: Mapping[str, Any], error: Exception) -> UserError:
    typed = " ".join(f"model.config.{key}={value}" for key, value in overrides.items())
    return UserError(f"{typed}: Transformers cannot build this model. {' '.join(str(error).split())}")


def _is_of_kind(config: PreTrainedConfig, kind: ModelKind) -> bool:
    def offered(kind: ModelKind) -> bool:
        remote = getattr(config, "auto_map", {})
        return kind.auto_class in remote or type(config) in getattr(transformers, kind.auto_class)._model_mapping

    # Transformers also offers BERT as a causal model, where it would see the very tokens that it is to predict.
    bidirectional = offered(ModelKind.MASKED) and not getattr(config, "is_decoder", False)
    right_direction = {ModelKind.MASKED: bidirectional, ModelKind.CAUSAL: not bidirectional}.get(kind, True)
    return offered(kind) and right_direction and config.is_encoder_decoder == (kind is ModelKind.SEQ2SEQ)


def _merged(values: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    def merge(old: Any, new: Any) -> Any:
        return _merged(old, new) if isinstance(old, dict) and isinstance(new, dict) else new

    return {**values, **{key: merge(values.get(key), value) for key, value in changes.items()}}

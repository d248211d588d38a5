"""Transformers configs: the one that the settings describe, and fitting it to a tokenizer."""

from pathlib import Path

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME

from accel_train.config.model import ModelSettings
from accel_train.console import say
from accel_train.errors import UserError, suggest
from accel_train.models.end_tokens import as_list, end_ids
from accel_train.models.kinds import ModelKind
from accel_train.models.multimodal import is_multimodal, text_config
from accel_train.models.origin import Origin
from accel_train.models.overrides import with_overrides
from accel_train.models.quantization import forget_quantization, require_reversible
from accel_train.models.transformers_log import muted
from accel_train.storage.integrity import require_whole

_SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "mask_token_id")


def model_origin(settings: ModelSettings) -> Origin | None:
    name = settings.name
    return None if name is None else Origin("model.name", name, settings.revision, settings.trust_remote_code)


def read_config(origin: Origin) -> PreTrainedConfig:
    with origin.opened() as arguments:
        return AutoConfig.from_pretrained(**arguments)


def starting_config(settings: ModelSettings, kind: ModelKind) -> PreTrainedConfig:
    """The config that the settings describe, if it is of a model that can do the job."""
    origin, overrides = model_origin(settings), dict(settings.config)
    config = _named_config(origin, settings) if origin else _default_config(str(settings.type))
    label = f"model.name={settings.name}" if origin else f"model.type={settings.type}"
    if is_multimodal(config):
        config = _text_model(config, label)
        overrides = overrides.pop("text_config", {}) | overrides
    forget_quantization(config)
    if origin and settings.pretrained and kind is ModelKind.CAUSAL:
        _keep_end_tokens(config, origin)
    config = with_overrides(config, overrides, settings)
    if not _is_of_kind(config, kind):
        raise UserError(f"{label} is a {config.model_type} model, and this task needs {kind.description}.")
    return config


def is_bidirectional(config: PreTrainedConfig) -> bool:
    """Whether it is an encoder alone."""
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return _is_offered(config, ModelKind.MASKED) and not decodes


def follow_tokenizer(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, settings: ModelSettings) -> None:
    """Gives a model with random weights its tokenizer's size and special ids, and checks any other's size."""
    if settings.pretrained:
        # Added tokens get new embeddings. In Transformers 5.17, mBART-50's `vocab_size` is one too many.
        needed = min(tokenizer.vocab_size, len(tokenizer))
    else:
        needed = len(tokenizer)
        start = getattr(config, "decoder_start_token_id", None)
        starts_with_eos = start is not None and start == config.eos_token_id
        ids = {key: getattr(tokenizer, key) for key in _SPECIAL_IDS if hasattr(config, key)}
        if config.is_encoder_decoder:
            ids["decoder_start_token_id"] = tokenizer.eos_token_id if starts_with_eos else tokenizer.pad_token_id
        for key, value in {"vocab_size": needed, **ids}.items():
            if key not in settings.config:
                _set_id(config, key, value, tokenizer.eos_token_id)
    if needed > config.vocab_size:
        raise UserError(
            f"The tokenizer has {needed:,} tokens and the model has embeddings for {config.vocab_size:,}. "
            "Leave out tokenizer.name and model.config.vocab_size, or add model.pretrained=false."
        )


def _set_id(config: PreTrainedConfig, key: str, value: int | None, stand_in: int | None) -> None:
    try:
        setattr(config, key, value)
    except StrictDataclassError:  # some configs insist on a token that the tokenizer has no use for
        setattr(config, key, stand_in or 0)


def _named_config(origin: Origin, settings: ModelSettings) -> PreTrainedConfig:
    if not settings.pretrained:
        return read_config(origin)
    require_whole(Path(origin.location()))
    # Transformers would load the adapter's base, and leave the adapter in it unmerged.
    if adapter := origin.json(ADAPTER_CONFIG_NAME):
        raise UserError(
            f"{origin.key}={origin.name} is a PEFT adapter of {adapter.get('base_model_name_or_path')}, and not a "
            "model. Give the model/ folder of its run, or merge it into its base with PEFT's merge_and_unload()."
        )
    config = read_config(origin)
    require_reversible(config, origin)
    return config


def _default_config(model_type: str) -> PreTrainedConfig:
    if model_type not in transformers.CONFIG_MAPPING:
        offer = suggest(model_type, transformers.CONFIG_MAPPING.keys())
        raise UserError(f"model.type={model_type} is not a Transformers model type. {offer}")
    with muted():  # a warning that holds for the typed fields too is given when they are applied
        return AutoConfig.for_model(model_type)


def _text_model(config: PreTrainedConfig, label: str) -> PreTrainedConfig:
    if (text := text_config(config)) is None:
        raise UserError(
            f"{label} is a multimodal {config.model_type} model, and Transformers cannot run its text model, "
            f"{config.text_config.model_type}, as a decoder on its own. Give a model of text alone."
        )
    say(f"{label} is multimodal. Only its text model, {text.model_type}, is used and saved.")
    return text


def _keep_end_tokens(config: PreTrainedConfig, origin: Origin) -> None:
    """A chat model often lists its end of turn in `generation_config.json` alone."""
    listed = as_list(origin.json(GENERATION_CONFIG_NAME).get("eos_token_id"))
    own = end_ids(config)
    if more := [each for each in listed if each not in own]:
        config.eos_token_id = own + more


def _is_of_kind(config: PreTrainedConfig, kind: ModelKind) -> bool:
    # Transformers also offers BERT as a causal model, where it would see the very tokens that it is to predict.
    bidirectional = is_bidirectional(config)
    right_direction = {ModelKind.MASKED: bidirectional, ModelKind.CAUSAL: not bidirectional}.get(kind, True)
    return _is_offered(config, kind) and right_direction and config.is_encoder_decoder == (kind is ModelKind.SEQ2SEQ)


def _is_offered(config: PreTrainedConfig, kind: ModelKind) -> bool:
    remote = getattr(config, "auto_map", {})
    return kind.auto_class in remote or type(config) in getattr(transformers, kind.auto_class)._model_mapping

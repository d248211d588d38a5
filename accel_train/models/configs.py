"""Reads a model's config and generation config, and fits them to the settings and the tokenizer."""

import copy
from pathlib import Path
from typing import Any

import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME

from accel_train.config.settings import ModelSettings, Settings
from accel_train.console import say
from accel_train.errors import UserError, suggest
from accel_train.models.kinds import ModelKind, as_list, end_ids
from accel_train.models.overrides import with_overrides
from accel_train.models.source import ModelSource
from accel_train.models.transformers_log import muted
from accel_train.runs.integrity import require_intact

_SPECIAL_IDS = ("pad_token_id", "bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id", "mask_token_id")
TEXT_WEIGHTS = {
    r"^(?:model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?": "model.",
}
"""This maps the names of a text model's weights in a multimodal checkpoint to their names in a model of its own."""

_SAME_ON_TEXT = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
"""Their positions have three axes, which on text all hold the same number."""
_REVERSIBLE = ("fp8", "mxfp4")
"""Transformers can undo these methods of quantization on a CPU, with no other library."""
_IDS_IN_CONFIG = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_eos_token_id")


def model_source(settings: ModelSettings, key: str = "model.name") -> ModelSource | None:
    name = settings.name
    return None if name is None else ModelSource(key, name, settings.revision, settings.trust_remote_code)


def read_config(source: ModelSource) -> PreTrainedConfig:
    with source.opened() as arguments:
        return AutoConfig.from_pretrained(**arguments)


def starting_config(settings: ModelSettings, kind: ModelKind, key: str = "model.name") -> PreTrainedConfig:
    """Returns the config that the settings describe, and refuses a model of the wrong kind, citing `key`."""
    source, overrides = model_source(settings, key), dict(settings.config)
    config = _named_config(source, settings) if source else _default_config(str(settings.type))
    label = f"{key}={settings.name}" if source else f"model.type={settings.type}"
    if is_multimodal(config):
        config = _text_model(config, label)
        overrides = overrides.pop("text_config", {}) | overrides
    forget_quantization(config)
    if source and settings.pretrained and kind is ModelKind.CAUSAL:
        _keep_end_tokens(config, source)
    config = with_overrides(config, overrides | _depth(config, overrides, settings.depth), settings)
    if not _is_of_kind(config, kind):
        if kind is ModelKind.CLASSIFIER and _is_of_kind(config, ModelKind.CAUSAL):
            raise UserError(
                f"{label} is a {config.model_type} model, for which Transformers has no classifier. Give another "
                "architecture, such as llama, or teach it to write the labels with recipe=sft."
            )
        raise UserError(f"{label} is a {config.model_type} model, and this task needs {kind.description}.")
    return config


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


def generation_config(model: PreTrainedModel, settings: Settings, checkpoint: Path | None = None) -> GenerationConfig:
    """Returns the model's own generation config, with the run's token ids and the options that the user chose.

    Under LoRA `model` is the base, so what the run has saved so far is read from its `checkpoint`.
    """
    is_saved = checkpoint is not None and (checkpoint / GENERATION_CONFIG_NAME).is_file()
    own = (GenerationConfig.from_pretrained(checkpoint) if is_saved else model.generation_config).to_diff_dict()
    own.pop("_from_model_config", None)  # with which Transformers 4 would make it anew from the model's config
    options = settings.generation.laid_over(own, is_encoder_decoder=model.config.is_encoder_decoder)
    return GenerationConfig(**options | _token_ids(model.config, own))


def is_bidirectional(config: PreTrainedConfig) -> bool:
    """Returns whether the model is an encoder alone."""
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False)
    return _is_offered(config, ModelKind.MASKED) and not decodes


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Returns whether it is a multimodal class of Transformers' own. Remote code may lay its weights out in any way."""
    has_text_model = isinstance(getattr(config, "text_config", None), PreTrainedConfig)
    return has_text_model and not config.is_encoder_decoder and type(config).__module__.startswith("transformers.")


def text_config(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """Returns the config of the text model on its own, if Transformers has that as a decoder."""
    text = copy.deepcopy(config.text_config)
    if plain := _SAME_ON_TEXT.get(text.model_type):
        values = {key: value for key, value in text.to_dict().items() if key != "model_type"}
        values["rope_parameters"] = {key: value for key, value in text.rope_parameters.items() if "mrope" not in key}
        text = AutoConfig.for_model(plain, **values)
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    # The head belongs to the whole model, and so does the word on its tie.
    for key in ("tie_word_embeddings", "bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id"):
        if (value := getattr(config, key, None)) is not None:
            setattr(text, key, list(value) if isinstance(value, tuple) else value)
    return text


def require_reversible(config: PreTrainedConfig, source: ModelSource) -> None:
    """Refuses quantization that cannot be undone. Transformers would read an unknown method's numbers as weights."""
    if (quantization := _quantization(config)) and (method := quantization.get("quant_method")) not in _REVERSIBLE:
        raise UserError(
            f"{source.key}={source.name} is quantized (its quantization_config has the method {method}), and only "
            f"{' and '.join(_REVERSIBLE)} can be undone. Give the model that it was made from."
        )


def dequantizing(config: PreTrainedConfig) -> dict[str, Any]:
    """Returns the fields under which the weights of a checkpoint with this config are loaded as plain ones."""
    quantization = _quantization(config)
    is_reversible = quantization.get("quant_method") in _REVERSIBLE
    return {"quantization_config": {**quantization, "dequantize": True}} if is_reversible else {}


def forget_quantization(config: PreTrainedConfig) -> None:
    """Removes `quantization_config`, or a reader would take the trained model's plain weights for quantized ones."""
    vars(config).pop("quantization_config", None)


def _set_id(config: PreTrainedConfig, key: str, value: int | None, fallback: int | None) -> None:
    try:
        setattr(config, key, value)
    except StrictDataclassError:  # some configs insist on a token that the tokenizer has no use for
        setattr(config, key, fallback or 0)


def _named_config(source: ModelSource, settings: ModelSettings) -> PreTrainedConfig:
    if not settings.pretrained:
        return read_config(source)
    require_intact(Path(source.location()))
    # Transformers would load the adapter's base, and leave the adapter in it unmerged.
    if adapter := source.json(ADAPTER_CONFIG_NAME):
        raise UserError(
            f"{source.key}={source.name} is a PEFT adapter of {adapter.get('base_model_name_or_path')}, and not a "
            "model. Give the model/ folder of its run, or merge it into its base with PEFT's merge_and_unload()."
        )
    config = read_config(source)
    require_reversible(config, source)
    return config


def _depth(config: PreTrainedConfig, overrides: dict[str, Any], depth: int | None) -> dict[str, int]:
    """Returns the fields that `model.depth` sets: in an encoder-decoder, those of both halves."""
    own = config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    fields = [own, *(name for name in ("decoder_layers", "num_decoder_layers") if hasattr(config, name))]
    for name in ("num_hidden_layers", own):
        if depth and overrides.get(name, depth) != depth:
            raise UserError(
                f"model.depth={depth} and model.config.{name}={overrides[name]} disagree. Give one of them."
            )
    return {name: depth for name in fields if name not in overrides} if depth else {}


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


def _keep_end_tokens(config: PreTrainedConfig, source: ModelSource) -> None:
    """Adds the end tokens of `generation_config.json`, where alone a chat model often lists its end of turn."""
    listed = as_list(source.json(GENERATION_CONFIG_NAME).get("eos_token_id"))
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


def _quantization(config: PreTrainedConfig) -> dict[str, Any]:
    parts = (config, getattr(config, "text_config", None))
    return next(filter(None, (getattr(each, "quantization_config", None) for each in parts)), {})


def _token_ids(config: PreTrainedConfig, own: dict[str, Any]) -> dict[str, Any]:
    """Returns the special ids for generation. The config's take precedence, since training used them."""
    ids = {key: getattr(config, key, None) for key in _IDS_IN_CONFIG}
    ids["forced_bos_token_id"] = getattr(config, "target_lang_id", None)
    ids["eos_token_id"] = _end_ids(config, own.get("eos_token_id"))
    return {key: value for key, value in ids.items() if value is not None}


def _end_ids(config: PreTrainedConfig, of_base: int | list[int] | None) -> int | list[int] | None:
    """Returns the run's end tokens and the base's, unless a decoder's task has replaced all of the base's."""
    of_run = getattr(config, "eos_token_id", None)
    ours, theirs = as_list(of_run), as_list(of_base)
    more = [each for each in theirs if each not in ours]
    are_replaced = bool(ours) and more == theirs and not config.is_encoder_decoder
    return ours + more if more and not are_replaced else of_run

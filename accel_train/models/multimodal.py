"""The text model inside a multimodal checkpoint."""

import copy

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig

TEXT_WEIGHTS = {
    r"^(?:model\.)?language_model\.lm_head\.": "lm_head.",
    r"^(?:model\.)?(?:language_model|text_model)\.(?:model\.)?": "model.",
}
"""From the names that such checkpoints give its weights to those that it gives them on its own."""

_SAME_ON_TEXT = {"qwen2_vl_text": "qwen2", "qwen2_5_vl_text": "qwen2", "qwen3_vl_text": "qwen3"}
"""Their positions have three axes, which on text all hold the same number."""


def is_multimodal(config: PreTrainedConfig) -> bool:
    """Only of Transformers' own classes: remote code may lay its weights out in any way."""
    has_text_model = isinstance(getattr(config, "text_config", None), PreTrainedConfig)
    return has_text_model and not config.is_encoder_decoder and type(config).__module__.startswith("transformers.")


def text_config(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """The config of the text model on its own, if Transformers has that as a decoder."""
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

"""Which kind of tokenizer is trained for a model that has no vocabulary yet."""

from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import TOKENIZER_MAPPING, PreTrainedConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast

from accel_train.models.configs import is_bidirectional
from accel_train.models.kinds import ModelKind

_OWN_KIND = ("bart", "bert", "gpt2", "openai-gpt", "qwen2", "qwen3_5_moe_text", "roberta", "t5")
"""The architectures whose published kind of tokenizer can be trained from its class alone."""
_ENCODER_TOKENS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
_DECODER_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}


def tokenizer_template(
    named: PreTrainedTokenizerBase | None, config: PreTrainedConfig, kind: ModelKind
) -> PreTrainedTokenizerBase:
    """The tokenizer whose kind and special tokens the new one takes. `named` is the one that the settings name."""
    own = TOKENIZER_MAPPING[type(config)]() if named is None and config.model_type in _OWN_KIND else named
    if own is None or _needs_byte_tokens(own) or (kind is ModelKind.MASKED and own.mask_token is None):
        return _byte_level(config, own)
    return own


def _needs_byte_tokens(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Llama 2's and Gemma's spell rare characters with tokens that training does not make, and would lose them."""
    return getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False)


def _byte_level(config: PreTrainedConfig, like: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase:
    """A byte-level BPE, which gives any text back. It keeps the special tokens and the chat template of `like`."""
    roles: dict[str, Any] = dict(_ENCODER_TOKENS if is_bidirectional(config) else _DECODER_TOKENS)
    added = like.added_tokens_decoder.values() if like is not None else []
    roles |= like.special_tokens_map if like is not None else {}
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    backend.add_special_tokens([*roles.values(), *(each.content for each in added if each.special)])
    backend.post_processor = _frame(backend, roles, config)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        chat_template=getattr(like, "chat_template", None),
        model_input_names=["input_ids", "attention_mask"],
        **roles,
    )


def _frame(backend: Tokenizer, roles: dict[str, str], config: PreTrainedConfig) -> processors.PostProcessor:
    """What stands around one text, and around a pair."""
    if is_bidirectional(config):
        start, end = roles["cls_token"], roles["sep_token"]
        single, pair = [start, "$A", end], [start, "$A", end, "$B", end]
    else:
        start, end = roles["bos_token"], roles["eos_token"]
        single = ["$A", end] if config.is_encoder_decoder else [start, "$A"]
        pair = ["$A", end, "$B", end] if config.is_encoder_decoder else [start, "$A", end, "$B"]
    tokens = [(token, backend.token_to_id(token)) for token in dict.fromkeys([start, end])]
    return processors.TemplateProcessing(single=single, pair=pair, special_tokens=tokens)

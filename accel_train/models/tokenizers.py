"""Loads a tokenizer, or trains a new one of the kind that suits the model."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    TOKENIZER_MAPPING,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
    PreTrainedTokenizerFast,
)

from accel_train.config.settings import Settings
from accel_train.console import say, track, warn
from accel_train.data.cache_folder import cached_folder
from accel_train.data.corpus import Corpus
from accel_train.data.tokens.long_texts import passages
from accel_train.errors import UserError
from accel_train.models.configs import is_bidirectional, model_source
from accel_train.models.kinds import ModelKind
from accel_train.models.source import ModelSource
from accel_train.models.transformers_log import muted
from accel_train.models.vocabulary import remember_vocabulary

_PROBE = "The 12 words, and\nmore."
_OWN_KIND = ("bart", "bert", "gpt2", "openai-gpt", "qwen2", "qwen3_5_moe_text", "roberta", "t5")
"""For these architectures, the published kind of tokenizer can be trained from its class alone."""
_ENCODER_TOKENS = {"pad_token": "[PAD]", "cls_token": "[CLS]", "sep_token": "[SEP]", "mask_token": "[MASK]"}
_DECODER_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}


def read_tokenizer(source: ModelSource, config: PreTrainedConfig | None = None) -> PreTrainedTokenizerBase:
    """Reads a tokenizer. With a `config`, it is read as it would be from a folder that holds that config."""
    with source.opened() as arguments:
        tokenizer = AutoTokenizer.from_pretrained(**arguments, config=config)
    # Given a folder with no tokenizer files, Transformers returns one that knows only the special tokens.
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{source.key}={source.name} has no tokenizer.json or vocabulary. Give tokenizer.name.")
    remember_vocabulary(tokenizer, source.location(), source.revision)
    return tokenizer


def starting_tokenizer(
    settings: Settings, config: PreTrainedConfig, kind: ModelKind, corpus: Corpus | None
) -> PreTrainedTokenizerBase:
    """Returns the tokenizer that the settings name or, with `tokenizer.vocab_size`, one like it for this corpus."""
    source = model_source(settings.model)
    if settings.tokenizer.name:
        source = ModelSource("tokenizer.name", settings.tokenizer.name, None, settings.model.trust_remote_code)
    named = read_tokenizer(source) if source else None
    size, most = settings.tokenizer.vocab_size, settings.tokenizer.max_records
    if size is None:
        assert named is not None  # the settings refuse a model.type with no vocabulary
        return _as_saved_with(config, named, source) if source and settings.tokenizer.name else named
    if corpus is None:
        raise UserError(f"tokenizer.vocab_size={size} trains a tokenizer, which only `train` does. Remove it.")
    template = tokenizer_template(named, config, kind)

    def train(folder: Path) -> None:
        say(f"Training a tokenizer of {size:,} entries")
        texts = _texts(corpus, most)
        batches = iter(lambda: list(islice(texts, 100)), [])
        try:
            trained = template.train_new_from_iterator(batches, size, show_progress=False)
        except Exception as error:  # the library raises no narrower type
            if "not large enough" not in str(error):
                raise
            raise UserError(f"tokenizer.vocab_size={size} is less than the text has characters. Raise it.") from None
        trained.save_pretrained(folder)

    # Training is not deterministic, so it is done once and cached.
    sampling = (most, settings.seed) if corpus.count("train") > most else None
    key = [template.backend_tokenizer.to_str(), size, corpus.key("train"), sampling]
    folder = cached_folder(
        settings.data.cache, "tokenizers", key, f"{', '.join(corpus.names('train'))} ({size:,})", train
    )
    cached = ModelSource("data.cache_dir", str(folder))
    tokenizer = _as_saved_with(config, read_tokenizer(cached), cached)
    if len(tokenizer) != size and "vocab_size" not in settings.model.config:  # or the model keeps its size anyway
        reason = "holds no more distinct words" if len(tokenizer) < size else "needs that many for its characters"
        warn(f"tokenizer.vocab_size={size}, but the tokenizer has {len(tokenizer):,} entries: the text {reason}.")
    return tokenizer


def tokenizer_template(
    named: PreTrainedTokenizerBase | None, config: PreTrainedConfig, kind: ModelKind
) -> PreTrainedTokenizerBase:
    """Returns the tokenizer whose kind and special tokens a new one takes. `named` is the one in the settings."""
    own = TOKENIZER_MAPPING[type(config)]() if named is None and config.model_type in _OWN_KIND else named
    if own is None or _needs_byte_tokens(own) or (kind is ModelKind.MASKED and own.mask_token is None):
        return _byte_level(config, own)
    return own


def _as_saved_with(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, source: ModelSource
) -> PreTrainedTokenizerBase:
    """Returns the tokenizer as it will be read back from beside `config`.

    Beside some configs, such as Qwen2's, Transformers reads any vocabulary into the architecture's own class.
    That class splits text in its own way, so training has to use it too.
    """
    with muted():
        reread = read_tokenizer(source, config)
    if type(reread) in (type(tokenizer), PreTrainedTokenizerFast):
        return tokenizer
    if reread.decode(reread.encode(_PROBE, add_special_tokens=False)) != _PROBE:
        raise UserError(
            f"Transformers reads the tokenizer of a {config.model_type} model as a {type(reread).__name__}, which "
            f"garbles the vocabulary of {source.key}={source.name}. Give a tokenizer.name of that kind."
        )
    return reread


def _texts(corpus: Corpus, most: int) -> Iterator[str]:
    total = corpus.count("train")
    for record in track(corpus.sampled(corpus.records("train"), total, most), "Counting words", min(total, most)):
        for column in corpus.schema:
            value = record.values.get(column.name)
            if column.kind == "text" and isinstance(value, list) and all(isinstance(each, int) for each in value):
                raise UserError(f"{record.place}: a tokenizer cannot learn from ids. Add tokenizer.vocab_size=null.")
            if column.kind != "label":
                yield from passages(value)


def _needs_byte_tokens(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Returns whether it spells rare characters in byte tokens, as Llama 2's and Gemma's do. Training makes none."""
    return getattr(tokenizer.backend_tokenizer.model, "byte_fallback", False)


def _byte_level(config: PreTrainedConfig, like: PreTrainedTokenizerBase | None) -> PreTrainedTokenizerBase:
    """Returns a byte-level BPE, which gives any text back, with the special tokens and chat template of `like`."""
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
    """Returns the post-processor that puts special tokens around one text, and around a pair."""
    if is_bidirectional(config):
        start, end = roles["cls_token"], roles["sep_token"]
        single, pair = [start, "$A", end], [start, "$A", end, "$B", end]
    else:
        start, end = roles["bos_token"], roles["eos_token"]
        single = ["$A", end] if config.is_encoder_decoder else [start, "$A"]
        pair = ["$A", end, "$B", end] if config.is_encoder_decoder else [start, "$A", end, "$B"]
    tokens = [(token, backend.token_to_id(token)) for token in dict.fromkeys([start, end])]
    return processors.TemplateProcessing(single=single, pair=pair, special_tokens=tokens)

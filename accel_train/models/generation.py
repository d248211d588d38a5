"""The generation config that is saved with a model."""

from pathlib import Path
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import GENERATION_CONFIG_NAME

from accel_train.config.settings import Settings
from accel_train.models.end_tokens import as_list

_IDS_IN_CONFIG = ("bos_token_id", "pad_token_id", "decoder_start_token_id", "forced_eos_token_id")


def generation_config(model: PreTrainedModel, settings: Settings, checkpoint: Path | None = None) -> GenerationConfig:
    """Returns the model's own generation config, with the run's token ids and the options that the user chose.

    Under LoRA `model` is the base, so what the run has saved so far is read from its `checkpoint`.
    """
    is_saved = checkpoint is not None and (checkpoint / GENERATION_CONFIG_NAME).is_file()
    own = (GenerationConfig.from_pretrained(checkpoint) if is_saved else model.generation_config).to_diff_dict()
    own.pop("_from_model_config", None)  # with which Transformers 4 would make it anew from the model's config
    options = settings.generation.laid_over(own, is_encoder_decoder=model.config.is_encoder_decoder)
    return GenerationConfig(**options | _token_ids(model.config, own))


def _token_ids(config: PreTrainedConfig, own: dict[str, Any]) -> dict[str, Any]:
    """The config's ids win, since training used them."""
    ids = {key: getattr(config, key, None) for key in _IDS_IN_CONFIG}
    ids["forced_bos_token_id"] = getattr(config, "target_lang_id", None)
    ids["eos_token_id"] = _end_ids(config, own.get("eos_token_id"))
    return {key: value for key, value in ids.items() if value is not None}


def _end_ids(config: PreTrainedConfig, of_base: int | list[int] | None) -> int | list[int] | None:
    """The run's end tokens and the base's, unless a decoder's task has replaced all of those in its config."""
    of_run = getattr(config, "eos_token_id", None)
    ours, theirs = as_list(of_run), as_list(of_base)
    more = [each for each in theirs if each not in ours]
    are_replaced = bool(ours) and more == theirs and not config.is_encoder_decoder
    return ours + more if more and not are_replaced else of_run

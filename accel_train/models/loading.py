"""Stock Transformers models in fp32, from random weights; their embeddings and their positions."""

import copy

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from accel_train.models.kinds import ModelKind


def random_model(kind: ModelKind, config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """Draws from PyTorch's generator, on the default device."""
    auto_class = getattr(transformers, kind.auto_class)
    model = auto_class.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code)
    # The T5s since v1.1 have a head of their own. Transformers ties it anyway, and the first loss is then above 200.
    if config.model_type in ("t5", "mt5", "umt5") and not getattr(config, "scale_decoder_outputs", False):
        model.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        nn.init.normal_(model.lm_head.weight, std=config.d_model**-0.5)
    return model


def grow_embeddings(model: PreTrainedModel, size: int) -> None:
    """Makes room for added tokens, each starting near the mean of the others."""
    if size <= model.get_input_embeddings().num_embeddings:
        return
    # T5's config always claims a tied head, and resizing would then overwrite Flan-T5's separate one.
    head, claimed = model.get_output_embeddings(), model.config.tie_word_embeddings
    model.config.tie_word_embeddings = claimed if head is None else head.weight is model.get_input_embeddings().weight
    model.resize_token_embeddings(size)
    model.config.tie_word_embeddings = claimed


def claims_false_tie(model: PreTrainedModel) -> bool:
    """Whether its config says that the output layer is tied to the embeddings, as Flan-T5's does, and it is not."""
    head, claimed = model.get_output_embeddings(), getattr(model.config, "tie_word_embeddings", False)
    return claimed and head is not None and head.weight is not model.get_input_embeddings().weight


def first_position(model: PreTrainedModel) -> int:
    """The position id of a sequence's first token: RoBERTa and its kin start after their padding id."""
    for name, module in model.named_modules():
        if "position" in name and isinstance(module, nn.Embedding) and module.padding_idx is not None:
            return module.padding_idx + 1
    return 0


def position_limit(model: PreTrainedModel) -> int | None:
    """The longest sequence that the model has positions for, if it has a limit."""
    limit = getattr(model.config, "max_position_embeddings", None)
    return limit - first_position(model) if limit else None

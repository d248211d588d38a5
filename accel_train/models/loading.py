"""Stock Transformers models in fp32, from random or saved weights."""

import copy
from collections.abc import Iterable
from pathlib import Path

import torch
import transformers
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from accel_train.console import say
from accel_train.errors import UserError
from accel_train.models.kinds import ModelKind
from accel_train.models.origin import Origin

BASE_FILE = "base.json"
"""Marks a LoRA checkpoint, and names the model that it adapts."""


def silence_transformers() -> None:
    """What its warnings and bars would say is either handled here or said in fewer words."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def random_model(kind: ModelKind, config: PreTrainedConfig, trust_remote_code: bool = False) -> PreTrainedModel:
    """Draws from PyTorch's generator, on the default device."""
    auto_class = getattr(transformers, kind.auto_class)
    model = auto_class.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code)
    # The T5s since v1.1 have a head of their own. Transformers ties it anyway, and the first loss is then above 200.
    if config.model_type in ("t5", "mt5", "umt5") and not getattr(config, "scale_decoder_outputs", False):
        model.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        nn.init.normal_(model.lm_head.weight, std=config.d_model**-0.5)
    return model


def saved_model(kind: ModelKind, config: PreTrainedConfig, origin: Origin) -> PreTrainedModel:
    model, fresh = load_weights(kind, config, origin)
    report_fresh(origin, fresh)
    return model


def load_weights(kind: ModelKind, config: PreTrainedConfig, origin: Origin) -> tuple[PreTrainedModel, list[str]]:
    """The model, and the names of the parameters that were drawn at random instead."""
    if Path(origin.location(), BASE_FILE).is_file():
        raise UserError(
            f"{origin.key}={origin.name} is a LoRA checkpoint, which holds only adapters. "
            "Merge it with `accel-train export RUN DEST --checkpoint STEP`, and name DEST."
        )
    with origin.opened() as arguments:
        model, report = getattr(transformers, kind.auto_class).from_pretrained(
            **arguments,
            config=copy.deepcopy(config),
            dtype=torch.float32,  # or a bf16 checkpoint would be trained in bf16
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    reshaped = [name for name, *_ in report["mismatched_keys"]]
    # A classifier may get a head for other labels; anything else that does not fit would be thrown away.
    lost = [name for name in reshaped if not kind.has_labels or name.startswith(model.base_model_prefix)]
    if lost:
        raise UserError(
            f"The weights of {origin.key}={origin.name} do not have the shapes that model.config.* asks for "
            f"({_modules(lost)}). Leave those settings out, or add model.pretrained=false."
        )
    return model, sorted([*report["missing_keys"], *reshaped])


def report_fresh(origin: Origin, fresh: list[str]) -> None:
    if fresh:
        say(f"These start from random weights, as {origin.name} has none that fit: {_modules(fresh)}.")


def grow_embeddings(model: PreTrainedModel, size: int) -> None:
    """Makes room for added tokens, each starting near the mean of the others."""
    if size <= model.get_input_embeddings().num_embeddings:
        return
    # T5's config always claims a tied head, and resizing would then overwrite Flan-T5's separate one.
    head, claimed = model.get_output_embeddings(), model.config.tie_word_embeddings
    model.config.tie_word_embeddings = claimed if head is None else head.weight is model.get_input_embeddings().weight
    model.resize_token_embeddings(size)
    model.config.tie_word_embeddings = claimed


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


def _modules(parameters: Iterable[str]) -> str:
    names = sorted({name.rpartition(".")[0] or name for name in parameters})
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")

"""Loading a checkpoint's weights, and refusing a checkpoint that does not hold the model that its config describes."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from accel_train.console import abridged, say
from accel_train.errors import UserError
from accel_train.models.configs import TEXT_WEIGHTS, dequantizing, forget_quantization, is_multimodal, read_config
from accel_train.models.kinds import ModelKind
from accel_train.models.loading import claims_false_tie
from accel_train.models.source import ModelSource

BASE_FILE = "base.json"
"""Marks a LoRA checkpoint, and names the model that it adapts."""

_WRAPPERS = {r"^(?:module\.|_orig_mod\.)+": "", r"\._orig_mod\.": "."}
"""What DDP and `torch.compile` put into the names of a model that is saved inside them."""
_HEADS_INSIDE = ("pooler", "mtp")
"""Heads that are kept within the backbone: BERT's, and those that predict several tokens."""
_OF_PRETRAINING = re.compile(r"(^|\.)(pooler|seq_relationship)\.")
"""The heads that most checkpoints of BERT's kin hold, and that their masked language model has no use for."""
_CONSTANT = re.compile(
    r"\.(masked_bias|causal_mask|inv_freq|position_ids|token_type_ids|version|_float_tensor|_weight)$"
    r"|\.(attn|attention)\.bias$"
)
"""The tensors that older releases of Transformers saved, and that a model makes for itself."""


def saved_model(kind: ModelKind, config: PreTrainedConfig, origin: ModelSource, *, strict: bool) -> PreTrainedModel:
    model, fresh = load_weights(kind, config, origin, strict=strict)
    report_fresh(origin, fresh)
    return model


def load_weights(
    kind: ModelKind, config: PreTrainedConfig, origin: ModelSource, *, strict: bool
) -> tuple[PreTrainedModel, list[str]]:
    """The model in fp32, and the names of the parameters that were drawn at random instead."""
    if Path(origin.location(), BASE_FILE).is_file():
        raise UserError(
            f"{origin.key}={origin.name} is a LoRA checkpoint, which holds only adapters. "
            "Merge it with `accel-train export RUN DEST --checkpoint STEP`, and name DEST."
        )
    stored, config = read_config(origin), copy.deepcopy(config)
    is_part = is_multimodal(stored) and not is_multimodal(config)
    config.update(dequantizing(stored))
    model, report = _from_pretrained(kind, config, origin, _WRAPPERS | (TEXT_WEIGHTS if is_part else {}))

    reshaped = [name for name, *_ in report["mismatched_keys"]]
    # A classifier may get a head for other labels; anything else that does not fit would be thrown away.
    if lost := [name for name in reshaped if not kind.has_labels or _is_in_body(name, model)]:
        raise UserError(
            f"The weights of {origin.key}={origin.name} do not have the shapes that its config and model.config.* ask "
            f"for ({_modules(lost)}). Leave those settings out, or add model.pretrained=false."
        )
    unexpected = set(report["unexpected_keys"]) - dict(model.named_buffers()).keys()  # it makes those for itself
    left_over = [name for name in unexpected if _is_essential(name, model, kind, among_others=is_part)]
    if strict:
        lacking = [name for name in report["missing_keys"] if _is_essential(name, model, kind)]
        _refuse_mismatch(model, origin, lacking, left_over)
    if not is_part and type(model).__name__ in (stored.architectures or ()):  # or it has another task's head
        left_over += [name for name in unexpected if not _CONSTANT.search(name) and not _OF_PRETRAINING.search(name)]
    if left_over:
        say(f"These weights of {origin.name} are left out, as the model has no place for them: {_modules(left_over)}.")
    if kind is ModelKind.CAUSAL and claims_false_tie(model):  # other readers would drop the output layer
        model.config.tie_word_embeddings = False
    return model, sorted([*report["missing_keys"], *reshaped])


def report_fresh(origin: ModelSource, fresh: list[str]) -> None:
    if fresh:
        say(f"These start from random weights, as {origin.name} has none that fit: {_modules(fresh)}.")


def _from_pretrained(
    kind: ModelKind, config: PreTrainedConfig, origin: ModelSource, renames: Mapping[str, str]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    try:
        with origin.opened() as arguments:
            model, report = getattr(transformers, kind.auto_class).from_pretrained(
                **arguments,
                config=config,
                dtype=torch.float32,  # or a bf16 checkpoint would be trained in bf16
                key_mapping=renames,
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):
            raise
        raise UserError(
            f"{origin.key}={origin.name} has weights that Transformers cannot put together, such as experts of which "
            "some are missing. Give a whole checkpoint."
        ) from error
    model._weight_conversions = None  # or saving would give the weights their old names again
    forget_quantization(model.config)
    return model.float(), report  # some quantizations are undone into bf16


def _refuse_mismatch(model: PreTrainedModel, origin: ModelSource, lacking: list[str], left_over: list[str]) -> None:
    faults = [f"has no weights for {_modules(lacking)}"] if lacking else []
    faults += [f"has weights that the model has no place for ({_modules(left_over)})"] if left_over else []
    if not faults:
        return
    remedy = "Check its files, and any model.config.* that changes the layers."
    if lacking == [f"{_output_layer(model)}.weight"] and not left_over:
        remedy = "If its output layer is tied to its embeddings, add model.config.tie_word_embeddings=true."
    raise UserError(
        f"{origin.key}={origin.name} {', and '.join(faults)}. {remedy} "
        "To draw what is missing at random and drop what is left over, add model.strict=false."
    )


def _is_essential(name: str, model: PreTrainedModel, kind: ModelKind, *, among_others: bool = False) -> bool:
    """An encoder or a classifier may get a new head, but a decoder's output layer is part of what it has learned."""
    is_output = kind in (ModelKind.CAUSAL, ModelKind.SEQ2SEQ) and name.startswith(f"{_output_layer(model)}.")
    return is_output or _is_in_body(name, model, among_others=among_others)


def _output_layer(model: PreTrainedModel) -> str | None:
    head = model.get_output_embeddings()
    return next((name for name, each in model.named_modules() if each is head), None)


def _is_in_body(name: str, model: PreTrainedModel, *, among_others: bool = False) -> bool:
    """Whether a weight of this name is the backbone's, and no head's. `among_others`, it may be another backbone's."""
    inner = name.removeprefix(f"{model.base_model_prefix}.")
    first, body = inner.partition(".")[0], model.base_model
    if first.startswith(_HEADS_INSIDE) or _CONSTANT.search(name):
        return False
    parts = [*dict(body.named_children()), *dict(body.named_parameters(recurse=False))]
    is_outside = body is not model and inner == name and hasattr(model, first)
    return (first in parts and not is_outside) or (inner != name and not among_others)


def _modules(parameters: Iterable[str]) -> str:
    names = sorted({name.rpartition(".")[0] or name for name in parameters})
    return abridged(names, 4)

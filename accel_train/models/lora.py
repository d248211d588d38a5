"""LoRA through PEFT, which changes the stock model in place. So every network runs it as it is."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from accel_train.config.model import ALL_LINEAR, ModelSettings
from accel_train.errors import UserError, require_extra
from accel_train.models.freezing import freeze, matching, named_by
from accel_train.models.kinds import ModelKind
from accel_train.models.lora_base import LoraBase
from accel_train.models.token_rows import train_token_rows

PeftModel = Any

_TASK_TYPES = {
    ModelKind.CAUSAL: "CAUSAL_LM",
    ModelKind.SEQ2SEQ: "SEQ_2_SEQ_LM",
    ModelKind.CLASSIFIER: "SEQ_CLS",
    ModelKind.TAGGER: "TOKEN_CLS",
}


def choose_trained(model: PreTrainedModel, kind: ModelKind, settings: ModelSettings, base: LoraBase | None) -> None:
    """Leaves a gradient only to what is trained. There is a `base` under LoRA, until the adapters are merged."""
    if base:
        add_adapters(model, kind, settings, base)
    else:
        freeze(model, settings.freeze)
        train_token_rows(model)


def add_adapters(model: PreTrainedModel, kind: ModelKind, settings: ModelSettings, base: LoraBase) -> PeftModel:
    """Freezes `model`, but for what the task adds to it. The wrapper that is returned saves and merges."""
    lora, frozen = settings.lora, set(named_by(model, settings.freeze).values())
    assert lora.rank
    whole, grown = _trained_whole(model, kind, base), _with_added_tokens(model, base)
    grown = [name for name in grown if name not in whole]
    if held := [name for name in whole if frozen & set(model.get_submodule(name).parameters())]:
        raise UserError(
            f"model.freeze={','.join(settings.freeze)} freezes {held[0]}, which LoRA has to train: it is a head, or "
            "has new weights. Leave it out; the rest of the model is frozen anyway."
        )
    layers = {name: each for name, each in _targets(model, settings, whole).items() if each.weight not in frozen}
    if not layers:
        raise UserError(f"model.freeze={','.join(settings.freeze)} leaves LoRA no layer to adapt. Leave some out.")

    with _peft() as peft:
        config = peft.LoraConfig(
            task_type=_TASK_TYPES.get(kind),
            r=lora.rank,
            lora_alpha=lora.alpha or 2 * lora.rank,
            lora_dropout=lora.dropout,
            use_rslora=lora.use_rslora,
            target_modules=list(layers),
            fan_in_fan_out=any(isinstance(each, Conv1D) for each in layers.values()),
            modules_to_save=whole or None,
            trainable_token_indices=dict.fromkeys(grown, base.added_tokens) or None,
        )
        try:
            wrapper = peft.get_peft_model(model, config, revision=base.revision)
        except ValueError as error:
            raise UserError(
                f"PEFT cannot adapt {type(model).__name__}: {error} Name the layers in model.lora.target_modules."
            ) from error
    wrapper.active_peft_config.base_model_name_or_path = base.name
    for name in layers:  # or each input would be copied to fp32, for autocast to copy it back
        model.get_submodule(name).cast_input_dtype_enabled = False
    if (head := model.get_output_embeddings()) is not None and hasattr(head, "token_adapter"):
        head.bias = head.original_module.bias  # the fused loss reads it, and PEFT passes on only the weight
    return wrapper


def adapt_alike(copy: PreTrainedModel, model: PreTrainedModel) -> None:
    """Gives a small `copy` adapters if `model` has any, and leaves all its parameters a gradient."""
    if hasattr(model, "peft_config"):
        with _peft() as peft:
            peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=2, target_modules=ALL_LINEAR), copy)
        copy.requires_grad_(True)


def halve_base(model: PreTrainedModel, *, blank: bool = False) -> None:
    """Holds the frozen matrices in bf16, to which autocast would round them at every pass."""
    for each in model.parameters():
        if not each.requires_grad and each.ndim > 1:
            each.data = torch.empty_like(each, dtype=torch.bfloat16) if blank else each.data.bfloat16()


@torch.no_grad()
def set_trained(model: PreTrainedModel, tensors: Mapping[str, Tensor]) -> None:
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    if odd := [name for name in trained | dict(tensors) if _shape(trained, name) != _shape(tensors, name)]:
        raise UserError(
            f"The saved adapters do not fit model.lora.*, first at {odd[0]}. Restore the checkpoint as it was written."
        )
    for name, parameter in trained.items():
        parameter.copy_(tensors[name])


def merged(wrapper: PeftModel) -> PreTrainedModel:
    with _peft():
        return wrapper.merge_and_unload()


def _targets(model: PreTrainedModel, settings: ModelSettings, whole: list[str]) -> dict[str, nn.Module]:
    head = model.get_output_embeddings()
    linears = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, nn.Linear | Conv1D) and each is not head and not _is_within(name, whole)
    }
    patterns = ["*" if each == ALL_LINEAR else each for each in settings.lora.target_modules]
    chosen = matching("model.lora.target_modules", patterns, linears, "linear layer, the head aside")
    return {name: linears[name] for name in chosen}


def _trained_whole(model: PreTrainedModel, kind: ModelKind, base: LoraBase) -> list[str]:
    """A classifier's head, and the layers that start from random weights."""
    heads = [
        name
        for name, child in model.named_children()
        if kind.has_labels and child is not model.base_model and list(child.parameters())
    ]

    def is_fresh(name: str, layer: nn.Module) -> bool:
        """Wholly: PEFT trains a copy, which would untie an output layer that lacks only its bias."""
        own = {f"{name}.{each}" for each, _ in layer.named_parameters()}
        return bool(own) and own <= fresh and not list(layer.children())

    fresh = set(base.fresh)
    others = [name for name, each in model.named_modules() if is_fresh(name, each)]
    return heads + [name for name in others if not _is_within(name, heads)]


def _with_added_tokens(model: PreTrainedModel, base: LoraBase) -> list[str]:
    """The layers with a row for each token. PEFT itself finds those that are tied to the embeddings."""
    if not base.added_tokens:
        return []
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    layers = [embeddings] if head is None or head.weight is embeddings.weight else [embeddings, head]
    return [name for name, each in model.named_modules() if each in layers]


def _is_within(name: str, parents: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{parent}.") for parent in parents)


def _shape(tensors: Mapping[str, Tensor], name: str) -> torch.Size | None:
    return tensors[name].shape if name in tensors else None


@contextmanager
def _peft() -> Iterator[Any]:
    """The library, less its warnings about layouts and ties, which are seen to here."""
    require_extra("lora", "model.lora.rank", "peft")
    import peft

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        yield peft

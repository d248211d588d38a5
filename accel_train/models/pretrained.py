"""Reads pretrained weights, and refuses a checkpoint that does not hold the model that its config describes."""

import copy
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from accel_train.console import abridged, say
from accel_train.errors import UserError
from accel_train.models.configs import TEXT_WEIGHTS, dequantizing, forget_quantization, is_multimodal, read_config
from accel_train.models.kinds import ModelKind
from accel_train.models.source import ModelSource
from accel_train.models.structure import blocks_of, claims_false_tie

BASE_FILE = "base.json"
"""This file marks a LoRA checkpoint, and names the model that it adapts."""

_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}
_WRAPPERS = {r"^(?:module\.|_orig_mod\.)+": "", r"\._orig_mod\.": "."}
"""DDP and `torch.compile` put these into the names of a model that is saved inside them."""
_HEADS_INSIDE = ("pooler", "mtp")
"""These heads are kept within the backbone: BERT's, and those that predict several tokens."""
_OF_PRETRAINING = re.compile(r"(^|\.)(pooler|seq_relationship)\.")
"""Most checkpoints of BERT's kin hold these heads, for which their masked language model has no use."""
_CONSTANT = re.compile(
    r"\.(masked_bias|causal_mask|inv_freq|position_ids|token_type_ids|version|_float_tensor|_weight)$"
    r"|\.(attn|attention)\.bias$"
)
"""Older releases of Transformers saved these tensors, which a model makes for itself."""


class StoredModel(NamedTuple):
    """This is a stock model in fp32, except that its blocks' weights may still lie in their files."""

    model: PreTrainedModel
    mapped: Mapping[Tensor, Tensor]
    """It gives the memory-mapped tensor, in its stored type, for each parameter that is only a placeholder."""
    fresh: list[str]
    """These parameters had no weights that fit, and were drawn at random."""

    def value_of(self, tensor: Tensor) -> Tensor:
        return self.mapped.get(tensor, tensor).detach()


def map_pretrained(kind: ModelKind, config: PreTrainedConfig, source: ModelSource, *, strict: bool) -> StoredModel:
    """Lets Transformers convert the checkpoint's keys. Where it need not cast a tensor, it maps it and reads none."""
    generator, dtype = torch.get_rng_state(), _stored_dtype(source)
    model, fresh = _load(kind, config, source, strict, dtype=dtype)
    blocks = [each for block in blocks_of(model.base_model) for each in block.parameters()]
    drawn = {each for name, each in model.named_parameters(remove_duplicate=False) if name in fresh}
    mapped: dict[Tensor, Tensor] = {each: each.data for each in blocks if each not in drawn}
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        if tensor.is_floating_point() and tensor in mapped:
            tensor.data = torch.zeros(()).expand_as(tensor)
        elif tensor.is_floating_point():
            tensor.data = tensor.data.float()
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensor)  # so that `parameters_on_disk` sees the copy
    if dtype != torch.float32:
        _draw_again_in_fp32(model, generator)
    return StoredModel(model, mapped, fresh)


def download_pretrained(kind: ModelKind, config: PreTrainedConfig, source: ModelSource, *, strict: bool) -> None:
    """Fetches the weights' files, and checks their names and shapes on `meta`, without reading a tensor."""
    report_fresh(source, _load(kind, config, source, strict, dtype=torch.float32, device_map="meta")[1])


def missing_weights(kind: ModelKind, config: PreTrainedConfig, source: ModelSource) -> list[str]:
    """Does the same, and returns the names of the parameters that it has no weights for."""
    return _load(kind, config, source, False, dtype=torch.float32, device_map="meta")[1]


def report_fresh(source: ModelSource, fresh: list[str]) -> None:
    if fresh:
        say(f"These start from random weights, as {source.name} has none that fit: {_modules(fresh)}.")


def _stored_dtype(source: ModelSource) -> torch.dtype:
    """Returns the one type of all the checkpoint's floats, by its files' headers, or else fp32, which rounds none."""
    names = set(source.json(SAFE_WEIGHTS_INDEX_NAME).get("weight_map", {}).values()) or {SAFE_WEIGHTS_NAME}
    types = set[str]()
    for path in filter(None, map(source.file, names)):
        with source.opened(), safe_open(path, "pt") as file:
            types |= {file.get_slice(name).get_dtype() for name in file.keys()}  # noqa: SIM118
    floats = "+".join(each for each in types if each.startswith(("F", "BF")))
    # Remote code may initialise weights that are loaded already, so it is not asked to draw again.
    return torch.float32 if source.trust_remote_code else _HALVES.get(floats, torch.float32)


def _draw_again_in_fp32(model: PreTrainedModel, generator: Tensor) -> None:
    """Makes new heads and constants as they would be in fp32. Transformers passes over what it has loaded."""
    torch.set_rng_state(generator)
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()
    model.config.dtype = torch.float32


def _load(
    kind: ModelKind, config: PreTrainedConfig, source: ModelSource, strict: bool, **options: Any
) -> tuple[PreTrainedModel, list[str]]:
    """Returns the model, and the names of the parameters that were drawn at random instead of loaded."""
    if Path(source.location(), BASE_FILE).is_file():
        raise UserError(
            f"{source.key}={source.name} is a LoRA checkpoint, which holds only adapters. "
            "Merge it with `accel-train export RUN DEST --checkpoint STEP`, and name DEST."
        )
    stored, config = read_config(source), copy.deepcopy(config)
    is_part = is_multimodal(stored) and not is_multimodal(config)
    config.update(dequantizing(stored))
    renames = _WRAPPERS | (TEXT_WEIGHTS if is_part else {})
    model, report = _from_pretrained(kind, config, source, key_mapping=renames, **options)

    reshaped = [name for name, *_ in report["mismatched_keys"]]
    # A classifier may get a head for other labels; anything else that does not fit would be thrown away.
    if lost := [name for name in reshaped if not kind.has_labels or _is_in_body(name, model)]:
        raise UserError(
            f"The weights of {source.key}={source.name} do not have the shapes that its config and model.config.* ask "
            f"for ({_modules(lost)}). Leave those settings out, or add model.pretrained=false."
        )
    unexpected = set(report["unexpected_keys"]) - dict(model.named_buffers()).keys()  # it makes those for itself
    left_over = [name for name in unexpected if _is_essential(name, model, kind, among_others=is_part)]
    if strict:
        lacking = [name for name in report["missing_keys"] if _is_essential(name, model, kind)]
        _refuse_mismatch(model, source, lacking, left_over)
    if not is_part and type(model).__name__ in (stored.architectures or ()):  # or it has another task's head
        left_over += [name for name in unexpected if not _CONSTANT.search(name) and not _OF_PRETRAINING.search(name)]
    if left_over:
        say(f"These weights of {source.name} are left out, as the model has no place for them: {_modules(left_over)}.")
    if kind is ModelKind.CAUSAL and claims_false_tie(model):  # other readers would drop the output layer
        model.config.tie_word_embeddings = False
    return model, sorted([*report["missing_keys"], *reshaped])


def _from_pretrained(
    kind: ModelKind, config: PreTrainedConfig, source: ModelSource, **options: Any
) -> tuple[PreTrainedModel, dict[str, Any]]:
    try:
        with source.opened() as arguments:
            model, report = getattr(transformers, kind.auto_class).from_pretrained(
                **arguments,
                config=config,
                **options,
                use_kernels=False,  # or it would fetch code from the Hub, for a model that is never run
                ignore_mismatched_sizes=True,
                output_loading_info=True,
            )
    except RuntimeError as error:
        if "conversion of the weights" not in str(error):
            raise
        raise UserError(
            f"{source.key}={source.name} has weights that Transformers cannot put together, such as experts of which "
            "some are missing. Give a whole checkpoint."
        ) from error
    forget_quantization(model.config)
    return model, report


def _refuse_mismatch(model: PreTrainedModel, source: ModelSource, lacking: list[str], left_over: list[str]) -> None:
    faults = [f"has no weights for {_modules(lacking)}"] if lacking else []
    faults += [f"has weights that the model has no place for ({_modules(left_over)})"] if left_over else []
    if not faults:
        return
    remedy = "Check its files, and any model.config.* that changes the layers."
    if lacking == [f"{_output_layer(model)}.weight"] and not left_over:
        remedy = "If its output layer is tied to its embeddings, add model.config.tie_word_embeddings=true."
    raise UserError(
        f"{source.key}={source.name} {', and '.join(faults)}. {remedy} "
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
    """Tells whether a weight is the backbone's, and no head's. `among_others`, it may be another backbone's."""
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

"""A model's weights are a stream of named tensors, which fills a model that was built on `meta`.

Pretrained, resumed and random weights all arrive this way, under the names that a checkpoint gives them.
"""

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import PreTrainedModel

from accel_train.config.settings import Settings
from accel_train.console import abridged, say
from accel_train.errors import UserError
from accel_train.models.configs import generation_config
from accel_train.models.freezing import TOKENS_FIELD, unfolded
from accel_train.models.initialisation import init_by_fan_in
from accel_train.models.lora import LoraBase, add_adapters
from accel_train.models.pretrained import StoredModel, map_pretrained, report_fresh
from accel_train.models.quantization import without_quantized
from accel_train.models.scratch import parameters_on_disk
from accel_train.models.spec import ModelSpec, random_model
from accel_train.models.structure import Tensors, claims_false_tie, saved_tensors
from accel_train.models.untrained_tokens import TaskTokens, prepare_untrained


def open_weights(spec: ModelSpec, settings: Settings, *, on_disk: bool = False) -> tuple[ModelSpec, Tensors]:
    """Returns the spec with what its weights tell of it, and their stream. A tensor may come in its stored type.

    With `on_disk`, those that have to be drawn or converted wait in the cache's folder, and not in memory.
    """
    torch.manual_seed(settings.seed)  # all is drawn on the CPU, so it is the same for any device
    with parameters_on_disk(settings.data.cache) if on_disk else nullcontext():
        stored, base = _open(spec)
        model = stored.model
        if spec.source:
            grow_embeddings(model, len(spec.tokenizer))
    if spec.tokens:
        base = _note_untrained(spec, model, base, spec.tokens)
    opened = _completed(spec, model, base, settings)
    if base:
        add_adapters(model, spec.kind, spec.settings, base)
    tensors = {name: stored.value_of(tensor) for name, tensor in saved_tensors(model)}
    if spec.adapters:
        tensors |= _read_adapters(spec.adapters, model)
    for parameter in model.parameters():  # the model has cycles, and would hold them until the next collection
        parameter.data = torch.empty(0)
    return opened, ((name, tensors.pop(name)) for name in list(tensors))  # each is let go once it has been read


def read_tensors(checkpoint: Path, part: str) -> Iterator[tuple[str, Tensor]]:
    """Yields the `model` or the `optimizer` of a checkpoint."""
    for path in sorted(checkpoint.glob(f"{part}*.safetensors")):
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                yield name, file.get_tensor(name)


def assign(model: PreTrainedModel, tensors: Tensors, device: torch.device) -> PreTrainedModel:
    """Gives a model on `meta` these very tensors, if they have its types and are on `device`, or else copies."""
    slots = dict(saved_tensors(model))
    for name, tensor in unfolded(model, without_quantized(model, tensors, device)):
        swap(slots[name], tensor.to(device, slots[name].dtype))
    allocate_each(model.buffers(), device)
    return model


def allocate(model: nn.Module, device: torch.device) -> None:
    """Gives a model on `meta` blank storage. `Module.to_empty` would also undo its ties and wipe its constants."""
    allocate_each([*model.parameters(), *model.buffers()], device)


def allocate_each(tensors: Iterable[Tensor], device: torch.device) -> None:
    """Buffers start at zero, since no stream fills those that PEFT keeps only to undo a merge."""
    for tensor in tensors:
        blank = torch.empty_like if isinstance(tensor, nn.Parameter) else torch.zeros_like
        swap(tensor, blank(tensor, device=device) if tensor.is_meta else tensor.to(device))


def swap(slot: Tensor, value: Tensor) -> None:
    """Changes the tensor itself, so that every module which holds it sees the value."""
    value = nn.Parameter(value, slot.requires_grad) if isinstance(slot, nn.Parameter) else value.detach()
    torch.utils.swap_tensors(slot, value)


def grow_embeddings(model: PreTrainedModel, size: int) -> None:
    """Makes room for added tokens, each starting near the mean of the others."""
    if size <= model.get_input_embeddings().num_embeddings:
        return
    # T5's config always claims a tied head, and resizing would then overwrite Flan-T5's separate one.
    head, claimed = model.get_output_embeddings(), model.config.tie_word_embeddings
    model.config.tie_word_embeddings = claimed if head is None else head.weight is model.get_input_embeddings().weight
    model.resize_token_embeddings(size)
    model.config.tie_word_embeddings = claimed


def _open(spec: ModelSpec) -> tuple[StoredModel, LoraBase | None]:
    if spec.base:
        return spec.base.open(spec.kind, spec.config, spec.settings)
    if spec.source is None:
        model = random_model(spec.kind, spec.config, spec.settings.trust_remote_code)
        if spec.settings.init == "fan_in":
            init_by_fan_in(model, spec.kind)
        return StoredModel(model, {}, []), None
    stored = map_pretrained(spec.kind, spec.config, spec.source, strict=spec.settings.strict)
    report_fresh(spec.source, stored.fresh)
    return stored, None


def _completed(spec: ModelSpec, model: PreTrainedModel, base: LoraBase | None, settings: Settings) -> ModelSpec:
    """Returns the spec that builds this stock model exactly."""
    config, saved = copy.deepcopy(model.config), model.state_dict()
    config.architectures = [type(model).__name__]
    first = {each: name for name, each in model.named_parameters()}
    ties = {name: first[each] for name, each in model.named_parameters(remove_duplicate=False) if name != first[each]}
    buffers = {name: each for name, each in model.named_buffers(remove_duplicate=False) if name not in saved}
    generation = spec.generation_config
    if generation is None and model.can_generate():
        generation = generation_config(model, settings, spec.adapters)
    spec = replace(spec, config=config, base=base, adapters=None, tokens=None)
    return replace(spec, ties=ties, buffers=buffers, generation_config=generation)


def _note_untrained(
    spec: ModelSpec, model: PreTrainedModel, base: LoraBase | None, tokens: TaskTokens
) -> LoraBase | None:
    """Lists the tokens whose rows are trained even in a frozen matrix, where a checkpoint will keep the list."""
    if markers := prepare_untrained(model, tokens, spec.config.vocab_size):
        names = spec.tokenizer.convert_ids_to_tokens(markers)
        fact = f"{spec.settings.name} has not learned the tokens {abridged(names, 6)}"
        if base and claims_false_tie(model):  # PEFT would put a marker's embedding in place of its output row
            raise UserError(
                f"{fact}, and LoRA cannot train their rows, as PEFT takes this model's output layer for tied. "
                "Add model.lora.rank=null, with model.freeze to train fewer weights, or do without those tokens."
            )
        say(f"{fact}, so this run trains their rows.")
    if base:
        return base.model_copy(update={"added_tokens": markers + tokens.added})
    if spec.settings.freeze and (markers or tokens.added):
        setattr(model.config, TOKENS_FIELD, markers + tokens.added)
    return None


def _read_adapters(checkpoint: Path, model: PreTrainedModel) -> Mapping[str, Tensor]:
    tensors = dict(read_tensors(checkpoint, "model"))
    wanted = {(name, each.shape) for name, each in model.named_parameters() if each.requires_grad}
    if odd := wanted ^ {(name, each.shape) for name, each in tensors.items()}:
        raise UserError(
            f"The saved adapters do not fit model.lora.*, first at {min(odd)[0]}. "
            "Restore the checkpoint as it was written."
        )
    return tensors

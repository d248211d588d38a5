"""Merges LoRA's adapters into their base, one matrix at a time."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from accel_train.models.lora import PeftModel, add_adapters, merged
from accel_train.models.quantization import round_tripped
from accel_train.models.spec import ModelSpec
from accel_train.models.structure import saved_tensors
from accel_train.models.weights import assign, swap


def adapted(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> PeftModel:
    """Returns PEFT's wrapper, which saves and merges. What `tensors` lacks stays on `meta`."""
    assert spec.base is not None
    stock = spec.build_stock()
    with torch.device("meta"):
        wrapper = add_adapters(stock, spec.kind, spec.settings, spec.base)
    if tensors:
        assign(stock, tensors.items(), torch.device("cpu"))
    return wrapper


def merged_weights(spec: ModelSpec, tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Turns the adapted model's tensors, of which the frozen ones may lie in their files, into the stock model's."""
    names = _stock_names(spec)
    model = adapted(spec, {name: each for name, each in tensors.items() if name not in names}).get_base_model()
    slots, adapters = dict(saved_tensors(model)), defaultdict(list)
    for layer in model.modules():
        if hasattr(layer, "base_layer"):  # a tied matrix has several
            adapters[layer.base_layer.weight].append(layer)
    stream = ((name, tensors[name]) for name in names)
    # The adapters were trained on the rounded matrices, and so validated.
    for name, tensor in round_tripped(spec.build(), stream) if spec.settings.quantize else stream:
        if layers := adapters.get(slot := slots[name]):
            swap(slot, tensor.to(slot.dtype, copy=True))
            for layer in layers:
                layer.merge()
            tensor = slot.data
            swap(slot, slot.data.to("meta"))
        yield names[name], tensor


def _stock_names(spec: ModelSpec) -> dict[str, str]:
    """Merges on `meta`, to see which tensors are left, and returns their names after it by those before."""
    wrapper = adapted(spec, {})
    before = {each: name for name, each in saved_tensors(wrapper.get_base_model())}
    return {before[each]: name for name, each in saved_tensors(merged(wrapper))}

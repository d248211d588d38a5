"""Writes a model's weights from a stream, as `save_pretrained` would from a whole model, but a block at a time."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from io import BufferedWriter
from pathlib import Path

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict, str_to_torch_dtype
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME

from accel_train.files import write_json
from accel_train.models.structure import Tensors, blocks_of, saved_tensors

_FILE_SIZE = "50GB"
"""It is Transformers' own limit."""
_CODES = {dtype: code for code, dtype in str_to_torch_dtype.items()}


def write_weights(folder: Path, model: PreTrainedModel, tensors: Tensors) -> None:
    """`model` is the stock one on `meta`, and the stream has its `saved_tensors`."""
    layout = dict(_as_published(model, saved_tensors(model)))
    split = split_torch_state_dict_into_shards(layout, max_shard_size=_FILE_SIZE)
    files = {folder / file: {name: layout[name] for name in names} for file, names in split.filename_to_tensors.items()}
    write_safetensors(files, _as_published(model, tensors))
    if split.is_sharded:
        metadata = {"total_parameters": model.num_parameters(), **split.metadata}
        write_json(folder / SAFE_WEIGHTS_INDEX_NAME, {"metadata": metadata, "weight_map": split.tensor_to_filename})


def write_safetensors(files: Mapping[Path, Mapping[str, Tensor]], tensors: Tensors) -> None:
    """Lays out each file for tensors like its own, and fills in the stream's, in any order and cast to those types.

    The library writes only what is all in memory.
    """
    with ExitStack() as opened:
        places: dict[str, tuple[BufferedWriter, int, Tensor]] = {}
        for path, layout in files.items():
            file, (header, offsets) = opened.enter_context(path.open("wb")), _header(layout)
            file.write(header)
            places |= {name: (file, len(header) + offsets[name], like) for name, like in layout.items()}
        for name, tensor in tensors:
            file, offset, like = places.pop(name)
            file.seek(offset)
            file.write(tensor.to("cpu", like.dtype).reshape(like.numel()).contiguous().view(torch.uint8).numpy().data)
    if places:
        raise RuntimeError(f"No weights were given for {', '.join(places)}.")


def _header(layout: Mapping[str, Tensor]) -> tuple[bytes, dict[str, int]]:
    """Returns it with where each tensor begins after it. The widest types come first, which aligns them all."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offsets, end = {}, 0
    for name, like in sorted(layout.items(), key=lambda item: (-item[1].itemsize, item[0])):
        offsets[name], end = end, end + like.nbytes
        entries[name] = {"dtype": _CODES[like.dtype], "shape": like.shape, "data_offsets": [offsets[name], end]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, offsets


def _as_published(model: PreTrainedModel, tensors: Tensors) -> Iterator[tuple[str, Tensor]]:
    """Yields them in the names and shapes of the architecture's files, where each expert is apart, for example.

    Such a conversion may join tensors, so each waits for the rest of its block, or for all that are outside the blocks.
    """
    slots, first_names = model.state_dict(keep_vars=True), {each: name for name, each in saved_tensors(model)}
    kept = remove_tied_weights_from_state_dict(model.state_dict(), model)
    names = {first_names[slots[name]]: name for name in kept if name not in (model._keys_to_ignore_on_save or ())}
    block_of = {each: block for block in blocks_of(model) for _, each in saved_tensors(block)}
    sizes = Counter(block_of.get(slots[name]) for name in names)
    waiting = defaultdict[object, dict[str, Tensor]](dict)
    for name, tensor in tensors:
        if name in names:
            waiting[block := block_of.get(slots[name])][names[name]] = tensor.detach().to(_host_of(tensor))
            if len(waiting[block]) == sizes[block]:
                yield from revert_weight_conversion(model, waiting.pop(block)).items()


def _host_of(tensor: Tensor) -> str:
    return "meta" if tensor.is_meta else "cpu"

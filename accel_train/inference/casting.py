"""Writes a saved model's weights again in another type, one tensor at a time and with no model built."""

from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from accel_train.files import read_json, write_json
from accel_train.models.writing import write_safetensors
from accel_train.runs.integrity import DIGESTS_FILE

_TYPES = {"fp32": "float32", "bf16": "bfloat16"}


def cast_weights(folder: Path, precision: str) -> None:
    """Leaves the tensors that the architecture keeps in fp32 in any case, such as a router's bias."""
    config, dtype, size = read_json(folder / CONFIG_NAME), getattr(torch, _TYPES[precision]), 0
    architecture = getattr(transformers, config["architectures"][0], None)  # remote code is not run for this
    kept = getattr(architecture, "_keep_in_fp32_modules_strict", None) or ()
    index = read_json(folder / SAFE_WEIGHTS_INDEX_NAME) if (folder / SAFE_WEIGHTS_INDEX_NAME).is_file() else None
    for path in map(folder.joinpath, set(index["weight_map"].values()) if index else [SAFE_WEIGHTS_NAME]):
        tensors = load_file(path)  # which maps them
        layout = {
            name: each.to(
                "meta", dtype if each.is_floating_point() and not any(part in name for part in kept) else None
            )
            for name, each in tensors.items()
        }
        size += sum(each.nbytes for each in layout.values())
        path.unlink()  # it may be a link to the run's own file
        write_safetensors({path: layout}, tensors.items())
    if index:
        index["metadata"]["total_size"] = size
        write_json(folder / SAFE_WEIGHTS_INDEX_NAME, index)
    (folder / DIGESTS_FILE).unlink(missing_ok=True)
    write_json(folder / CONFIG_NAME, _with_dtype(config, _TYPES[precision]))


def _with_dtype(config: dict[str, Any], name: str) -> dict[str, Any]:
    parts = {key: _with_dtype(each, name) for key, each in config.items() if isinstance(each, dict) and "dtype" in each}
    return config | parts | {"dtype": name, "torch_dtype": name}

"""Keeps the weights that Transformers has to make on the host, by drawing or converting them, out of memory.

It makes a whole model in one call, and from one random stream. So each parameter is moved to a mapped file as soon as
it exists, and the kernel may then drop its pages as it does those of a checkpoint. No value changes.
"""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from accel_train.errors import RunError

_SMALL = 2**16
"""A parameter of fewer bytes is not worth a file."""


@contextmanager
def parameters_on_disk(folder: Path) -> Iterator[None]:
    """Applies to those that any module is given meanwhile. The files have no names, and go with their tensors."""

    def move(_module: nn.Module, _name: str, parameter: nn.Parameter) -> None:
        is_mapped = not parameter.untyped_storage().resizable()
        if parameter.is_cpu and parameter.nbytes >= _SMALL and not is_mapped:
            parameter.data = _in_file(parameter.data, folder)

    # Transformers' threads would cast every tensor of a checkpoint before the first became a parameter.
    with patch_environment(HF_DEACTIVATE_ASYNC_LOAD="1"), register_module_parameter_registration_hook(move):
        yield


def _in_file(tensor: Tensor, folder: Path) -> Tensor:
    """The bytes are written first, since a full disk would kill a process that wrote through the mapping."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(tensor.reshape(-1).view(torch.uint8).numpy().data)
            file.flush()
            return torch.from_file(f"/dev/fd/{file.fileno()}", True, tensor.numel(), dtype=tensor.dtype).view_as(tensor)
    except OSError as error:
        raise RunError(
            f"The model's weights pass through {folder}, which cannot take them: {error}. "
            "Make room for them there in fp32, or give another data.cache_dir."
        ) from error

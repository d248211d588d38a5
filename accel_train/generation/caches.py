"""Pads, crops and joins Transformers' key-value caches, so that sequences can enter and leave a batch."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer


def is_plain(cache: Any) -> bool:
    """Tells whether the cache holds nothing but keys and values. Recurrent and compressed states cannot be padded."""
    kinds = (DynamicLayer, DynamicSlidingWindowLayer)
    return type(cache) is DynamicCache and all(type(layer) in kinds for layer in cache.layers)


def resized(tensor: Tensor, length: int, dim: int = -1, side: str = "left") -> Tensor:
    """Pads with zeros, or crops, on one side of the negative dimension `dim`."""
    more = length - tensor.shape[dim]
    return F.pad(tensor, (0, 0) * (-1 - dim) + ((more, 0) if side == "left" else (0, more))) if more else tensor


def resize(cache: DynamicCache, length: int, side: str = "left") -> None:
    for layer in _filled(cache):
        held = length
        if layer.is_sliding:
            layer.cumulative_length, held = length, min(length, layer.sliding_window - 1)
        layer.keys, layer.values = (resized(each, held, -2, side) for each in (layer.keys, layer.values))


def join(cache: DynamicCache, other: DynamicCache, length: int, side: str = "left") -> None:
    """Puts the rows of `other` after those of `cache`, both at this length."""
    resize(cache, length, side)
    resize(other, length, side)
    for layer, more in zip(_filled(cache), _filled(other), strict=True):
        layer.keys, layer.values = torch.cat([layer.keys, more.keys]), torch.cat([layer.values, more.values])


def _filled(cache: DynamicCache) -> list[DynamicLayer]:
    """Leaves out the layers that read another's keys."""
    return [layer for layer in cache.layers if layer.get_seq_length()]

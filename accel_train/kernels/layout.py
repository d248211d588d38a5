"""Works out where a flat batch's sequences lie. It does so on the host, so attention never waits for the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from accel_train.data.hashing import Ints
from accel_train.data.ragged import ragged_arange

_SIMILAR = 0.75
"""A sequence joins a group while it is this share of the group's longest: little padding, and few groups."""


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # on a new thread, pinning would open a context on the first GPU
        return tensor.pin_memory().to(device, non_blocking=True)


class Group(NamedTuple):
    """Describes sequences of similar length, padded to the longest."""

    size: int
    length: int
    padding: Tensor | None  # [size, 1, 1, length], true past each sequence's end


@dataclass(frozen=True)
class Sequences:
    """Describes one side of attention: the queries, or the keys and values."""

    bounds: Tensor  # [sequences + 1], int32
    tokens: int
    longest: int
    groups: list[Group]
    gather: Tensor | None  # [padded tokens]: the token in each slot of the groups; None if they are the tokens
    scatter: Tensor | None  # [tokens]: each token's slot

    def grouped(self, x: Tensor) -> list[Tensor]:
        """Splits [tokens, heads, dim] into one [size, heads, length, dim] for each group."""
        slots = x if self.gather is None else x.index_select(0, self.gather)
        parts = slots.split([group.size * group.length for group in self.groups]) if len(self.groups) > 1 else [slots]
        return [part.unflatten(0, group[:2]).transpose(1, 2) for part, group in zip(parts, self.groups, strict=True)]

    def flat(self, parts: list[Tensor]) -> Tensor:
        """Undoes `grouped`."""
        rows = [part.transpose(1, 2).flatten(0, 1) for part in parts]
        slots = torch.cat(rows) if len(rows) > 1 else rows[0]
        return slots if self.scatter is None else slots.index_select(0, self.scatter)


class Layout(NamedTuple):
    """Describes both sides of attention, which are the same object in self-attention."""

    queries: Sequences
    keys: Sequences


def plan_layout(query_lengths: Ints, device: torch.device, key_lengths: Ints | None = None) -> Layout:
    """Returns the layout for self-attention or, with `key_lengths`, for cross-attention to sequences that long."""
    members = _similar_lengths(query_lengths if key_lengths is None else key_lengths)
    queries = _sequences(query_lengths, members, device)
    return Layout(queries, queries if key_lengths is None else _sequences(key_lengths, members, device))


def _similar_lengths(lengths: Ints) -> list[Ints]:
    groups, rest = [], np.argsort(-lengths, kind="stable")
    while len(rest):
        size = np.count_nonzero(lengths[rest] >= _SIMILAR * lengths[rest[0]])
        groups.append(rest[:size])
        rest = rest[size:]
    return groups


def _sequences(lengths: Ints, members: list[Ints], device: torch.device) -> Sequences:
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    groups, sources, first_slot, slots = [], [], np.empty_like(lengths), 0
    for rows in members:
        length = int(lengths[rows].max())
        padding = np.arange(length) >= lengths[rows, None]
        groups.append(Group(len(rows), length, to_device(padding[:, None, None], device) if padding.any() else None))
        sources.append((bounds[rows, None] + np.where(padding, 0, np.arange(length))).ravel())
        first_slot[rows] = slots + length * np.arange(len(rows))
        slots += padding.size
    gather, scatter = np.concatenate(sources), np.repeat(first_slot, lengths) + ragged_arange(lengths)
    in_place = np.array_equal(gather, np.arange(bounds[-1]))
    return Sequences(
        bounds=to_device(bounds.astype(np.int32), device),
        tokens=int(bounds[-1]),
        longest=int(lengths.max()),
        groups=groups,
        gather=None if in_place else to_device(gather, device),
        scatter=None if in_place else to_device(scatter, device),
    )

"""Works out where a flat batch's sequences lie. It does so on the host, so attention never waits for the device."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from accel_train.data.hashing import Ints
from accel_train.data.ragged import ragged_arange

_SIMILAR = 0.75
"""A sequence joins a group while it is this share of the group's longest: little padding, and few groups."""
_ALIGNMENT = 16
"""A GPU's attention copies a bias whose rows are not a multiple of this long."""


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if tensor.dtype == torch.float64:
        tensor = tensor.to(widest_float(device))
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
    """No sequence is longer."""
    groups: list[Group]
    gather: Tensor | None  # [padded tokens]: the token in each slot of the groups; None if they are the tokens
    scatter: Tensor | None  # [tokens]: each token's slot
    is_empty: Tensor | None  # [padded tokens, 1, 1]: true in the slots of padding

    def grouped(self, x: Tensor) -> list[Tensor]:
        """Splits [tokens, heads, dim] into one [size, heads, length, dim] for each group."""
        slots = x if self.gather is None else _Moved.apply(x, self.gather, self.scatter, None)
        parts = slots.split([group.size * group.length for group in self.groups]) if len(self.groups) > 1 else [slots]
        return [part.unflatten(0, group[:2]).transpose(1, 2) for part, group in zip(parts, self.groups, strict=True)]

    def flat(self, parts: list[Tensor]) -> Tensor:
        """Undoes `grouped`."""
        rows = [part.transpose(1, 2).flatten(0, 1) for part in parts]
        slots = torch.cat(rows) if len(rows) > 1 else rows[0]
        return slots if self.scatter is None else _Moved.apply(slots, self.scatter, self.gather, self.is_empty)


class Sharing(NamedTuple):
    """Outside attention, tokens that several sequences begin with stand only once."""

    distinct: Tensor  # [distinct tokens]: each one's first index among the sequences' tokens
    places: Tensor  # [tokens]: each one's index in `distinct`

    def spread(self, x: Tensor) -> Tensor:
        """Takes [distinct tokens, heads, dim] to [tokens, heads, dim]. The copies' gradients add up in fp32."""
        return F.embedding(self.places, x.flatten(1).float()).to(x.dtype).unflatten(1, x.shape[1:])


class Layout(NamedTuple):
    """Describes both sides of attention, which are the same object in self-attention."""

    queries: Sequences
    keys: Sequences
    is_padded: bool
    """All the sequences are in one group, so that the batch's lengths decide only sizes, as a compiler needs."""
    sharing: Sharing | None = None


class _Moved(torch.autograd.Function):
    """Selects rows both ways. Autograd would add up the gradients of repeated rows, but those of padding are zero."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, there: Tensor, back: Tensor, is_empty: Tensor | None) -> Tensor:
        ctx.save_for_backward(back, is_empty)
        return x.index_select(0, there)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        back, is_empty = ctx.saved_tensors
        moved = grad.index_select(0, back)
        return moved if is_empty is None else moved.mul_(~is_empty), None, None, None


def plan_layout(
    query_lengths: Ints,
    device: torch.device,
    key_lengths: Ints | None = None,
    *,
    padded: bool = False,
    bucketed: bool = False,
) -> Layout:
    """Returns the layout for self-attention or, with `key_lengths`, for cross-attention to sequences that long.

    If it is `bucketed`, the longest length is rounded up to a power of two.
    """
    lengths = query_lengths if key_lengths is None else key_lengths
    members = [np.arange(len(lengths))] if padded else _similar_lengths(lengths)

    def side(lengths: Ints) -> Sequences:
        longest = 2 ** int(lengths.max() - 1).bit_length() if bucketed else int(lengths.max())
        if not padded:
            return _sequences(lengths, longest, [(rows, int(lengths[rows].max())) for rows in members], device)
        longest += -longest % _ALIGNMENT
        return _sequences(lengths, longest, [(members[0], longest)], device)

    queries = side(query_lengths)
    return Layout(queries, queries if key_lengths is None else side(key_lengths), padded)


def _similar_lengths(lengths: Ints) -> list[Ints]:
    groups, rest = [], np.argsort(-lengths, kind="stable")
    while len(rest):
        size = np.count_nonzero(lengths[rest] >= _SIMILAR * lengths[rest[0]])
        groups.append(rest[:size])
        rest = rest[size:]
    return groups


def _sequences(lengths: Ints, longest: int, members: list[tuple[Ints, int]], device: torch.device) -> Sequences:
    bounds = np.concatenate([[0], np.cumsum(lengths)])
    groups, sources, first_slot, slots = [], [], np.empty_like(lengths), 0
    for rows, length in members:
        padding = np.arange(length) >= lengths[rows, None]
        groups.append(Group(len(rows), length, to_device(padding[:, None, None], device) if padding.any() else None))
        sources.append((bounds[rows, None] + np.where(padding, 0, np.arange(length))).ravel())
        first_slot[rows] = slots + length * np.arange(len(rows))
        slots += padding.size
    gather, scatter = np.concatenate(sources), np.repeat(first_slot, lengths) + ragged_arange(lengths)
    is_empty = np.ones((slots, 1, 1), bool)
    is_empty[scatter] = False
    in_place = np.array_equal(gather, np.arange(bounds[-1]))
    return Sequences(
        bounds=to_device(bounds.astype(np.int32), device),
        tokens=int(bounds[-1]),
        longest=longest,
        groups=groups,
        gather=None if in_place else to_device(gather, device),
        scatter=None if in_place else to_device(scatter, device),
        is_empty=None if slots == bounds[-1] else to_device(is_empty, device),
    )

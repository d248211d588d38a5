"""Deals a step's examples to ranks and micro-batches. Every rank works out the whole deal, so none has to ask."""

from dataclasses import dataclass

import numpy as np

from accel_train.data.hashing import Ints


@dataclass(frozen=True)
class Capacity:
    """What one forward pass may hold. A single example is always allowed."""

    examples: int | None = None
    tokens: int | None = None
    padded: bool = False
    """Whether each example costs as many tokens as the longest."""
    apart_above: int | None = None
    """Examples with more tokens share no pass with the others."""


def deal(lengths: Ints, ranks: int, capacity: Capacity) -> list[list[Ints]]:
    """For each rank, its micro-batches, as places in `lengths`.

    Ranks get about as many tokens, and exactly as many micro-batches, so the last ones may be empty. Within each,
    examples go from long to short, which keeps padding and attention's groups small.
    """
    by_length = np.argsort(-lengths, kind="stable")
    lap, seat = np.divmod(np.arange(len(lengths)), ranks)
    seat = np.where(lap % 2, ranks - 1 - seat, seat)  # back and forth, so that no rank always gets the longer one
    hands = [_fill(by_length[seat == rank], lengths, capacity) for rank in range(ranks)]
    count = max(map(len, hands))
    return [hand + [by_length[:0]] * (count - len(hand)) for hand in hands]


def _fill(places: Ints, lengths: Ints, capacity: Capacity) -> list[Ints]:
    batches = []
    while len(places):
        size = min(len(places), capacity.examples or len(places))
        if capacity.apart_above and lengths[places[0]] > capacity.apart_above:
            size = int((lengths[places[:size]] > capacity.apart_above).sum())
        if capacity.tokens:
            costs = np.full(size, lengths[places[0]]) if capacity.padded else lengths[places[:size]]
            size = max(1, int(np.searchsorted(np.cumsum(costs), capacity.tokens, "right")))
        batches.append(places[:size])
        places = places[size:]
    return batches

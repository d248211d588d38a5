"""A task builds each micro-batch flat, on the host, with every index worked out."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged
from accel_train.errors import UserError


@dataclass(frozen=True)
class Batch:
    """A batch holds sequences of tokens end to end, in NumPy. A label is a token at which the loss reads the model."""

    tokens: Ragged
    """This `Ragged` has a row for each sequence. Attention stays within a sequence, and an example may have several."""
    rows: Ints  # [labels]
    """This array has each label's index in `tokens.values`. `tokens.starts` gives one label for each sequence."""
    targets: NDArray[Any]  # [labels, ...]
    """This array has each label's token or class as int64 or, for a task's own loss, any numbers."""
    weights: NDArray[np.float32] | None = None  # [labels]
    """This float32 array has each label's weight, by default 1. A task's own loss must apply the weights itself."""
    positions: Ints | None = None  # [tokens]
    """This array has each token's position id. By default, they count from 0 in each sequence."""
    token_types: Ints | None = None  # [tokens]
    """This array has each token's type id."""
    source: Ragged | None = None
    """For an encoder-decoder, this `Ragged` has the encoder's input for each row of `tokens`."""
    extras: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """This dict of numeric arrays reaches the loss as tensors. A mixture joins batches along the arrays' first axis, so
    they must not hold indices into the batch."""
    divisor: float | None = None
    """This is the batch's part of the number that the step's loss is divided by, by default the labels' total weight.
    An `EMBEDDER` must give it, and so must a language model with a `step_loss`."""
    shares_prefixes: bool = False
    """If it is true, a decoder may compute once the tokens with which neighbouring sequences begin alike."""

    def __post_init__(self) -> None:
        for name, array in {"targets": self.targets, **self.extras}.items():
            if np.asarray(array).dtype.kind not in "biuf":
                raise UserError(f"The task's batch has {name} that are not numbers. Give each value an id in `encode`.")

    @classmethod
    def of_pairs(cls, source: Ragged, target: Ragged, start: int) -> Self:
        """Returns an encoder-decoder's batch, whose decoder reads `start` and the target, and predicts the target."""
        tokens = target.like(np.where(target.column == 0, start, np.roll(target.values, 1)))
        return cls(tokens, np.arange(len(target.values)), target.values, source=source)

    @property
    def position_ids(self) -> Ints:
        return self.tokens.column if self.positions is None else self.positions

    @property
    def weight(self) -> float:
        if self.divisor is not None:
            return float(self.divisor)
        return len(self.rows) if self.weights is None else float(self.weights.sum(dtype=np.float64))

    @property
    def token_count(self) -> int:
        return len(self.tokens.values) + (len(self.source.values) if self.source else 0)

    def sequences(self) -> Iterator["Batch"]:
        """Yields a batch for each sequence, without the extras. It is not for encoder-decoders."""
        for start, length in zip(self.tokens.starts, self.tokens.lengths, strict=True):
            span, labels = slice(start, start + length), (start <= self.rows) & (self.rows < start + length)
            yield Batch(
                Ragged(self.tokens.values[span], np.array([length])),
                self.rows[labels] - start,
                self.targets[labels],
                None if self.weights is None else self.weights[labels],
                None if self.positions is None else self.positions[span],
                None if self.token_types is None else self.token_types[span],
            )


def concatenate(batches: Sequence[Batch]) -> Batch:
    """Returns one batch with the examples of all these, which one task made."""
    if len(batches) == 1:
        return batches[0]

    def any_has(name: str) -> bool:
        return any(getattr(each, name) is not None for each in batches)

    starts = accumulate((len(each.tokens.values) for each in batches[:-1]), initial=0)
    weights = [np.ones(len(each.rows), np.float32) if each.weights is None else each.weights for each in batches]
    types = [each.token_types for each in batches if each.token_types is not None]
    sources = [each.source for each in batches if each.source]
    return Batch(
        tokens=_concatenate_rows([each.tokens for each in batches]),
        rows=np.concatenate([start + each.rows for start, each in zip(starts, batches, strict=True)]),
        targets=np.concatenate([each.targets for each in batches]),
        weights=np.concatenate(weights) if any_has("weights") else None,
        positions=np.concatenate([each.position_ids for each in batches]) if any_has("positions") else None,
        token_types=np.concatenate(types) if types else None,
        source=_concatenate_rows(sources) if sources else None,
        extras={name: np.concatenate([each.extras[name] for each in batches]) for name in batches[0].extras},
        divisor=sum(each.weight for each in batches) if any_has("divisor") else None,
        shares_prefixes=all(each.shares_prefixes for each in batches),
    )


def _concatenate_rows(parts: Sequence[Ragged]) -> Ragged:
    return Ragged(np.concatenate([each.values for each in parts]), np.concatenate([each.lengths for each in parts]))

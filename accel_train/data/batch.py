"""A micro-batch as a task builds it: flat, on the host, with every index worked out."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

from accel_train.data.hashing import Ints
from accel_train.data.ragged import Ragged


@dataclass(frozen=True)
class Batch:
    tokens: Ragged
    """What the encoder or decoder that feeds the loss reads. Attention stays within each row."""
    rows: Ints
    """[labels]: the indices into `tokens.values` whose hidden states the loss reads."""
    targets: Ints
    """[labels]: the token or class to predict there."""
    weights: NDArray[np.float32] | None = None
    """[labels]: each one's weight in the loss, if not 1."""
    positions: Ints | None = None
    """[tokens]: position ids, if they do not count from 0 in each row."""
    token_types: Ints | None = None
    """[tokens]: token type ids, where the model is given any."""
    source: Ragged | None = None
    """What an encoder-decoder's encoder reads: a row for each row of `tokens`."""

    @classmethod
    def of_pairs(cls, source: Ragged, target: Ragged, start: int) -> Self:
        """For an encoder-decoder: the decoder reads `start` and then the target, and predicts all of the target."""
        tokens = target.like(np.where(target.column == 0, start, np.roll(target.values, 1)))
        return cls(tokens, np.arange(len(target.values)), target.values, source=source)

    @property
    def position_ids(self) -> Ints:
        return self.tokens.column if self.positions is None else self.positions

    @property
    def weight(self) -> float:
        return len(self.rows) if self.weights is None else float(self.weights.sum(dtype=np.float64))

    @property
    def token_count(self) -> int:
        return len(self.tokens.values) + (len(self.source.values) if self.source else 0)

    def sequences(self) -> Iterator["Batch"]:
        """Yields a batch for each row of `tokens`. It is not for encoder-decoders."""
        for start, length in zip(self.tokens.starts, self.tokens.lengths, strict=True):
            span, labels = slice(start, start + length), (start <= self.rows) & (self.rows < start + length)
            yield Batch(
                Ragged(self.tokens.values[span], np.array([length])),
                self.rows[labels] - start,
                self.targets[labels],
                None if self.weights is None else self.weights[labels],
                self.position_ids[span],
                None if self.token_types is None else self.token_types[span],
            )

    def weightless(self) -> "Batch":
        """The same work with no effect, for a rank that must keep in step with the others."""
        return replace(self, weights=np.zeros(len(self.rows), np.float32))

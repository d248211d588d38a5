"""Makes the answers that need no model: how often each target occurs, and which words two texts share."""

from typing import NamedTuple, Self

import numpy as np

from accel_train.data.hashing import below, hashed
from accel_train.data.ragged import Ragged

_WIDTH = 2048


class Prior(NamedTuple):
    """It is the one answer that does best without reading the input."""

    name: str
    logits: np.ndarray

    @classmethod
    def of_frequencies(cls, name: str, targets: np.ndarray, size: int) -> Self:
        """Unseen targets share the weight that Witten and Bell give them. Adding one would swamp a small corpus."""
        counts = np.bincount(targets, minlength=size)
        seen = int(np.count_nonzero(counts))
        return cls(name, np.log(np.where(counts, counts, min(0.5, max(1, seen) / max(1, size - seen)))))


def tf_idf(texts: Ragged) -> np.ndarray:
    """Returns a unit vector for each text, of its tokens weighted by their rarity. They are hashed to a fixed width."""
    (rows, tokens), counts = np.unique([texts.row, texts.values], axis=1, return_counts=True)
    rarity = np.log((1 + len(texts.lengths)) / np.bincount(tokens)[tokens])
    signs, vectors = 1 - 2 * below(hashed(1, tokens), 2), np.zeros((len(texts.lengths), _WIDTH), np.float32)
    np.add.at(vectors, (rows, below(hashed(0, tokens), _WIDTH)), signs * rarity * (1 + np.log(counts)))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)

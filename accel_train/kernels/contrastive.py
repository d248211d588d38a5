"""These losses on embeddings compare all the texts of a step with each other. Each returns a sum over its records."""

from typing import NamedTuple, Self

import torch
from torch import Tensor
from torch.nn import functional as F


class Texts(NamedTuple):
    """Has a row for each text. A record's texts stand together: its anchor, its positive, and any negatives."""

    vector: Tensor
    place: Tensor
    """It counts from 0 within each record."""
    key: Tensor
    """Copies of a text have the same."""
    score: Tensor
    """It is the record's, or NaN if that has none."""

    def narrowed(self, width: int) -> Self:
        """Returns them with the first numbers of each vector, at unit length."""
        return self._replace(vector=F.normalize(self.vector[:, :width]))

    def where(self, flags: Tensor) -> Self:
        return type(self)(*(each[flags] for each in self))


def info_nce(texts: Texts, scale: float) -> Tensor:
    """Each anchor without a score picks its positive out of all such records' positives and negatives.

    A copy of the anchor is no candidate, nor is any other text that some record gives as a positive of that anchor.
    """
    texts = texts.where(texts.score.isnan())
    distinct, keys = texts.key.unique(return_inverse=True)
    anchors, candidates = (texts._replace(key=keys).where(flags) for flags in (texts.place == 0, texts.place > 0))
    targets = (candidates.place == 1).nonzero()[:, 0]
    queries, query = anchors.key.unique(return_inverse=True)
    belongs = keys.new_zeros(len(queries), len(distinct), dtype=torch.bool)
    belongs[query, anchors.key] = belongs[query, candidates.key[targets]] = True
    hidden = belongs[query][:, candidates.key].scatter_(1, targets[:, None], False)
    logits = (scale * anchors.vector @ candidates.vector.T).masked_fill(hidden, -torch.inf)
    return F.cross_entropy(logits, targets, reduction="sum") if len(targets) else logits.sum()


def cosent(texts: Texts, scale: float) -> Tensor:
    """Of any two scored pairs, the one with the higher score is to have the higher cosine (Su 2022)."""
    texts = texts.where(~texts.score.isnan())
    cosines, scores = scale * (texts.vector[::2] * texts.vector[1::2]).sum(1), texts.score[::2]
    lapses = (cosines[:, None] - cosines)[scores[:, None] < scores]
    return len(scores) * F.pad(lapses, (1, 0)).logsumexp(0)

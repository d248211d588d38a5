"""Reads log-probabilities off the model's own logits, before any temperature, penalty or ban."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_ROWS_AT_ONCE = 128
_LEAST = -9999.0
"""OpenAI gives this for a token that cannot occur, since JSON has no infinity."""


class TokenLogprob(NamedTuple):
    """Holds a token's log-probability, and the likeliest tokens in its place with theirs."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


def logprobs_of(logits: Tensor, tokens: Sequence[Sequence[int]], top: int) -> list[list[TokenLogprob]]:
    """Scores, for each row of `logits` [rows, vocabulary], that row's tokens."""
    found = []
    for start in range(0, len(tokens), _ROWS_AT_ONCE):
        rows = tokens[start : start + _ROWS_AT_ONCE]
        logprobs = logits[start : start + len(rows)].float().log_softmax(-1).clamp_(min=_LEAST)
        own = logprobs.gather(1, torch.tensor(rows, device=logits.device)).tolist()
        best = logprobs.topk(min(top, logprobs.shape[1]))
        for row, values, *likeliest in zip(rows, own, best.indices.tolist(), best.values.tolist(), strict=True):
            others = list(zip(*likeliest, strict=True))
            found.append([TokenLogprob(token, value, others) for token, value in zip(row, values, strict=True)])
    return found

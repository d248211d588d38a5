"""From the model's logits to the scores by which next tokens are ranked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import (
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from accel_train.config.generation import GenerationSettings


@dataclass(frozen=True)
class Rules:
    """What the settings discourage or rule out, in the order in which Transformers applies it."""

    settings: GenerationSettings
    end_ids: Sequence[int]
    banned_ids: Sequence[int]
    first_id: int | None
    """A token that every output must start with."""

    def scores(self, logits: Tensor, history: Tensor, length: int) -> Tensor:
        """Scores `logits` [rows, vocabulary], which follow `history` [rows, tokens], whose last `length` are new."""
        settings = self.settings
        if length == 0 and self.first_id is not None:
            scores = torch.full_like(logits, -math.inf, dtype=torch.float32)
            scores[:, self.first_id] = 0
            return scores

        scores = logits.float().log_softmax(-1) if settings.beams > 1 else logits.float()
        if settings.repetition_penalty != 1:
            scores = RepetitionPenaltyLogitsProcessor(settings.repetition_penalty)(history, scores)
        if 0 < settings.no_repeat_ngram_size <= length:
            # Without the prompt: a summary must be free to quote its article.
            scores = NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size)(history[:, -length:], scores)
        if banned := [*self.banned_ids, *(self.end_ids if length < settings.min_new_tokens else ())]:
            scores[:, banned] = -math.inf
        if settings.do_sample:
            scores = scores / settings.temperature
            if settings.top_k:
                scores = TopKLogitsWarper(settings.top_k)(history, scores)
            if settings.top_p < 1:
                scores = TopPLogitsWarper(settings.top_p)(history, scores)
        return scores


def with_noise(scores: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """Adds Gumbel noise to `scores` [rows, vocabulary], so that each row's best token is a draw from its softmax.

    Rounding, which varies with the batch, then matters only if the top two nearly tie. A draw along the cumulative
    probabilities would have a near tie at every token of the vocabulary.
    """
    uniform = torch.stack([torch.rand(scores.shape[1], generator=own, device=scores.device) for own in generators])
    return scores - uniform.clamp_(min=torch.finfo(uniform.dtype).tiny).log_().neg_().log_()

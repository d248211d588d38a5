"""Turns one prompt's logits into the scores by which its next tokens are chosen."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor
from transformers import (
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from accel_train.config.settings import GenerationSettings
from accel_train.generation.search import Beam


@dataclass(frozen=True)
class RequestOptions:
    """Holds what a request to the server may ask of decoding, beyond `generation.*`."""

    frequency_penalty: float = 0
    """It is taken off a token's logit for each time that the output has that token."""
    presence_penalty: float = 0
    """It is taken off once."""
    min_p: float = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    forced_ids: Sequence[int] = ()
    """The output must begin with these tokens."""
    top_logprobs: int | None = None
    """If it is given, each token's log-probability is kept, with those of this many of the likeliest."""
    scores_prompt: bool = False
    """The same goes for the prompt's tokens."""


@dataclass
class LogitsProcessor:
    """Applies penalties, bans and sampling filters, in the same order as Transformers."""

    settings: GenerationSettings
    options: RequestOptions
    seed: int
    context: Sequence[int]
    """The decoder has read these tokens before the output."""
    end_ids: Sequence[int]
    banned_ids: Sequence[int]
    banned_first: Sequence[int]
    device: torch.device

    def scores(self, logits: Tensor, beams: Sequence[Beam]) -> Tensor:
        """Scores `logits` [beams, vocabulary], which it may overwrite. A sample is the token with the best score."""
        settings, length = self.settings, len(beams[0].tokens)
        scores = logits.float()
        if length < len(self.options.forced_ids):
            scores.fill_(-math.inf)[:, self.options.forced_ids[length]] = 0
            return self._sampled(scores) if settings.do_sample else scores
        if length == 0 and self.banned_first:
            scores[:, list(self.banned_first)] = -math.inf
        scores = self._penalised(scores.log_softmax(-1) if settings.beams > 1 else scores, beams)
        if banned := [*self.banned_ids, *(self.end_ids if length < settings.min_new_tokens else ())]:
            scores[:, banned] = -math.inf
        return self._sampled(scores) if settings.do_sample else scores

    def _penalised(self, scores: Tensor, beams: Sequence[Beam]) -> Tensor:
        settings, options = self.settings, self.options
        if options.logit_bias:
            scores[:, list(options.logit_bias)] += scores.new_tensor(list(options.logit_bias.values()))
        counts_tokens = options.frequency_penalty or options.presence_penalty
        if settings.repetition_penalty == 1 and not (settings.no_repeat_ngram_size or counts_tokens):
            return scores
        output = torch.tensor([beam.tokens for beam in beams], dtype=torch.long, device=self.device)
        if settings.repetition_penalty != 1:
            history = torch.cat([self._context.expand(len(beams), -1), output], dim=1)
            scores = RepetitionPenaltyLogitsProcessor(settings.repetition_penalty)(history, scores)
        if 0 < settings.no_repeat_ngram_size <= output.shape[1]:
            # Without the prompt: a summary must be free to quote its article.
            scores = NoRepeatNGramLogitsProcessor(settings.no_repeat_ngram_size)(output, scores)
        if counts_tokens:
            counts = torch.zeros_like(scores).scatter_add_(1, output, scores.new_ones(output.shape))
            scores = scores - options.frequency_penalty * counts - options.presence_penalty * counts.sign()
        return scores

    def _sampled(self, scores: Tensor) -> Tensor:
        """Adds Gumbel noise, so that the best token is a draw from the softmax.

        Rounding, which varies with the batch, then matters only if the top two nearly tie. A draw along the cumulative
        probabilities would have a near tie at every token of the vocabulary.
        """
        settings = self.settings
        scores = scores / settings.temperature
        if settings.top_k:
            scores = TopKLogitsWarper(settings.top_k)(None, scores)
        if settings.top_p < 1:
            scores = TopPLogitsWarper(settings.top_p)(None, scores)
        if self.options.min_p:
            scores = MinPLogitsWarper(self.options.min_p)(None, scores)
        uniform = torch.rand(scores.shape[1], generator=self._generator, device=self.device)
        return scores - uniform.clamp_(min=torch.finfo(uniform.dtype).tiny).log_().neg_().log_()

    @cached_property
    def _context(self) -> Tensor:
        return torch.tensor([list(self.context)], dtype=torch.long, device=self.device)

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(self.seed)

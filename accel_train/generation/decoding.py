"""Greedy decoding, beam search and sampling are one loop, in which no output depends on its batch."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

import torch
from torch import Tensor
from transformers import PreTrainedModel

from accel_train.config.settings import GenerationSettings
from accel_train.errors import UserError
from accel_train.generation.logprobs import TokenLogprob, logprobs_of
from accel_train.generation.prompt import Prompt
from accel_train.generation.rope import UnbatchedStepper, rope_switch
from accel_train.generation.sampling import LogitsProcessor, RequestOptions
from accel_train.generation.search import BeamSearch, Proposal
from accel_train.generation.steppers import DecoderStepper, EncoderDecoderStepper, OpenAIGPTStepper, Stepper
from accel_train.models.structure import position_limit

_NO_OPTIONS = RequestOptions()


class Job(NamedTuple):
    """Holds all that a task gives to have one prompt decoded."""

    prompt: Prompt
    settings: GenerationSettings
    seed: int
    end_ids: Sequence[int]
    banned_ids: Sequence[int] = ()


class Decoding:
    """Follows one job from its prompt to its output. It has its own settings and random stream, in any batch."""

    def __init__(
        self, model: PreTrainedModel, job: Job, positions: int | None, options: RequestOptions = _NO_OPTIONS
    ) -> None:
        """`positions` is the model's `position_limit`."""
        prompt, settings, context = job.prompt, job.settings, job.prompt.ids
        if model.config.is_encoder_decoder:
            context = [_decoder_start(model)]
            if (first_id := model.generation_config.forced_bos_token_id) is not None:
                options = replace(options, forced_ids=[first_id, *options.forced_ids])
        self.job, self.options, self._config = job, options, model.config
        max_tokens = _max_tokens(model, prompt, settings.max_new_tokens, positions)
        self.search = BeamSearch(settings.beams, max_tokens, job.end_ids, settings.length_penalty)
        self.processor = LogitsProcessor(
            settings, options, job.seed, context, job.end_ids, job.banned_ids, prompt.banned_first, model.device
        )
        self.prompt_logprobs: list[TokenLogprob] = []
        """With `scores_prompt`, each of the prompt's tokens but the first has one."""

    @property
    def length(self) -> int:
        return len(self.job.prompt.ids) + len(self.search.best.tokens)

    @cached_property
    def passes_rope_switch(self) -> bool:
        switch = rope_switch(self._config)
        return switch is not None and len(self.job.prompt.ids) + self.search.max_tokens > switch.length

    @property
    def batch_key(self) -> Hashable:
        """Only decodings with equal keys can share a batch."""
        return self.search.width, self.job.prompt.token_types is None, self.passes_rope_switch


class DecodingBatch:
    """Takes decodings forward together, a token a step. Between two steps any may stop, and then others join."""

    def __init__(self, model: PreTrainedModel, decodings: Sequence[Decoding]) -> None:
        self.decodings, self._model = list(decodings), model
        self._stepper: Stepper | None = None
        self._is_settled = False

    @property
    def is_running(self) -> bool:
        return any(each.search.beams for each in self.decodings)

    @property
    def can_join(self) -> bool:
        """Tells, after the first step, whether the model's cache lets another batch join this one."""
        return self._stepper is not None and self._stepper.can_join

    @torch.no_grad()
    def step(self) -> None:
        """Gives each decoding one more token. The first step reads the prompts."""
        if self._stepper is None:
            self._stepper = _make_stepper(self._model, self.decodings)
            logits = self._start(self._stepper)
        else:
            self._settle(self._stepper)
            tokens = [[beam.tokens[-1] for beam in each.search.beams] for each in self.decodings]
            logits = self._stepper.advance(torch.tensor(tokens, device=self._model.device))
        self._is_settled = False
        self._choose(logits)

    @torch.no_grad()
    def join(self, other: Self) -> None:
        """Takes over the decodings of another batch. Both are running, have taken a step, and have one `batch_key`."""
        assert self._stepper is not None
        assert other._stepper is not None
        self._settle(self._stepper)
        other._settle(other._stepper)
        self._stepper.join(other._stepper)
        self.decodings += other.decodings

    def _settle(self, stepper: Stepper) -> None:
        """Drops the decodings that are over, and gives each beam of the others its parent's row of the cache."""
        if not self._is_settled:
            self.decodings = [each for each in self.decodings if each.search.beams]
            parents = [[beam.parent for beam in each.search.beams] for each in self.decodings]
            stepper.select(torch.tensor(parents, device=self._model.device))
            self._is_settled = True

    def _start(self, stepper: Stepper) -> Tensor:
        logits = stepper.start(every_position=any(each.options.scores_prompt for each in self.decodings))
        for each, own in zip(self.decodings, logits, strict=True):
            ids = each.job.prompt.ids
            if each.options.scores_prompt:
                scored = logprobs_of(own[-len(ids) :], [[token] for token in ids[1:]], each.options.top_logprobs or 0)
                each.prompt_logprobs = [token for [token] in scored]
        return torch.stack([own[-1] for own in logits])

    def _choose(self, logits: Tensor) -> None:
        """Extends each search by its rows of `logits` [rows, vocabulary]."""
        bounds = pairwise(accumulate((len(each.search.beams) for each in self.decodings), initial=0))
        rows = {each: slice(*own) for each, own in zip(self.decodings, bounds, strict=True)}
        scores = logits.to(torch.float32, copy=any(each.options.top_logprobs is not None for each in rows))
        for each, own in rows.items():
            scores[own] = each.processor.scores(scores[own], each.search.beams)
        # Enough that one beam can fill the beam, even if every end token ranks first.
        most = max(each.search.width + len(each.job.end_ids) for each in rows)
        best = scores.topk(min(most, scores.shape[1]))
        values, tokens = best.values.tolist(), best.indices.tolist()
        for each, own in rows.items():
            columns = [range(own.start, own.stop), values[own], tokens[own]]
            if (top := each.options.top_logprobs) is not None:
                columns.append(logprobs_of(logits[own], tokens[own], top))
            if each.search.max_tokens:
                each.search.extend(map(Proposal, *columns))
            else:  # only the prompt was to be scored
                each.search.stop()


def decode(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    settings: GenerationSettings,
    *,
    end_ids: Sequence[int],
    seeds: Sequence[int],
    banned_ids: Sequence[int] = (),
    after_step: Callable[[Sequence[Decoding]], object] = lambda _: None,
) -> list[list[int]]:
    """Returns the new tokens of each prompt, without the end token.

    `model` is a stock decoder or encoder-decoder in eval mode; only token ids are read from its generation config.
    An output depends on its own prompt and seed and, but for rounding, not on the rest of the batch.
    """
    positions = position_limit(model)
    decodings = [Decoding(model, job, positions) for job in jobs_of(prompts, settings, seeds, end_ids, banned_ids)]
    batch = DecodingBatch(model, decodings)
    while batch.is_running:
        batch.step()
        after_step(decodings)
    return [each.search.best.tokens for each in decodings]


def jobs_of(
    prompts: Sequence[Prompt],
    settings: GenerationSettings,
    seeds: Sequence[int],
    end_ids: Sequence[int],
    banned_ids: Sequence[int],
) -> list[Job]:
    if len(seeds) != len(prompts):
        raise ValueError(f"There are {len(prompts)} prompts and {len(seeds)} seeds.")
    return [Job(prompt, settings, seed, end_ids, banned_ids) for prompt, seed in zip(prompts, seeds, strict=True)]


def _max_tokens(model: PreTrainedModel, prompt: Prompt, wanted: int, positions: int | None) -> int:
    """Returns how many tokens may follow `prompt`. The last of them is never read, so it needs no position."""
    if len(prompt.ids) == 0:
        raise UserError("An input has no tokens for the model to start from. Give it some text.")
    if positions is None or getattr(model.config, "rope_parameters", None):  # no table of positions to run out of
        return wanted
    if (needed := max(prompt.position_ids) + 1) > positions:
        raise UserError(f"An input needs {needed} positions, and the model has {positions}. Shorten it.")
    last = 0 if model.config.is_encoder_decoder else prompt.position_ids[-1]
    return min(wanted, positions - last)


def _make_stepper(model: PreTrainedModel, decodings: Sequence[Decoding]) -> Stepper:
    prompts = [each.job.prompt for each in decodings]
    if model.config.is_encoder_decoder:
        return EncoderDecoderStepper(model, prompts, _decoder_start(model))
    if model.config.model_type == "openai-gpt":
        return OpenAIGPTStepper(model, prompts, max(each.search.width * each.search.max_tokens for each in decodings))
    if (switch := rope_switch(model.config)) and any(each.passes_rope_switch for each in decodings):
        return UnbatchedStepper(model, prompts, switch)
    return DecoderStepper(model, prompts)


def _decoder_start(model: PreTrainedModel) -> int:
    for config in (model.config, model.generation_config):  # training shifts the labels by the first one's
        if (start_id := getattr(config, "decoder_start_token_id", None)) is not None:
            return start_id
    raise UserError("The model does not say which token starts its decoder. Set model.config.decoder_start_token_id.")

"""Greedy decoding, beam search and sampling are one loop, in which no output depends on its batch."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, islice
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import (
    NoRepeatNGramLogitsProcessor,
    PreTrainedModel,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from accel_train.config.settings import GenerationSettings
from accel_train.errors import UserError
from accel_train.generation.prompt import Prompt
from accel_train.generation.rope import UnbatchedStepper, rope_switch
from accel_train.generation.steppers import DecoderStepper, EncoderDecoderStepper, OpenAIGPTStepper, Stepper
from accel_train.models.structure import position_limit


class Beam(NamedTuple):
    """Holds one unfinished output and its score."""

    score: float
    tokens: list[int]
    parent: int
    """This is the stepper's row for the beam that this one extends."""


@dataclass
class BeamSearch:
    """Keeps one prompt's beams, and ranks and stops as Transformers does by default. A width of 1 is greedy."""

    width: int
    max_tokens: int
    end_ids: Collection[int]
    length_penalty: float
    beams: list[Beam] = field(default_factory=lambda: [Beam(0.0, [], 0)])
    """They are unfinished, best first: one at the start, then exactly `width`, and none once the search is over."""
    finished: list[tuple[float, list[int]]] = field(default_factory=list)
    """These are the best `width` outputs with their normalised scores, best first."""

    @property
    def output(self) -> list[int]:
        return self.finished[0][1]

    def stop(self) -> None:
        """Ends an unfinished search where it stands, with its best beam as the output."""
        self.finished, self.beams = [(self.beams[0].score, self.beams[0].tokens)], []

    def extend(self, proposals: Iterable[tuple[int, list[float], list[int]]]) -> None:
        """Takes one step, given for each beam its row and the scores and ids of its best next tokens."""
        length = len(self.beams[0].tokens) + 1
        scale = length**self.length_penalty
        candidates = [
            (beam.score + score, token, row, beam.tokens)
            for beam, (row, scores, tokens) in zip(self.beams, proposals, strict=True)
            for score, token in zip(scores, tokens, strict=True)
            if beam.score + score > -math.inf
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        if not candidates:  # every token is ruled out, so the output ends here
            self.finished.append((self.beams[0].score / scale, self.beams[0].tokens))

        beams: list[Beam] = []
        for rank, (score, token, row, before) in enumerate(candidates):
            if token in self.end_ids or length == self.max_tokens:
                if rank < self.width:
                    self.finished.append((score / scale, before if token in self.end_ids else [*before, token]))
            elif len(beams) < self.width:
                beams.append(Beam(score, [*before, token], row))
        self.finished = sorted(self.finished, key=lambda output: -output[0])[: self.width]

        to_beat = self.finished[-1][0] if len(self.finished) == self.width else -math.inf
        if beams and beams[0].score / scale > to_beat:
            self.beams = beams + [beams[0]._replace(score=-math.inf)] * (self.width - len(beams))
        else:
            self.beams = []


@dataclass(frozen=True)
class LogitsProcessor:
    """Applies the penalties, bans and sampling filters of the settings, in the same order as Transformers."""

    settings: GenerationSettings
    end_ids: Sequence[int]
    banned_ids: Sequence[int]
    first_id: int | None
    """If there is one, every output must start with this token."""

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


def decode(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    settings: GenerationSettings,
    *,
    end_ids: Sequence[int],
    seeds: Sequence[int],
    banned_ids: Sequence[int] = (),
) -> list[list[int]]:
    """Returns the new tokens of each prompt, without the end token.

    `model` is a stock decoder or encoder-decoder in eval mode; only token ids are read from its generation config.
    An output depends on its own prompt and seed and, but for rounding, not on the rest of the batch.
    """
    *_, searches = decoding_steps(model, prompts, settings, end_ids=end_ids, seeds=seeds, banned_ids=banned_ids)
    return [search.output for search in searches]


@torch.no_grad()
def decoding_steps(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    settings: GenerationSettings,
    *,
    end_ids: Sequence[int],
    seeds: Sequence[int],
    banned_ids: Sequence[int] = (),
    max_new_tokens: Sequence[int] = (),
) -> Iterator[list[BeamSearch]]:
    """Decodes as `decode` does, and after each token yields every prompt's search, which the caller may read or stop.

    `max_new_tokens` gives each prompt a limit of its own, in place of the setting.
    """
    if len(seeds) != len(prompts):
        raise ValueError(f"There are {len(prompts)} prompts and {len(seeds)} seeds.")
    if not prompts:
        yield []
        return
    positions = position_limit(model)
    searches = [
        BeamSearch(settings.beams, _max_tokens(model, prompt, max_new, positions), end_ids, settings.length_penalty)
        for prompt, max_new in zip(prompts, max_new_tokens or [settings.max_new_tokens] * len(prompts), strict=True)
    ]
    generators = [torch.Generator(model.device).manual_seed(seed) for seed in seeds]
    first_id = model.generation_config.forced_bos_token_id if model.config.is_encoder_decoder else None
    processor = LogitsProcessor(settings, end_ids, banned_ids, first_id)
    stepper, history = _make_stepper(model, prompts, settings.beams, max(search.max_tokens for search in searches))

    active = list(range(len(prompts)))
    logits = stepper.start()  # [rows, vocabulary]
    for row, prompt in zip(logits, prompts, strict=True):
        row[list(prompt.banned_first)] = -torch.inf
    for length in count():
        scores = processor.scores(logits, history, length)
        if settings.do_sample:
            scores = _add_gumbel_noise(scores, [generators[index] for index in active])
        # Enough that one beam can fill the beam, even if every end token ranks first.
        best = scores.topk(min(settings.beams + len(end_ids), scores.shape[1]))
        proposals = zip(count(), best.values.tolist(), best.indices.tolist())
        for index in active:
            searches[index].extend(islice(proposals, len(searches[index].beams)))
        yield searches

        active = [index for index in active if searches[index].beams]
        if not active:
            break
        moves = [[(beam.parent, beam.tokens[-1]) for beam in searches[index].beams] for index in active]
        parents, tokens = torch.tensor(moves, device=model.device).unbind(2)  # each [prompts, beams]
        history = torch.cat([history[parents.flatten()], tokens.reshape(-1, 1)], dim=1)
        logits = stepper.advance(parents, tokens)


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


def _make_stepper(
    model: PreTrainedModel, prompts: Sequence[Prompt], beams: int, max_new: int
) -> tuple[Stepper, torch.Tensor]:
    """Returns the stepper for this kind of model, and the tokens that its decoder starts from, [prompts, tokens]."""
    if model.config.is_encoder_decoder:
        start_id = _decoder_start(model)
        history = torch.full((len(prompts), 1), start_id, device=model.device)
        return EncoderDecoderStepper(model, prompts, start_id), history

    # Padded with a token that the prompt has anyway, so that the repetition penalty does not notice.
    longest = max(len(prompt.ids) for prompt in prompts)
    rows = [[prompt.ids[0]] * (longest - len(prompt.ids)) + list(prompt.ids) for prompt in prompts]
    history = torch.tensor(rows, dtype=torch.long, device=model.device)
    if model.config.model_type == "openai-gpt":
        return OpenAIGPTStepper(model, prompts, beams * max_new), history
    if (switch := rope_switch(model.config)) and longest + max_new > switch.length:
        return UnbatchedStepper(model, prompts, switch), history
    return DecoderStepper(model, prompts), history


def _decoder_start(model: PreTrainedModel) -> int:
    for config in (model.config, model.generation_config):  # training shifts the labels by the first one's
        if (start_id := getattr(config, "decoder_start_token_id", None)) is not None:
            return start_id
    raise UserError("The model does not say which token starts its decoder. Set model.config.decoder_start_token_id.")


def _add_gumbel_noise(scores: Tensor, generators: Sequence[torch.Generator]) -> Tensor:
    """Adds Gumbel noise to `scores` [rows, vocabulary], so that each row's best token is a draw from its softmax.

    Rounding, which varies with the batch, then matters only if the top two nearly tie. A draw along the cumulative
    probabilities would have a near tie at every token of the vocabulary.
    """
    uniform = torch.stack([torch.rand(scores.shape[1], generator=own, device=scores.device) for own in generators])
    return scores - uniform.clamp_(min=torch.finfo(uniform.dtype).tiny).log_().neg_().log_()

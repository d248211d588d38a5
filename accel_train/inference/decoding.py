"""Greedy decoding, beam search and sampling, as one loop.

Greedy decoding is a beam of one, and sampling is greedy decoding of noisy scores. Transformers' `generate` does not
serve: it has one random stream and one length limit for a whole batch, reads a prompt once for each beam, and has no
cache for OpenAI GPT.
"""

from collections.abc import Iterator, Sequence
from itertools import count, islice

import torch
from transformers import PreTrainedModel

from accel_train.config.generation import GenerationSettings
from accel_train.errors import UserError
from accel_train.inference.openai_gpt import OpenAIGPTStepper
from accel_train.inference.prompt import Prompt
from accel_train.inference.rope import UnbatchedStepper, rope_switch
from accel_train.inference.rules import Rules, with_noise
from accel_train.inference.search import Search
from accel_train.inference.steppers import DecoderStepper, EncoderDecoderStepper, Stepper
from accel_train.models.loading import position_limit


def decode(
    model: PreTrainedModel,
    prompts: Sequence[Prompt],
    settings: GenerationSettings,
    *,
    end_ids: Sequence[int],
    seeds: Sequence[int],
    banned_ids: Sequence[int] = (),
) -> list[list[int]]:
    """The new tokens of each prompt, without the end token.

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
) -> Iterator[list[Search]]:
    """`decode`, pausing after each token with every prompt's search, which the caller may read or stop.

    `max_new_tokens` gives each prompt a limit of its own, in place of the setting.
    """
    if len(seeds) != len(prompts):
        raise ValueError(f"There are {len(prompts)} prompts and {len(seeds)} seeds.")
    if not prompts:
        yield []
        return
    positions = position_limit(model)
    searches = [
        Search(settings.beams, _max_tokens(model, prompt, most, positions), end_ids, settings.length_penalty)
        for prompt, most in zip(prompts, max_new_tokens or [settings.max_new_tokens] * len(prompts), strict=True)
    ]
    generators = [torch.Generator(model.device).manual_seed(seed) for seed in seeds]
    first_id = model.generation_config.forced_bos_token_id if model.config.is_encoder_decoder else None
    rules = Rules(settings, end_ids, banned_ids, first_id)
    stepper, history = _begin(model, prompts, settings.beams, max(search.max_tokens for search in searches))

    going = list(range(len(prompts)))
    logits = stepper.start()  # [rows, vocabulary]
    for row, prompt in zip(logits, prompts, strict=True):
        row[list(prompt.banned_first)] = -torch.inf
    for length in count():
        scores = rules.scores(logits, history, length)
        if settings.do_sample:
            scores = with_noise(scores, [generators[index] for index in going])
        # Enough that one draft can fill the beam, even if every end token ranks first.
        best = scores.topk(min(settings.beams + len(end_ids), scores.shape[1]))
        offers = zip(count(), best.values.tolist(), best.indices.tolist())
        for index in going:
            searches[index].extend(islice(offers, len(searches[index].drafts)))
        yield searches

        going = [index for index in going if searches[index].drafts]
        if not going:
            break
        moves = [[(draft.parent, draft.tokens[-1]) for draft in searches[index].drafts] for index in going]
        parents, tokens = torch.tensor(moves, device=model.device).unbind(2)  # each [prompts, beams]
        history = torch.cat([history[parents.flatten()], tokens.reshape(-1, 1)], dim=1)
        logits = stepper.advance(parents, tokens)


def _max_tokens(model: PreTrainedModel, prompt: Prompt, wanted: int, positions: int | None) -> int:
    """How many tokens may follow `prompt`. The last of them is never read, so it needs no position."""
    if len(prompt.ids) == 0:
        raise UserError("An input has no tokens for the model to start from. Give it some text.")
    if positions is None or getattr(model.config, "rope_parameters", None):  # no table of positions to run out of
        return wanted
    if (needed := max(prompt.position_ids) + 1) > positions:
        raise UserError(f"An input needs {needed} positions, and the model has {positions}. Shorten it.")
    last = 0 if model.config.is_encoder_decoder else prompt.position_ids[-1]
    return min(wanted, positions - last)


def _begin(model: PreTrainedModel, prompts: Sequence[Prompt], beams: int, most: int) -> tuple[Stepper, torch.Tensor]:
    """The stepper for this kind of model, and the tokens that its decoder starts from, [prompts, tokens]."""
    if model.config.is_encoder_decoder:
        start_id = _decoder_start(model)
        history = torch.full((len(prompts), 1), start_id, device=model.device)
        return EncoderDecoderStepper(model, prompts, start_id), history

    # Padded with a token that the prompt has anyway, so that the repetition penalty does not notice.
    longest = max(len(prompt.ids) for prompt in prompts)
    rows = [[prompt.ids[0]] * (longest - len(prompt.ids)) + list(prompt.ids) for prompt in prompts]
    history = torch.tensor(rows, dtype=torch.long, device=model.device)
    if model.config.model_type == "openai-gpt":
        return OpenAIGPTStepper(model, prompts, beams * most), history
    if (switch := rope_switch(model.config)) and longest + most > switch.length:
        return UnbatchedStepper(model, prompts, switch), history
    return DecoderStepper(model, prompts), history


def _decoder_start(model: PreTrainedModel) -> int:
    for config in (model.config, model.generation_config):  # training shifts the labels by the first one's
        if (start_id := getattr(config, "decoder_start_token_id", None)) is not None:
            return start_id
    raise UserError("The model does not say which token starts its decoder. Set model.config.decoder_start_token_id.")

import functools
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import transformers as tf
from pydantic import ValidationError

from accel_train.config.settings import GenerationSettings
from accel_train.errors import UserError
from accel_train.generation.decoding import Decoding, DecodingBatch, Job, decode
from accel_train.generation.prompt import Prompt
from accel_train.generation.sampling import RequestOptions
from accel_train.models.structure import position_limit

VOCABULARY, POSITIONS, ENDS = 23, 24, [1, 7]
GPT = {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": POSITIONS}
ROTARY = {
    "vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "head_dim": 8,
    "num_key_value_heads": 1, "intermediate_size": 32, "max_position_embeddings": POSITIONS,
}  # fmt: skip
T5 = {
    "vocab_size": VOCABULARY, "d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2,
    "decoder_start_token_id": 0,
}  # fmt: skip
BART = {
    "vocab_size": VOCABULARY, "d_model": 16, "encoder_layers": 1, "decoder_layers": 2, "encoder_attention_heads": 2,
    "decoder_attention_heads": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "max_position_embeddings": POSITIONS,
    "forced_eos_token_id": None,
}  # fmt: skip
MODELS = {
    "gpt2": lambda: tf.GPT2LMHeadModel(tf.GPT2Config(**GPT, bos_token_id=1, eos_token_id=1)),
    "openai": lambda: tf.OpenAIGPTLMHeadModel(tf.OpenAIGPTConfig(**GPT)),
    "llama": lambda: tf.LlamaForCausalLM(tf.LlamaConfig(**ROTARY)),
    "qwen": lambda: tf.Qwen3ForCausalLM(
        tf.Qwen3Config(**ROTARY, use_sliding_window=True, sliding_window=4, max_window_layers=1)
    ),
    "t5": lambda: tf.T5ForConditionalGeneration(tf.T5Config(**T5)),
    "mt5": lambda: tf.MT5ForConditionalGeneration(tf.MT5Config(**T5)),
    "bart": lambda: tf.BartForConditionalGeneration(tf.BartConfig(**BART)),
}
OTHER_POSITIONS = {
    "marian": lambda: tf.MarianMTModel(tf.MarianConfig(**BART, pad_token_id=0, decoder_start_token_id=0)),
    "nllb": lambda: tf.M2M100ForConditionalGeneration(tf.M2M100Config(**BART, pad_token_id=9)),
}
PROMPTS = [Prompt(ids) for ids in ([5], [3, 9, 4, 4, 12, 20, 8, 2, 15], [11, 6, 0], [22, 13, 17, 10, 3], [19, 14])]


def build(kind):
    torch.manual_seed(0)
    model = (MODELS | OTHER_POSITIONS)[kind]().eval()
    # Fresh biases are zero and fresh attention is nearly uniform, which hides mistakes; a tied head repeats its input.
    model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.3
    if kind == "bart":
        model.generation_config.forced_bos_token_id = 5
    return model


tiny = functools.cache(build)


def run(model, prompts, *, end_ids=ENDS, seeds=None, banned_ids=(), **options):
    settings = GenerationSettings(**{"max_new_tokens": 10, **options})
    return decode(model, prompts, settings, end_ids=end_ids, seeds=seeds or range(len(prompts)), banned_ids=banned_ids)


def generate(model, prompt, **options):
    ids = torch.tensor([prompt.ids])
    options = {"max_new_tokens": 10, "eos_token_id": ENDS, "pad_token_id": 0, **options}
    output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()
    new = output[1 if model.config.is_encoder_decoder else len(prompt.ids) :]
    return new[:-1] if new[-1] in ENDS else new


@torch.no_grad()
def uncached_logits(model, prompt, new):
    """[len(new) + 1, vocabulary]: the logits that each new token, and one more, is chosen from."""
    positions = [*prompt.position_ids, *(prompt.position_ids[-1] + 1 + step for step in range(len(new)))]
    inputs = {"input_ids": [*prompt.ids, *new], "position_ids": positions, "attention_mask": [1] * len(positions)}
    if prompt.token_types:
        inputs["token_type_ids"] = [*prompt.token_types, *prompt.token_types[-1:] * len(new)]
    return model(**{name: torch.tensor([row]) for name, row in inputs.items()}).logits[0, len(prompt.ids) - 1 :]


def ngrams(tokens, size):
    return list(zip(*(tokens[start:] for start in range(size)), strict=False))


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_new_tokens": 4, "repetition_penalty": 1.5},
        {"num_beams": 3},
        {"num_beams": 2, "length_penalty": 2.0, "min_new_tokens": 3, "repetition_penalty": 1.3},
        {"num_beams": 4, "length_penalty": 0.0},
    ],
)
def test_a_batch_gives_what_transformers_gives_one_by_one(kind, options):
    model = tiny(kind)
    assert run(model, PROMPTS, **options) == [generate(model, prompt, **options) for prompt in PROMPTS]


def decoding(model, prompt, options=None, seed=0, end_ids=ENDS, **settings):
    job = Job(prompt, GenerationSettings(**{"max_new_tokens": 10, **settings}), seed, end_ids)
    return Decoding(model, job, position_limit(model), RequestOptions(**options or {}))


def finished(model, decodings):
    batch = DecodingBatch(model, decodings)
    while batch.is_running:
        batch.step()
    return [each.search.best for each in decodings]


@pytest.mark.parametrize("kind", MODELS | OTHER_POSITIONS)
@pytest.mark.parametrize("beams", [1, 3])
def test_prompts_that_join_a_running_batch_are_decoded_as_they_are_alone(kind, beams):
    """One joins every other step for longer than the model has positions, so the batch must also shed its padding."""
    model, ways = tiny(kind), [{}, {"do_sample": True, "top_k": 5}, {"repetition_penalty": 1.5}]

    def arrival(number):
        settings = {"num_beams": beams, "max_new_tokens": 4 + number % 7, **ways[number % 3 if beams == 1 else 0]}
        return decoding(model, PROMPTS[number % 5], {"top_logprobs": 0}, number, [], **settings)

    arrivals = list(map(arrival, range(14)))
    batch = DecodingBatch(model, arrivals[:1])
    batch.step()
    for each in arrivals[1:]:
        batch.step()
        newcomer = DecodingBatch(model, [each])
        newcomer.step()
        assert batch.can_join
        batch.join(newcomer)
        batch.step()
    while batch.is_running:
        batch.step()
    for number, each in enumerate(arrivals):
        [alone] = finished(model, [arrival(number)])
        assert each.search.best.tokens == alone.tokens
        got, expected = ([token.logprob for token in beam.logprobs] for beam in (each.search.best, alone))
        assert got == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "openai", "qwen"])
@pytest.mark.parametrize("settings", [{"num_beams": 3}, {"do_sample": True, "temperature": 2.0, "min_new_tokens": 3}])
def test_logprobs_are_the_models_own_for_the_prompt_and_the_output(kind, settings):
    model, options = tiny(kind), {"top_logprobs": 2, "scores_prompt": True, "presence_penalty": 1.0}
    decodings = [decoding(model, prompt, options, **settings) for prompt in PROMPTS]
    for prompt, each, best in zip(PROMPTS, decodings, finished(model, decodings), strict=True):
        scored = [*each.prompt_logprobs, *best.logprobs]
        ids = [token.token for token in scored]
        assert [token for token in ids if token not in ENDS] == [*prompt.ids[1:], *best.tokens]
        assert len(best.logprobs) == min(len(best.tokens) + 1, 10)
        expected = uncached_logits(model, Prompt(prompt.ids[:1]), ids[:-1]).log_softmax(-1)
        assert [token.logprob for token in scored] == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=1e-4)
        assert [[each for each, _ in token.top] for token in scored] == expected.topk(2).indices.tolist()


def test_penalties_and_biases_follow_openais_formula():
    model, prompt, new = tiny("llama"), PROMPTS[1], []
    for _ in range(30):
        logits = uncached_logits(model, prompt, new)[-1]
        for token, count in Counter(new).items():
            logits[token] -= 0.3 * count + 0.7
        logits[4] += 2.5
        new.append(int(logits.argmax()))
    options = {"frequency_penalty": 0.3, "presence_penalty": 0.7, "logit_bias": {4: 2.5}}
    variants = [options, *({**options, name: type(value)()} for name, value in options.items())]
    full, *others = finished(model, [decoding(model, prompt, each, end_ids=[], max_new_tokens=30) for each in variants])
    assert full.tokens == new
    assert all(other.tokens != new for other in others)


@pytest.mark.parametrize("kind", ["gpt2", "openai", "t5"])
@pytest.mark.parametrize("beams", [1, 3])
def test_ngrams_are_blocked_within_the_new_tokens_alone(kind, beams):
    model = tiny(kind)

    def expected(prompt):
        skip = 1 if model.config.is_encoder_decoder else len(prompt.ids)
        stock = tf.NoRepeatNGramLogitsProcessor(2)
        block = [lambda ids, scores: stock(ids[:, skip:], scores)]
        return generate(model, prompt, num_beams=beams, min_new_tokens=10, logits_processor=block)

    outputs = run(model, PROMPTS, num_beams=beams, min_new_tokens=10, no_repeat_ngram_size=2)
    assert outputs == [expected(prompt) for prompt in PROMPTS]
    assert all(len(set(ngrams(output, 2))) == 9 for output in outputs)
    assert outputs != run(model, PROMPTS, num_beams=beams, min_new_tokens=10)


def test_an_output_may_repeat_its_prompt():
    prompt = Prompt(range(VOCABULARY))
    (output,) = run(tiny("llama"), [prompt], end_ids=[], no_repeat_ngram_size=1)
    assert len(set(output)) == 10


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["gpt2", "openai"])
def test_positions_restart_and_token_types_carry_on(kind):
    model = build(kind)
    lengths = [POSITIONS, 3, 11]  # with its delimiter, the first is longer than the model's positions
    articles = [torch.randint(VOCABULARY, [n], generator=torch.Generator().manual_seed(n)).tolist() for n in lengths]
    prompts = [Prompt([*ids, 2], [*range(len(ids)), 0], [20] * len(ids) + [21]) for ids in articles]
    steps = []
    with model.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits.flatten(1).clone())):
        outputs = run(model, prompts, end_ids=[])

    if kind == "openai":  # its own causal mask is only as large as its positions
        for block in model.transformer.h:
            block.attn.bias = torch.ones(1, 1, 64, 64).tril()
    expected = torch.stack([uncached_logits(model, p, new[:-1]) for p, new in zip(prompts, outputs, strict=True)])
    torch.testing.assert_close(torch.stack(steps, dim=1), expected)
    assert outputs == expected.argmax(-1).tolist()


@pytest.mark.parametrize("kind", ["gpt2", "openai", "bart"])
@pytest.mark.parametrize("beams", [1, 3])
def test_each_prompt_stops_where_its_own_positions_end(kind, beams):
    model, prompts = tiny(kind), [Prompt([3] * POSITIONS), Prompt([4, 5]), Prompt([6] * 20)]
    outputs = run(model, prompts, end_ids=[], max_new_tokens=100, num_beams=beams)
    assert [len(output) for output in outputs] == ([24, 24, 24] if kind == "bart" else [1, 23, 5])
    assert outputs == [run(model, [prompt], end_ids=[], max_new_tokens=100, num_beams=beams)[0] for prompt in prompts]


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_positions_that_are_not_learned_do_not_end(kind):
    (output,) = run(tiny(kind), [Prompt([3] * (POSITIONS + 1))], end_ids=[], max_new_tokens=POSITIONS + 2)
    assert len(output) == POSITIONS + 2


@pytest.mark.parametrize("kind", MODELS)
def test_a_sample_depends_on_its_seed_and_not_on_its_batch(kind):
    model, seeds = tiny(kind), [11, 2**63 - 1, 0, 5, 8]
    sample = functools.partial(run, model, do_sample=True, top_k=10, top_p=0.95, repetition_penalty=1.2)
    state = torch.get_rng_state()
    outputs = sample(PROMPTS, seeds=seeds)
    assert outputs == [sample([prompt], seeds=[seed])[0] for prompt, seed in zip(PROMPTS, seeds, strict=True)]
    assert outputs != sample(PROMPTS, seeds=seeds[::-1])
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize(
    "options", [{"top_k": 0}, {"top_k": 4, "temperature": 2.0}, {"top_k": 0, "top_p": 0.6, "temperature": 1.5}]
)
def test_samples_follow_the_distribution_that_transformers_draws_from(options):
    model, prompt, draws = tiny("openai"), PROMPTS[2], 4000
    stock = model.generate(
        torch.tensor([prompt.ids]), do_sample=True, max_new_tokens=1, output_scores=True, return_dict_in_generate=True,
        **options,
    )  # fmt: skip
    expected = stock.scores[0][0].softmax(-1)
    counts = Counter(
        t for (t,) in run(model, [prompt] * draws, end_ids=[], max_new_tokens=1, do_sample=True, **options)
    )
    observed = torch.tensor([counts[token] / draws for token in range(VOCABULARY)])
    assert ((observed - expected).abs() <= 4 * (expected * (1 - expected) / draws).sqrt()).all()


def test_do_sample_switches_between_the_two_sets_of_options(tmp_path):
    model, search, sampling = tiny("gpt2"), {"num_beams": 3, "length_penalty": 2.0}, {"top_k": 10, "temperature": 2.0}
    assert run(model, PROMPTS, **search, **sampling) == run(model, PROMPTS, **search)
    assert run(model, PROMPTS, **search, **sampling, do_sample=True) == run(model, PROMPTS, **sampling, do_sample=True)
    for do_sample, options in ((False, search), (True, sampling)):
        in_effect = GenerationSettings(**search, **sampling, do_sample=do_sample).in_effect()
        assert {key: in_effect[key] for key in search | sampling if key in in_effect} == options
        tf.GenerationConfig(**in_effect).save_pretrained(tmp_path)


@pytest.mark.parametrize("options", [{}, {"num_beams": 5}, {"do_sample": True, "top_p": 0.9}])
def test_banned_tokens_never_come_and_a_dead_end_ends_the_output(options):
    allowed = [3, 4, 9]
    banned = [token for token in range(VOCABULARY) if token not in allowed]
    outputs = run(tiny("openai"), PROMPTS, banned_ids=banned, no_repeat_ngram_size=1, **options)
    assert [sorted(output) for output in outputs] == [allowed] * len(PROMPTS)


def test_the_models_own_generation_config_is_not_obeyed(monkeypatch):
    model = tiny("t5")
    expected = run(model, PROMPTS)
    own = tf.GenerationConfig(num_beams=4, min_length=9, no_repeat_ngram_size=1, suppress_tokens=expected[0])
    monkeypatch.setattr(model, "generation_config", own)
    assert run(model, PROMPTS) == expected


@pytest.mark.parametrize("kind", ["gpt2", "openai"])
def test_a_prompt_is_read_once_and_only_last_positions_get_logits(kind):
    model, read, scored = tiny(kind), [], []
    with (
        model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].numel())),
        model.lm_head.register_forward_pre_hook(lambda _, inputs: scored.append(inputs[0].shape[:-1].numel())),
    ):
        run(model, [PROMPTS[1]], end_ids=[], num_beams=3, max_new_tokens=4)
    assert (read, scored) == ([9, 3, 3, 3], [1, 3, 3, 3])


@pytest.mark.parametrize("kind", ["gpt2", "openai", "t5"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{"num_beams": 2}, {"do_sample": True}])
def test_autocast(kind, device, options):
    with torch.autocast(device, torch.bfloat16):
        outputs = run(build(kind).to(device), PROMPTS, min_new_tokens=3, max_new_tokens=3, **options)
    assert [len(output) for output in outputs] == [3] * len(PROMPTS)


@pytest.mark.parametrize("kind", ["gpt2", "t5"])
def test_ids_may_be_arrays_from_the_token_cache(kind):
    arrays = [Prompt(np.array(prompt.ids, dtype=np.uint16)) for prompt in PROMPTS]
    assert run(tiny(kind), arrays) == run(tiny(kind), PROMPTS)


def test_no_prompts():
    assert run(tiny("gpt2"), []) == []


@pytest.mark.parametrize("kind", ["gpt2", "bart"])
@pytest.mark.parametrize(("ids", "message"), [([], "no tokens"), ([3] * 25, "25 positions, and the model has 24")])
def test_an_input_that_the_model_cannot_read_is_refused(kind, ids, message):
    with pytest.raises(UserError, match=message):
        run(tiny(kind), [PROMPTS[0], Prompt(ids)])


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_token_types_are_never_dropped_silently(kind):
    with pytest.raises(ValueError, match="token types"):
        run(tiny(kind), [Prompt([3, 4], token_types=[0, 1])])


def test_a_minimum_beyond_the_maximum_is_refused():
    with pytest.raises(ValidationError, match="min_new_tokens=9 is more than"):
        GenerationSettings(min_new_tokens=9, max_new_tokens=8)


def test_prompts_need_no_torch():
    script = "import sys, accel_train.generation.prompt; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


def test_a_decoder_whose_positions_start_late_is_decoded_at_its_own():
    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = tf.RobertaConfig(vocab_size=23, is_decoder=True, initializer_range=1.0, pad_token_id=1, **shape)
    model, ids = tf.RobertaForCausalLM(config).eval(), [5, 9, 4]
    for _ in range(8):
        ids.append(2 + int(model(torch.tensor([ids])).logits[0, -1, 2:].argmax()))
    settings = GenerationSettings(max_new_tokens=8)
    assert decode(model, [Prompt(ids[:3])], settings, end_ids=[0], seeds=[0], banned_ids=[0, 1]) == [ids[3:]]

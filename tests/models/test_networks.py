"""Each network against the stock model, run on one unpadded example at a time."""

import copy
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers as tf
from hypothesis import given
from hypothesis import strategies as st
from support import roughened
from torch.utils.flop_counter import FlopCounterMode

from accel_train.data.batch import Batch
from accel_train.data.prefixes import shared_prefixes
from accel_train.data.ragged import Ragged
from accel_train.errors import UserError
from accel_train.models.fast_path import choose_network
from accel_train.models.fused_modules import FusedRMSNorm, fuse_modules
from accel_train.models.kinds import ModelKind
from accel_train.models.networks import flat
from accel_train.models.networks.buckets import bucketed_tokens, in_buckets
from accel_train.models.networks.padded import Padded
from accel_train.models.spec import random_model
from accel_train.models.weights import grow_embeddings

CPU = torch.device("cpu")
MASKED, CAUSAL, SEQ2SEQ, CLASSIFIER, TAGGER, EMBEDDER = ModelKind
WIDE = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 48}
GROUPED = {**WIDE, "num_key_value_heads": 2, "head_dim": 8}
GPT = {"vocab_size": 99, "n_embd": 32, "n_layer": 2, "n_head": 4}
T5 = {"vocab_size": 99, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
MODERN = {**WIDE, **IDS, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}
DISTIL = {"vocab_size": 99, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 48}
BART = {"vocab_size": 99, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}

MODELS = {
    "bert": (MASKED, "Flat", tf.BertConfig(**WIDE)),
    "roberta": (MASKED, "Flat", tf.RobertaConfig(**WIDE)),
    "distilbert": (MASKED, "Flat", tf.DistilBertConfig(**DISTIL)),
    "modernbert": (MASKED, "Flat", tf.ModernBertConfig(**MODERN)),
    "electra": (MASKED, "Flat", tf.ElectraConfig(**WIDE)),
    "albert": (MASKED, "Flat", tf.AlbertConfig(**WIDE)),
    "mobilebert": (
        MASKED,
        "FlatWithStockHead",
        tf.MobileBertConfig(**WIDE, embedding_size=16, trigram_input=False),
    ),
    "deberta": (MASKED, "Padded", tf.DebertaV2Config(**WIDE)),
    "gpt2": (CAUSAL, "Flat", tf.GPT2Config(**GPT, **IDS)),
    "llama": (CAUSAL, "Flat", tf.LlamaConfig(**GROUPED)),
    "qwen3": (CAUSAL, "Flat", tf.Qwen3Config(**GROUPED)),
    "parallel blocks": (CAUSAL, "Flat", tf.GPTNeoXConfig(**WIDE)),
    "mistral": (CAUSAL, "Flat", tf.MistralConfig(**GROUPED, sliding_window=5)),
    "capped logits": (CAUSAL, "Flat", tf.Gemma2Config(**GROUPED, attn_logit_softcapping=None)),
    "nanochat": (CAUSAL, "Flat", tf.NanoChatConfig(**WIDE, final_logit_softcapping=0.7)),
    "scaled logits": (CAUSAL, "Flat", tf.GraniteConfig(**GROUPED, logits_scaling=4.0)),
    "capped scores": (CAUSAL, "Padded", tf.Gemma2Config(**GROUPED)),
    "convolutions": (CAUSAL, "Padded", tf.Lfm2Config(**GROUPED, full_attn_idxs=[1])),
    "openai-gpt": (CAUSAL, "OpenAIGPT", tf.OpenAIGPTConfig(**GPT)),
    "t5": (SEQ2SEQ, "T5", tf.T5Config(**T5)),
    "t5 v1.1": (SEQ2SEQ, "T5", tf.T5Config(**T5, feed_forward_proj="gated-gelu", tie_word_embeddings=False)),
    "mt5": (SEQ2SEQ, "T5", tf.MT5Config(**T5)),
    "bart": (SEQ2SEQ, "Padded", tf.BartConfig(**BART, encoder_ffn_dim=48, decoder_ffn_dim=48)),
    "bert classifier": (CLASSIFIER, "FlatClassifier", tf.BertConfig(**WIDE)),
    "roberta classifier": (CLASSIFIER, "FlatClassifier", tf.RobertaConfig(**WIDE)),
    "distilbert classifier": (CLASSIFIER, "FlatClassifier", tf.DistilBertConfig(**DISTIL)),
    "mean-pooling classifier": (CLASSIFIER, "FlatClassifier", tf.ModernBertConfig(**MODERN, classifier_pooling="mean")),
    "gpt2 classifier": (CLASSIFIER, "FlatClassifier", tf.GPT2Config(**GPT, **IDS)),
}
EMBEDDERS = {
    f"{name} embedder": (EMBEDDER, "Padded" if name in ("deberta", "openai-gpt") else "Flat", MODELS[name][2])
    for name in ("bert", "modernbert", "qwen3", "deberta", "openai-gpt")
}
ALL = MODELS | EMBEDDERS
SIZES = {"one token": [1], "equal": [6, 6], "one huge": [2, 300, 1, 9, 8], "no labels": [4, 3]}


def stock_model(name):
    kind, _, config = ALL[name]
    torch.manual_seed(0)
    model = random_model(kind, config).eval()
    return model if kind is SEQ2SEQ else roughened(model)  # T5's own attention is far from uniform already


def network_for(name, model, device=CPU):
    chosen = choose_network(model, ALL[name][0], "auto")
    return chosen(copy.deepcopy(model), fused=True).to(device)


def make_batch(kind, lengths, labelled=True):
    random = np.random.default_rng(0)
    tokens = Ragged.of([random.integers(3, 99, length) for length in lengths])
    if kind is CLASSIFIER:
        return Batch(tokens, tokens.starts, random.integers(2, size=len(lengths)))
    rows = np.flatnonzero((tokens.column % 3 == 0) & labelled)
    source = Ragged.of([random.integers(3, 99, length) for length in lengths[::-1]]) if kind is SEQ2SEQ else None
    return Batch(tokens, rows, random.integers(99, size=len(rows)), random.random(len(rows), np.float32), source=source)


def stock_outputs(model, batch):
    inputs = [{"input_ids": ids} for ids in (batch.source or batch.tokens).tolist()]
    if batch.source:
        inputs = [{**each, "decoder_input_ids": ids} for each, ids in zip(inputs, batch.tokens.tolist(), strict=True)]
    return [model(**{key: torch.tensor([each[key]]) for key in each}, output_hidden_states=True) for each in inputs]


def stock_hidden(model, batch):
    key = "decoder_hidden_states" if batch.source else "hidden_states"
    return torch.cat([each[key][-1] for each in stock_outputs(model, batch)], 1)[0, batch.rows]


def stock_logits(model, batch):
    logits = [each.logits for each in stock_outputs(model, batch)]
    return torch.cat(logits) if logits[0].ndim == 2 else torch.cat(logits, 1)[0, batch.rows]


def stock_log_probs(model, batch):
    return stock_logits(model, batch).log_softmax(1)[np.arange(len(batch.rows)), batch.targets]


def stock_loss(model, batch):
    logits = stock_logits(model, batch)
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(batch.targets), reduction="none")
    return losses.sum() if batch.weights is None else losses @ torch.tensor(batch.weights)


def gradient(model, loss):
    parts = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return torch.cat([part.flatten().cpu() for part in parts])


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")  # MobileBERT's own head, at this size
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", MODELS)
def test_loss_and_gradients_are_the_stock_models(name, device):
    (kind, expected_network, _), stock, device = MODELS[name], stock_model(name), torch.device(device)
    network = network_for(name, stock, device)
    assert type(network).__name__ == expected_network
    for size, lengths in SIZES.items():
        batch = make_batch(kind, lengths, labelled=size != "no labels")
        loss, expected = network.cross_entropy(network.load(batch, device))[0], stock_loss(stock, batch)
        assert loss.item() == pytest.approx(expected.item(), rel=1e-5), size
        got, wanted = gradient(network, loss), gradient(stock, expected)
        assert (got - wanted).norm() <= 1e-4 * wanted.norm(), size


@pytest.mark.filterwarnings("ignore:Initializing zero-element tensors")
@pytest.mark.parametrize("name", ALL)
def test_hidden_states_logits_and_log_probabilities_are_the_stock_models(name):
    (kind, expected_network, _), stock = ALL[name], stock_model(name)
    network, batch = network_for(name, stock), make_batch(kind, [2, 30, 1, 9])
    assert type(network).__name__ == expected_network
    outputs = {"hidden": stock_hidden, "logits": stock_logits, "log_probs": stock_log_probs}
    for output in ["hidden"] if kind is EMBEDDER else outputs:
        ours, theirs = getattr(network, output)(network.load(batch, CPU)), outputs[output](stock, batch)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4, msg=output)
        probe = 50 * torch.randn_like(theirs)
        got, wanted = gradient(network, (ours * probe).sum()), gradient(stock, (theirs * probe).sum())
        assert (got - wanted).norm() <= 1e-4 * wanted.norm(), output


@pytest.mark.parametrize("name", ["gpt2", "mistral", "qwen3", "bert", "openai-gpt", "gpt2 classifier"])
def test_common_prefixes_are_computed_once_where_that_changes_nothing(name):
    stock, system, prompt = stock_model(name), [5, 6, 7], [8, 9, 10, 11, 12, 13]
    rows = [[*prompt, 20, 21], [*prompt, 22, 21, 23], prompt[:2], prompt, [30, *prompt[1:]], [30, *prompt[1:]]]
    tokens = Ragged.of([system + each for each in rows])
    labelled = tokens.starts if ALL[name][0] is CLASSIFIER else np.flatnonzero(tokens.column % 4 == 0)
    batch = Batch(tokens, labelled, np.arange(len(labelled)) % 2, shares_prefixes=True)
    network = network_for(name, stock)
    inputs = network.load(batch, CPU)
    if name in ("gpt2", "mistral", "qwen3"):
        assert inputs.arguments["input_ids"].numel() == 11 + 3 + 0 + 4 + 6 + 0
    ours, theirs = network.log_probs(inputs), stock_log_probs(stock, batch)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    probe = torch.randn_like(theirs)
    got, wanted = gradient(network, ours @ probe), gradient(stock, theirs @ probe)
    assert (got - wanted).norm() <= 1e-4 * wanted.norm()


@given(st.lists(st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1)), max_size=5), min_size=1, max_size=6))
def test_tokens_are_shared_only_if_all_before_them_agree(rows):
    tokens, types = (Ragged.of([[pair[side] for pair in row] for row in rows]) for side in (0, 1))
    shared = shared_prefixes(tokens, types.values)
    prefixes = [row[: end + 1] for row in rows for end in range(len(row))]
    assert [prefixes[each] for each in shared.distinct[shared.places]] == prefixes
    assert len(shared.distinct) == len(prefixes) - sum(
        row[: end + 1] == before[: end + 1] for before, row in pairwise(rows) for end in range(len(row))
    )


@pytest.mark.parametrize("output", ["hidden", "logits", "log_probs"])
def test_the_start_up_check_covers_each_output(output, monkeypatch):
    right = getattr(flat.Flat, output)
    monkeypatch.setattr(flat.Flat, output, lambda *given: right(*given) * (1 if torch.is_grad_enabled() else 1.01))
    with pytest.raises(UserError, match=f"`{output}` differs"):
        choose_network(stock_model("bert"), MASKED, True)


def test_a_model_with_one_output_takes_the_fast_path():
    model = random_model(CLASSIFIER, tf.BertConfig(**WIDE, num_labels=1))
    assert choose_network(model, CLASSIFIER, True) is flat.FlatClassifier


@pytest.mark.parametrize("name", ["bert", "modernbert", "gpt2", "llama", "openai-gpt", "t5"])
def test_a_forward_pass_reads_nothing_back_from_the_device(name):
    """A `meta` tensor has no values, so whatever would stall a GPU fails on it."""
    meta = torch.device("meta")
    network = network_for(name, stock_model(name), meta).train()
    batch = make_batch(MODELS[name][0], SIZES["one huge"])
    assert len(network(network.load(batch, meta))) == len(batch.rows)


@pytest.mark.parametrize("name", ["bert", "openai-gpt", "t5", "deberta"])
def test_gradient_checkpointing_repeats_the_dropout(name):
    network, batch = network_for(name, stock_model(name)).train(), make_batch(MODELS[name][0], [5, 9, 2])

    def seeded_gradient(seed):
        torch.manual_seed(seed)
        return gradient(network, network.cross_entropy(network.load(batch, CPU))[0])

    plain, calls = seeded_gradient(1), []
    network.checkpoint_blocks(CPU)
    [each for each in network.blocks[0].modules() if hasattr(each, "weight")][-1].register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    assert torch.equal(seeded_gradient(1), plain)
    assert len(calls) == 2
    assert not torch.equal(seeded_gradient(2), plain)


def test_gradient_checkpointing_repeats_the_draws_of_a_macs_generator(monkeypatch):
    generator, draws = torch.Generator(), []
    monkeypatch.setattr(torch.mps, "get_rng_state", generator.get_state)
    monkeypatch.setattr(torch.mps, "set_rng_state", generator.set_state)
    network, batch = network_for("gpt2", stock_model("gpt2")), make_batch(CAUSAL, [5, 9])
    network.checkpoint_blocks(torch.device("mps"))
    for block in network.blocks:
        block.ln_1.register_forward_hook(lambda *_: draws.append(torch.rand((), generator=generator).item()))
    loss = network.cross_entropy(network.load(batch, CPU))[0]
    after = generator.get_state()
    loss.backward()
    assert draws[0] == draws[3] != draws[1] == draws[2]
    assert generator.get_state().equal(after)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["gpt2", "openai-gpt", "t5"])
def test_the_stock_model_can_be_had_back_for_a_while(name):
    stock, batch = stock_model(name), make_batch(MODELS[name][0], [5, 9])
    network, expected = network_for(name, stock), stock_loss(stock, batch)
    with network.stock() as model:
        torch.testing.assert_close(stock_loss(model, batch), expected)
    torch.testing.assert_close(network.cross_entropy(network.load(batch, CPU))[0], expected)


@pytest.mark.quick
def test_the_check_catches_a_wrong_kernel(monkeypatch, capsys):
    right, model = flat.attend, stock_model("bert")
    monkeypatch.setattr(flat, "attend", lambda q, *others: right(1.02 * q, *others))
    assert choose_network(model, MASKED, "auto") is Padded
    assert "differs from the stock model's" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"train\.fast_path=true"):
        choose_network(model, MASKED, True)


def test_growing_the_embeddings_keeps_a_separate_head():
    model = stock_model("t5 v1.1")
    model.lm_head.weight = torch.nn.Parameter(head := torch.randn_like(model.lm_head.weight))
    grow_embeddings(model, 103)
    assert torch.equal(model.lm_head.weight[:99], head)
    assert model.decoder.embed_tokens.weight is model.encoder.embed_tokens.weight is model.shared.weight
    assert len(model.lm_head.weight) == len(model.shared.weight) == model.config.vocab_size == 103


@pytest.mark.parametrize("name", ["bert", "modernbert", "gpt2", "llama", "openai-gpt"])
def test_the_last_feed_forward_layer_multiplies_only_labelled_rows(name):
    network, batch = network_for(name, stock_model(name)), make_batch(MODELS[name][0], [9, 9])

    def flops(rows):
        with FlopCounterMode(display=False) as counter:
            network(network.load(Batch(batch.tokens, rows, rows), CPU))
        return sum(next(each for key, each in counter.get_flop_counts().items() if key.endswith(last)).values())

    last = next(name for name, each in network.model.base_model.named_modules() if each is network.blocks[-1])
    widest = max(each.numel() for each in network.blocks[-1].parameters())
    assert flops(np.arange(18)) - flops(np.arange(3)) >= 15 * 2 * widest


def test_only_plain_rms_norms_are_fused():
    class Offset(tf.models.llama.modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return super().forward(x) + x

    class Gated(Offset.__base__):
        def forward(self, x, gate=1):
            return super().forward(x) * gate

    norms = torch.nn.ModuleList([Offset.__base__(4), Offset(4), Gated(4), Offset.__base__(4)])
    del norms[-1].weight
    fuse_modules(norms)
    assert [isinstance(each, FusedRMSNorm) for each in norms] == [True, False, False, False]


@pytest.mark.parametrize("name", ["bert", "modernbert", "gpt2", "openai-gpt", "t5"])
def test_padding_a_batch_to_its_bucket_changes_nothing(name):
    network = network_for(name, stock_model(name))
    batch = make_batch(MODELS[name][0], [2, 30, 1, 9, 7])
    plain = network.cross_entropy(network.load(batch, CPU))[0]
    wanted = gradient(network, plain)
    network.prepare_for_graphs()
    padded = network.cross_entropy(network.load(batch, CPU))[0]
    torch.testing.assert_close(padded, plain)
    assert (gradient(network, padded) - wanted).norm() <= 1e-5 * wanted.norm()


@given(st.lists(st.tuples(st.integers(1, 70), st.integers(1, 70)), min_size=1, max_size=40))
def test_a_batch_in_buckets_has_one_of_a_few_sizes_and_keeps_its_sequences(pairs):
    source, target = (Ragged.of([np.arange(1, 1 + each) for each in side]) for side in zip(*pairs, strict=True))
    batch = Batch.of_pairs(source, target, 0)
    padded, sizes = in_buckets(batch), {factor * 2**power for factor in (1, 3) for power in range(14)}
    assert bucketed_tokens(batch, padded=True) >= bucketed_tokens(batch, padded=False) == padded.token_count
    assert len(padded.tokens.lengths) == len(padded.source.lengths) in sizes
    for before, after in [(batch.tokens, padded.tokens), (batch.source, padded.source)]:
        assert len(after.values) in sizes
        assert after.tolist()[: len(pairs)] == before.tolist()
        assert 0 < after.lengths.min() <= after.lengths.max() == before.lengths.max()

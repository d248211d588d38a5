"""Muon against its definition, one matrix at a time."""

import copy

import pytest
import torch
import transformers as tf
from support import load, mean_loss, preview, roughened, train

from accel_train.models.structure import fused_projections
from accel_train.optim.muon import orthogonalise

SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
EXPERTS = {**SMALL, "num_key_value_heads": 2, "intermediate_size": 24, "num_local_experts": 4, "head_dim": 8}


def newton_schulz(matrix):
    """In fp64, on the singular values themselves."""
    left, values, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return (left * values @ right).float()


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(3, 8, 20), (3, 20, 8), (2, 3, 8, 8)])
def test_each_matrix_of_a_stack_is_orthogonalised_alone(shape):
    stack = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    stack[0] *= 1e-9
    expected = torch.stack(list(map(newton_schulz, stack.flatten(0, -3)))).view(shape)
    torch.testing.assert_close(orthogonalise(stack), expected, rtol=0, atol=2e-5)
    assert not orthogonalise(0 * stack).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_a_run_takes_muon_s_step_for_hidden_matrices_and_adamw_s_for_the_rest(job, name):
    own = {"lr": 0.01, "weight_decay": 0.1, "eps": 1e-5, "embedding_lr_scale": 4, "head_lr_scale": 0.5, "name": "muon"}
    own["momentum_warmup"] = 3
    settings = job(name) | {f"optimizer.{key}": value for key, value in own.items()}
    model, examples = load(settings["model.name"]), preview(settings)
    start, named = copy.deepcopy(model.state_dict()), dict(model.named_parameters())
    hidden = {key: each for key, each in named.items() if each.ndim == 2 and (".h." in key or ".layers." in key)}
    groups = [
        {"params": [each], "lr": 0.01, "weight_decay": 0}
        if each.ndim == 1
        else {"params": [each], "lr": 0.005, "weight_decay": 0.1}
        if each is model.lm_head.weight
        else {"params": [each], "lr": 0.04, "weight_decay": 0.025}
        for key, each in named.items()
        if key not in hidden
    ]
    adam, momenta = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5), dict.fromkeys(hidden, 0)
    for step, momentum in enumerate([0.85, 0.9, 0.95]):
        model.zero_grad()
        mean_loss(model, examples[7 * step : 7 * step + 7]).backward()
        adam.step()
        for key, matrix in hidden.items():
            momenta[key] = momentum * momenta[key] + (1 - momentum) * matrix.grad
            parts = ((1 - momentum) * matrix.grad + momentum * momenta[key]).chunk(3 if "c_attn" in key else 1, 1)
            update = torch.cat([0.2 * max(each.shape) ** 0.5 * newton_schulz(each) for each in parts], 1)
            matrix.detach().mul_(1 - 0.01 * 0.1).sub_(0.01 * update)
    got = load(train("run", settings).model).state_dict()
    for key, wanted in model.state_dict().items():
        assert (got[key] - wanted).norm() <= 2e-3 * (wanted - start[key]).norm(), key


@pytest.mark.parametrize(
    ("config", "parts"),
    [
        (tf.LlamaConfig(**SMALL, intermediate_size=64), []),
        (tf.GPT2Config(**SMALL, **IDS), [3]),
        (tf.OpenAIGPTConfig(**SMALL), [3]),
        (tf.GPTNeoXConfig(**SMALL, intermediate_size=64), [3]),
        (tf.BloomConfig(**SMALL), [3]),
        (tf.FalconConfig(**SMALL), [3]),
        (tf.FalconConfig(**SMALL, new_decoder_architecture=True, num_kv_heads=2), [3]),
        (tf.Phi3Config(**SMALL, **IDS, num_key_value_heads=2, intermediate_size=24), [3, 2]),
        (tf.ModernBertConfig(**SMALL, **IDS, cls_token_id=1, sep_token_id=2, intermediate_size=24), [3, 2]),
        (tf.MixtralConfig(**EXPERTS), [2]),
        (tf.GptOssConfig(**EXPERTS), [2]),
    ],
    ids=lambda each: getattr(each, "model_type", ""),
)
def test_fused_projections_are_found_and_parted_where_the_model_parts_them(config, parts):
    """Without queries the keys get no gradient, and without a gate its input gets none."""
    torch.manual_seed(0)
    model = roughened(tf.AutoModel.from_config(config)).eval()
    splits = fused_projections(model)
    assert [len(split.sizes) for split in splits.values()] == parts
    for name, split in splits.items():
        trial = copy.deepcopy(model)
        fused = trial.get_parameter(name)
        for key, bias in trial.named_parameters():
            if key.endswith("bias"):
                bias.detach().zero_()
        first, *others = split.parts(fused.detach())
        fused.detach().copy_(split.join([0 * first, *others]))
        trial(torch.arange(3, 20)[None]).last_hidden_state.sin().sum().backward()
        first, second, *values = split.parts(fused.grad)
        assert not second.any(), name
        assert all(each.norm(dim=-3 - split.dim).flatten()[:8].any() for each in (first, *values)), name

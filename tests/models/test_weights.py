"""A model is a spec and a stream of tensors."""

import pickle
import shutil

import psutil
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from support import cli, load, refusal, train, words

from accel_train.config.resolving import resolve
from accel_train.distributed.backend import Backend
from accel_train.errors import RunError
from accel_train.models import pretrained, scratch
from accel_train.models.kinds import ModelKind, Role
from accel_train.models.structure import parameter_roles
from accel_train.models.weights import assign, open_weights
from accel_train.plan.model import new_spec


def opened(given, **options):
    settings = resolve(words(given)).settings
    return open_weights(new_spec(settings, None), settings, **options)


def lie_in(place, tensors):
    """Tells whether they are all mapped from files with this in their paths."""
    maps = [each.addr for each in psutil.Process().memory_maps(grouped=False) if place in each.path]
    spans = [range(*(int(each, 16) for each in span.split("-"))) for span in maps]
    return all(any(tensor.data_ptr() in span for span in spans) for tensor in tensors)


def saved_as(source, folder, *dtypes):
    model = load(source)
    for dtype in dtypes:
        model.to(dtype)
    model.save_pretrained(shutil.copytree(source, folder))
    return folder


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "mixtral", "flan", "bart", "summaries", "deberta"])
def test_a_spec_and_its_stream_make_the_model_that_transformers_loads(job, name):
    spec, weights = opened(job(name))
    spec = pickle.loads(pickle.dumps(spec))  # as another rank gets it
    blank, stock = spec.build(), load(job(name)["model.name"])
    assert all(each.is_meta for each in blank.parameters())
    model = assign(blank, weights, torch.device("cpu"))
    for tensors in ("named_parameters", "named_buffers"):  # a tied one is listed once
        torch.testing.assert_close(dict(getattr(model, tensors)()), dict(getattr(stock, tensors)()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("name", "base", "own"),
    [
        ("labels", "bert", {}),
        ("labels", "llama", {"model.lora.rank": 2}),
        ("gpt2", "gpt2", {"model.lora.rank": 2, "task.bos_token": "<|start|>"}),
        ("llama", "llama", {"model.config.num_hidden_layers": 3, "model.strict": False}),
        ("bart", "bart", {}),
        ("flan", "flan", {}),
        ("mixtral", "mixtral", {}),
    ],
)
def test_a_base_in_half_precision_starts_a_run_as_its_values_in_fp32_do(job, tiny, name, base, own, dtype):
    starts = []
    for folder in (saved_as(tiny(base), "half", dtype), saved_as(tiny(base), "full", dtype, torch.float32)):
        spec, weights = opened(job(name) | own | {"model.name": folder})
        assert spec.config.dtype == torch.float32
        model = assign(spec.build(), weights, torch.device("cpu"))
        starts.append((model.state_dict() | dict(model.named_buffers()), spec.base and spec.base.digest))
    torch.testing.assert_close(starts[0][0], starts[1][0], rtol=0, atol=0)
    assert starts[0][1] == starts[1][1]


def test_a_checkpoint_of_mixed_types_is_not_rounded(job, tiny):
    weights = load_file(path := saved_as(tiny("llama"), "mixed", torch.bfloat16) + "/model.safetensors")
    weights[name := "model.layers.1.input_layernorm.weight"] = torch.linspace(1, 1.001, 32)
    save_file(weights, path, {"format": "pt"})
    assert dict(opened(job("llama") | {"model.name": "mixed"})[1])[name].equal(weights[name])


@pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's memory maps")
def test_the_blocks_of_a_base_stay_in_its_file_until_they_are_read(job, tiny):
    _, weights = opened(job("llama") | {"model.name": saved_as(tiny("llama"), "half", torch.bfloat16)})
    blocks = [tensor for name, tensor in weights if ".layers." in name]
    assert len(blocks) == 18
    assert lie_in("half/model", blocks)


def pickled_in_bf16(source):
    shutil.copytree(source, "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(load(source).bfloat16().state_dict(), "pickled/pytorch_model.bin")
    return "pickled"


def in_several_files(source):
    shutil.copytree(source, "files", ignore=shutil.ignore_patterns("*.safetensors"))
    load(source).bfloat16().save_pretrained("files", max_shard_size="30KB")
    return "files"


@pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's memory maps")
@pytest.mark.parametrize(
    ("name", "base", "stored", "own"),
    [
        *((each, each, str, {"model.pretrained": False}) for each in ("roberta", "gpt2", "mixtral", "flan", "bart")),
        ("llama", "llama", str, {"model.pretrained": False, "model.init": "fan_in"}),
        ("gpt2", "gpt2", pickled_in_bf16, {"model.lora.rank": 2, "task.bos_token": "<|start|>"}),
        ("labels", "bert", pickled_in_bf16, {}),
        ("mixtral", "mixtral", in_several_files, {}),
        ("llama", "llama", in_several_files, {"model.config.num_hidden_layers": 3, "model.strict": False}),
    ],
)
def test_weights_that_are_drawn_or_converted_wait_on_disk_and_are_the_same(
    job, tiny, tmp_path, monkeypatch, name, base, stored, own
):
    monkeypatch.setattr(scratch, "_SMALL", 1)
    given = job(name) | own | {"model.name": stored(tiny(base)), "data.cache_dir": "cache"}
    (spec, weights), (plain_spec, plain) = opened(given, on_disk=True), opened(given)
    weights = dict(weights)
    torch.testing.assert_close(weights, dict(plain), rtol=0, atol=0)
    assert (spec.ties, spec.base) == (plain_spec.ties, plain_spec.base)
    matrices = [each for name, each in weights.items() if each.squeeze().ndim > 1 and ".default" not in name]
    assert len(matrices) > 8
    assert lie_in(str(tmp_path.resolve()), matrices)
    assert not any(each.is_file() for each in (tmp_path / "cache").iterdir())


def test_a_folder_that_cannot_take_the_weights_is_named(tmp_path):
    (tmp_path / "file").touch()
    with (
        pytest.raises(RunError, match=r"file/cache.*data\.cache_dir"),
        scratch.parameters_on_disk(tmp_path / "file/cache"),
    ):
        torch.nn.Linear(256, 256)


def test_prepare_checks_the_weights_and_loads_none(job, monkeypatch):
    models, from_pretrained = [], pretrained._from_pretrained
    monkeypatch.setattr(
        pretrained,
        "_from_pretrained",
        lambda *given, **more: models.append(from_pretrained(*given, **more)) or models[-1],
    )
    cli("prepare", **job("llama"))
    [(model, _)] = models
    assert all(each.is_meta for each in model.parameters())
    assert "has no weights for" in refusal("prepare", **job("llama") | {"model.config.num_hidden_layers": 3})


def test_a_stream_that_lacks_a_tensor_leaves_no_blank_weights(job, monkeypatch):
    whole = Backend.load
    monkeypatch.setattr(Backend, "load", lambda backend, tensors: whole(backend, list(tensors)[:-1]))
    with pytest.raises(RuntimeError, match=r"No weights were given for lm_head\.weight"):
        train("run", job("llama"))


SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}


@pytest.mark.parametrize(
    ("kind", "config", "embeddings", "heads"),
    [
        (ModelKind.CAUSAL, tf.LlamaConfig(**SMALL), ["embed_tokens"], ["lm_head"]),
        (ModelKind.CAUSAL, tf.MixtralConfig(**SMALL), ["embed_tokens"], ["lm_head"]),
        (ModelKind.CAUSAL, tf.GPT2Config(n_layer=1), ["wte", "wpe"], []),
        (ModelKind.SEQ2SEQ, tf.T5Config(num_layers=1), ["shared", *["relative_attention_bias"] * 2], []),
        (
            ModelKind.CLASSIFIER,
            tf.DistilBertConfig(n_layers=1),
            ["word_embeddings", "position_embeddings"],
            ["classifier"],
        ),
    ],
    ids=lambda each: getattr(each, "model_type", ""),
)
def test_each_parameter_has_its_role(kind, config, embeddings, heads):
    with torch.device("meta"):
        model = getattr(tf, kind.auto_class).from_config(config)
    roles = parameter_roles(model, kind)
    layers = {role: [name.split(".")[-2] for name in roles if roles[name] is role] for role in Role}
    assert (layers[Role.EMBEDDING], layers[Role.HEAD]) == (embeddings, heads)
    assert all((roles[name] is Role.VECTOR) == (each.ndim == 1) for name, each in model.named_parameters())

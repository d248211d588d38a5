"""A checkpoint is loaded as the model that it is, or refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from support import cli, load, mean_loss, preview, refusal, roughened, train

import accel_train

ONE_STEP = {"train.steps": 1, "optimizer.lr": 0}
WIDE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 64}


def changed(settings, weights=dict, **fields):
    """The same settings, on a copy of their model with other weights or config fields."""
    shutil.copytree(settings["model.name"], "base")
    save_file(weights(load_file("base/model.safetensors")), "base/model.safetensors", {"format": "pt"})
    config = Path("base/config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | fields))
    return settings | ONE_STEP | {"model.name": "base"}


def without(part):
    return lambda weights: {name: each for name, each in weights.items() if part not in name}


def adding(name):
    return lambda weights: weights | {name: torch.ones(2)}


def assert_same_weights(run, folder):
    torch.testing.assert_close(run.weights(), load_file(Path(folder, "model.safetensors")), rtol=0, atol=0)


@pytest.mark.parametrize(("old", "new"), [("", "module._orig_mod."), (".mlp.", "._orig_mod.mlp.")])
def test_the_names_that_wrappers_give_are_undone(job, old, new):
    settings = changed(job("llama"), lambda weights: {name.replace(old, new, 1): weights[name] for name in weights})
    assert_same_weights(train("run", settings), job("llama")["model.name"])


@pytest.mark.parametrize(
    ("name", "weights", "own", "clue"),
    [
        ("llama", without("layers.1.mlp.up"), {}, "no weights for model.layers.1.mlp.up_proj"),
        ("llama", without("layers.1.mlp.up"), {"model.lora.rank": 2}, "no weights for model.layers.1.mlp.up_proj"),
        ("llama", without("lm_head"), {}, "model.config.tie_word_embeddings=true"),
        ("llama", adding("model.layers.0.self_attn.q_proj.bias"), {}, "no place for (model.layers.0.self_attn.q_proj)"),
        ("llama", adding("lm_head.bias"), {}, "no place for (lm_head)"),
        ("llama", dict, {"model.config.num_hidden_layers": 3}, "no weights for model.layers.2"),
        ("llama", dict, {"model.config.num_hidden_layers": 1}, "no place for (model.layers.1"),
        ("llama", lambda weights: {f"net.{name}": weights[name] for name in weights}, {}, "no weights for lm_head"),
        ("t5", without("decoder.final_layer_norm"), {}, "no weights for decoder.final_layer_norm"),
        ("labels", without("embeddings.LayerNorm"), {}, "no weights for bert.embeddings.LayerNorm"),
        ("bert", dict, {"model.config.num_attention_heads": 2}, "were trained as 4"),
    ],
)
def test_a_body_that_does_not_fit_is_refused(job, name, weights, own, clue):
    assert clue in refusal("train", **changed(job(name), weights) | own)


def test_layers_can_be_cut_on_purpose(job):
    settings = job("llama") | ONE_STEP | {"model.config.num_hidden_layers": 1, "model.strict": False}
    run = train("run", settings)
    assert "left out, as the model has no place for them: model.layers.1" in run.messages
    kept = without("layers.1")(load(settings["model.name"]).state_dict())
    torch.testing.assert_close(run.weights(), kept, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "kind", "weights"),
    [
        ("labels", "bert", dict),
        ("bert", "classifier", dict),
        ("bert", "bert", adding("cls.seq_relationship.bias")),
        ("gpt2", "gpt2", adding("transformer.h.0.attn.masked_bias")),
    ],
)
def test_heads_poolers_and_old_constants_come_and_go_without_a_warning(job, tiny, name, kind, weights):
    run = train("run", changed(job(name) | {"model.name": tiny(kind)}, weights))
    assert run.facts["status"] == "finished"
    assert "Transformers says" not in run.messages
    assert "left out" not in run.messages


def test_weights_that_the_checkpoint_s_own_class_has_no_use_for_are_named(job):
    assert "no place for them: v_head" in train("run", changed(job("llama"), adding("v_head.weight"))).messages


@pytest.mark.parametrize("own", [{}, {"model.lora.rank": 2}])
def test_a_decoder_with_an_output_layer_of_its_own_is_not_saved_as_tied(job, own):
    run = train("run", changed(job("llama"), tie_word_embeddings=True) | own)
    assert_same_weights(run, "base")
    assert json.loads((run.model / "config.json").read_text())["tie_word_embeddings"] is False


def test_an_adapter_is_no_model(job):
    settings = changed(job("llama"))
    Path("base/adapter_config.json").write_text('{"base_model_name_or_path": "its/base"}')
    assert "PEFT adapter of its/base" in refusal("train", **settings)


@pytest.mark.parametrize("method", ["gptq", "homemade"])
def test_a_quantization_that_cannot_be_undone_is_refused(job, method):
    settings = changed(job("llama"), quantization_config={"quant_method": method, "bits": 4})
    assert f"the method {method}" in refusal("train", **settings)
    scratch = train("run", settings | {"model.pretrained": False})
    assert "quantization_config" not in (scratch.model / "config.json").read_text()


@pytest.mark.parametrize("own", [{}, {"model.lora.rank": 2}])
def test_fp8_is_undone_and_forgotten(job, own):
    plain = load_file(job("llama")["model.name"] / "model.safetensors")
    stored = {name: (4 * each).to(torch.float8_e4m3fn) for name, each in plain.items() if "_proj" in name}
    scales = {f"{name}_scale_inv": torch.full([size // 16 for size in stored[name].shape], 0.25) for name in stored}
    quantization = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    settings = changed(job("llama"), lambda weights: weights | stored | scales, quantization_config=quantization)
    train("run", settings | own | {"train.steps": 2, "train.stop_after": 1})
    run = train("run", settings | own | {"train.steps": 2})
    wanted = plain | {name: each.float() / 4 for name, each in stored.items()}
    torch.testing.assert_close(run.weights(), wanted, rtol=0, atol=0)
    assert not [path for path in run.folder.rglob("config.json") if "quantization" in path.read_text()]


def test_every_end_token_is_kept(job):
    settings = changed(job("llama"))
    tf.GenerationConfig(eos_token_id=[7, 0]).save_pretrained("base")
    assert load(train("run", settings).model).config.eos_token_id == [0, 7]


def test_a_warning_about_the_model_is_heard_once_from_every_entrance(job, capsys):
    settings, warning = changed(job("llama"), bos_token_id=5000), "Transformers says: Model config: bos_token_id"
    assert train("run", settings).messages.count(warning) == 1
    assert cli("preview", **settings).stderr.count(warning) == 1
    assert cli("generate", "run", "--prompt", "A", "generation.max_new_tokens=1").stderr.count(warning) == 1
    handlers = list(tf.logging.get_logger().handlers)
    accel_train.train(settings.pop("recipe"), settings | {"output_dir": "again"})
    assert capsys.readouterr().err.count(warning) == 1
    assert tf.logging.get_logger().handlers == handlers


@pytest.mark.parametrize("name", ["flan", "summaries", "bart", "deberta"])
def test_an_ordinary_run_hears_nothing_from_transformers(job, name):
    assert "Transformers says" not in train("run", job(name) | ONE_STEP).messages


def multimodal(family):
    text = {**WIDE, "num_key_value_heads": 2, "head_dim": 8, "vocab_size": 600}
    vision = {**WIDE, "num_hidden_layers": 1, "image_size": 28, "patch_size": 14}
    if family == "gemma3":
        config = tf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    elif family == "llava":
        config = tf.LlavaConfig(text_config=text, vision_config=vision)
    else:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        text |= {"bos_token_id": 0, "eos_token_id": 0}
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
        config = tf.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    return roughened(tf.AutoModelForImageTextToText.from_config(config)).eval()


@pytest.mark.parametrize("family", ["gemma3", "llava", "qwen2_5_vl", "qwen3_vl"])
def test_the_text_model_of_a_multimodal_checkpoint_trains(job, family):
    whole = multimodal(family)
    whole.save_pretrained("both")
    tf.AutoTokenizer.from_pretrained(job("llama")["model.name"]).save_pretrained("both")
    settings = job("llama") | ONE_STEP | {"model.name": "both"}
    run, examples = train("run", settings), preview(settings, 7)
    wanted = mean_loss(whole, examples).item()
    assert run.facts["fast_path"]
    assert run.values("train/loss") == [pytest.approx(wanted, rel=1e-5)]
    assert mean_loss(load(run.model), examples).item() == pytest.approx(wanted, rel=1e-5)

"""The expected fields are those that Transformers 4.57 reads. It cannot be installed beside version 5."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from support import contents, load

from accel_train.files import read_json
from accel_train.models.compatibility import make_compatible

LINEAR = {"rope_type": "linear", "factor": 4.0}
FACTORS = {"short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
ALTERNATING = {"num_hidden_layers": 4, "layer_types": ["full_attention", "sliding_attention"] * 2}


def rope(base, **more):
    return {"rope_type": "default", "rope_theta": base, **more}


def by_layer(full, local):
    return {"rope_parameters": {"full_attention": full, "sliding_attention": local}}


@pytest.fixture
def folder(tiny):
    return shutil.copytree(tiny("llama"), Path("model"), ignore=shutil.ignore_patterns("*.safetensors"))


@pytest.mark.parametrize(
    ("kind", "fields", "old"),
    [
        ("llama", {"rope_parameters": rope(5e5), "dtype": "float32"}, {"rope_theta": 5e5, "torch_dtype": "float32"}),
        ("qwen2", {"rope_parameters": rope(1e6, **LINEAR)}, {"rope_theta": 1e6, "rope_scaling": LINEAR}),
        ("phi", {"rope_parameters": rope(99.0, partial_rotary_factor=0.25)}, {"partial_rotary_factor": 0.25}),
        (
            "phi3",
            {"rope_parameters": rope(99.0, rope_type="longrope", type="longrope", **FACTORS)},
            {"rope_scaling": {"type": "longrope", **FACTORS}},
        ),
        (
            "gpt_neox",
            {"rope_parameters": rope(99.0, partial_rotary_factor=0.5)},
            {"rotary_emb_base": 99.0, "rotary_pct": 0.5},
        ),
        (
            "gemma3_text",
            by_layer(rope(99.0, **LINEAR), rope(7.0)),
            {"rope_theta": 99.0, "rope_local_base_freq": 7.0, "rope_scaling": LINEAR, "sliding_window_pattern": 6},
        ),
        (
            "modernbert",
            by_layer(rope(99.0), rope(7.0)) | ALTERNATING,
            {"global_rope_theta": 99.0, "local_rope_theta": 7.0, "global_attn_every_n_layers": 2},
        ),
        ("qwen3_moe", {"num_experts": 4}, {"num_experts": 4}),
        ("t5", {"tie_word_embeddings": False}, {"tie_word_embeddings": False}),
        ("t5", {}, {"tie_word_embeddings": True}),
        ("mt5", {}, {"tie_word_embeddings": False}),
    ],
)
def test_a_config_has_its_old_names_and_means_the_same_under_the_new(folder, kind, fields, old):
    tf.AutoConfig.for_model(kind, **fields).save_pretrained(folder)
    before = tf.AutoConfig.from_pretrained(folder).to_dict()
    before.pop("partial_rotary_factor", None)  # an idle default in Transformers 5.17, which reads `rope_parameters`
    make_compatible(folder)
    saved, after = read_json(folder / "config.json"), tf.AutoConfig.from_pretrained(folder).to_dict()
    assert {key: saved.get(key) for key in old} == old
    assert {key: after[key] for key in before} == before


def test_the_text_model_inside_another_has_them_too(folder):
    tf.Gemma3Config(text_config=by_layer(rope(99.0), rope(7.0))).save_pretrained(folder)
    make_compatible(folder)
    assert read_json(folder / "config.json")["text_config"]["rope_local_base_freq"] == 7.0


def test_a_scaling_that_was_edited_in_is_kept(folder):
    tf.LlamaConfig(rope_parameters=rope(99.0, **LINEAR)).save_pretrained(folder)
    edited = read_json(folder / "config.json") | {"rope_scaling": LINEAR | {"factor": 8.0}}
    (folder / "config.json").write_text(json.dumps(edited))
    make_compatible(folder)
    assert tf.AutoConfig.from_pretrained(folder).rope_parameters == rope(99.0, **LINEAR | {"factor": 8.0})


def test_a_trained_flan_t5_says_that_its_head_is_its_own(trained):
    model = trained("flan").model
    assert read_json(model / "config.json")["tie_word_embeddings"] is False
    assert torch.equal(load(model).lm_head.weight, load_file(model / "model.safetensors")["lm_head.weight"])


def compatible(tokenizer):
    """Saves it, and returns its config, once it is known that Transformers 5 reads it as before."""
    tokenizer.save_pretrained("saved")
    before = tf.AutoTokenizer.from_pretrained("saved")
    make_compatible(Path("saved"))
    after, files = tf.AutoTokenizer.from_pretrained("saved"), contents("saved")
    assert after.backend_tokenizer.to_str() == before.backend_tokenizer.to_str()
    assert (after.special_tokens_map, after.all_special_ids) == (before.special_tokens_map, before.all_special_ids)
    make_compatible(Path("saved"))
    assert contents("saved") == files
    return read_json(Path("saved/tokenizer_config.json"))


def test_a_tokenizer_has_a_class_and_special_tokens_that_version_4_knows(folder):
    tokenizer = tf.TokenizersBackend(tokenizer_file=str(folder / "tokenizer.json"), chat_template="{{ messages }}")
    size = len(tokenizer)
    tokenizer.add_special_tokens({"extra_special_tokens": ["<turn>"]})
    config = compatible(tokenizer)
    assert (config["tokenizer_class"], config["chat_template"]) == ("PreTrainedTokenizerFast", "{{ messages }}")
    assert (config["additional_special_tokens"], config.get("extra_special_tokens")) == (["<turn>"], None)
    assert config["added_tokens_decoder"][str(size)]["special"]
    assert read_json(Path("saved/added_tokens.json")) == {"<turn>": size}


def test_a_token_with_a_role_of_the_model_s_own_keeps_it(folder):
    roles = {"image_token": "<image>"}
    tokenizer = tf.TokenizersBackend(tokenizer_file=str(folder / "tokenizer.json"), extra_special_tokens=roles)
    assert compatible(tokenizer)["extra_special_tokens"] == roles


@pytest.mark.parametrize(("bos", "eos"), [(True, False), (False, False), (False, True)])
def test_llama_s_flags_say_what_its_post_processor_does(sample, bos, eos):
    template = tf.LlamaTokenizer(add_bos_token=bos, add_eos_token=eos, add_prefix_space=True)
    config = compatible(template.train_new_from_iterator([sample("prose.txt", 20)], 400, show_progress=False))
    assert (config["add_bos_token"], config["add_eos_token"], config["add_prefix_space"]) == (bos, eos, None)

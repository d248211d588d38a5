"""A model that is written or merged from a stream is the one that the libraries make of a whole model."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers as tf
from safetensors.torch import load_file
from support import load, roughened, train, words

from accel_train.config.resolving import resolve
from accel_train.models import writing
from accel_train.models.lora import merged
from accel_train.models.merging import adapted, merged_weights
from accel_train.models.structure import saved_tensors
from accel_train.models.weights import open_weights
from accel_train.models.writing import write_weights
from accel_train.plan.model import new_spec

SMALL = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
EXPERTS = SMALL | {"num_key_value_heads": 2, "num_experts_per_tok": 2}


def saved(folder):
    return {path.name: load_file(path) for path in Path(folder).glob("*.safetensors")}


@pytest.mark.parametrize(
    ("auto_class", "model_type", "options"),
    [
        (tf.AutoModelForMaskedLM, "bert", SMALL),
        (tf.AutoModelForMaskedLM, "albert", SMALL),
        (tf.AutoModelForCausalLM, "gpt_neox", SMALL),
        (tf.AutoModelForCausalLM, "llama", SMALL | {"tie_word_embeddings": True}),
        (tf.AutoModelForCausalLM, "mixtral", EXPERTS),
        (tf.AutoModelForCausalLM, "qwen3_moe", EXPERTS | {"num_experts": 3, "moe_intermediate_size": 4}),
        (tf.AutoModelForSeq2SeqLM, "t5", SMALL | {"d_ff": 8, "num_decoder_layers": 1}),
        (
            tf.AutoModelForSeq2SeqLM,
            "marian",
            SMALL | {"decoder_layers": 1, "decoder_vocab_size": 50, "pad_token_id": 0},
        ),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_the_files_hold_what_transformers_saves(tmp_path, auto_class, model_type, options):
    config = tf.AutoConfig.for_model(model_type, **options)
    model = roughened(auto_class.from_config(config))
    model.save_pretrained("stock")
    with torch.device("meta"):
        blank = auto_class.from_config(config)
    write_weights(tmp_path, blank, reversed(list(saved_tensors(model))))
    torch.testing.assert_close(saved(tmp_path), saved("stock"), rtol=0, atol=0)


def test_a_large_model_is_split_into_files_that_transformers_opens(job, monkeypatch):
    monkeypatch.setattr(writing, "_FILE_SIZE", "100KB")
    run = train("run", job("mixtral") | {"train.steps": 1})
    index = json.loads((run.model / "model.safetensors.index.json").read_text())
    assert len(files := saved(run.model)) > 2
    assert index["weight_map"] == {name: file for file, tensors in files.items() for name in tensors}
    last = load(run.folder / "checkpoints/step-000001")
    torch.testing.assert_close(load(run.model).state_dict(), last.state_dict(), rtol=0, atol=0)


def test_a_stream_that_lacks_a_tensor_leaves_no_blank_in_the_file(tiny, tmp_path):
    tensors = dict(saved_tensors(model := load(tiny("llama"))))
    del tensors["model.layers.1.mlp.up_proj.weight"]
    with pytest.raises(RuntimeError, match=r"No weights were given for .*layers\.1\.mlp\.up_proj"):
        write_weights(tmp_path, model.to("meta"), tensors.items())


@pytest.mark.parametrize(
    ("name", "base", "added"),
    [
        ("gpt2", "gpt2", [3]),
        ("llama", "llama", [3]),
        ("flan", "flan", [3]),
        ("bart", "bart", [3]),
        ("labels", "bert", []),
    ],
)
def test_merging_a_matrix_at_a_time_gives_what_peft_merges(job, tiny, name, base, added):
    settings = resolve(words(job(name) | {"model.name": tiny(base), "model.lora.rank": 2})).settings
    spec = new_spec(settings, None)
    spec = replace(spec, base=spec.base.model_copy(update={"added_tokens": added}), tokens=None)
    spec, stream = open_weights(spec, settings)
    trained = {name for name, each in spec.build().named_parameters() if each.requires_grad}
    tensors = {name: torch.randn_like(each) if name in trained else each.clone() for name, each in stream}
    got = dict(merged_weights(spec, tensors))
    torch.testing.assert_close(got, dict(saved_tensors(merged(adapted(spec, tensors)))), rtol=0, atol=0)

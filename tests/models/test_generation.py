"""What a saved model keeps of its base: the generation config and the tokenizer's files."""

import json
import shutil
from pathlib import Path

import pytest
from support import cli, train, words

from accel_train.config.resolving import resolve
from accel_train.files import read_json

SAMPLING = {"do_sample": True, "temperature": 0.6, "min_p": 0.1, "repetition_penalty": 1.1}
BEAMS = {"num_beams": 4, "early_stopping": True, "max_length": 142}


def saved_options(base, recipe, typed=None, *, is_encoder_decoder=False):
    given = words({f"generation.{key}": value for key, value in (typed or {}).items()})
    generation = resolve([f"recipe={recipe}", "data.train=text.txt", *given]).settings.generation
    options = generation.laid_over(base, is_encoder_decoder=is_encoder_decoder)
    assert generation.laid_over(options, is_encoder_decoder=is_encoder_decoder) == options  # as on resuming
    return options


@pytest.mark.parametrize(
    ("base", "recipe", "typed", "expected"),
    [
        (SAMPLING, "sft", {}, SAMPLING),
        (SAMPLING, "sft", {"temperature": 0.2}, SAMPLING | {"temperature": 0.2}),
        (SAMPLING, "sft", {"max_new_tokens": 256}, SAMPLING | {"max_new_tokens": 256}),
        (SAMPLING, "sft", {"do_sample": False, "repetition_penalty": 1}, {"do_sample": False, "repetition_penalty": 1}),
        (SAMPLING, "sft", {"num_beams": 2}, {"do_sample": False, "num_beams": 2, "repetition_penalty": 1.1}),
        (BEAMS, "causal_lm", {}, BEAMS),
        (BEAMS, "causal_lm", {"top_k": 5, "max_new_tokens": 9}, {"do_sample": True, "top_k": 5, "max_new_tokens": 9}),
        ({"max_new_tokens": 2048}, "sft", {}, {"max_new_tokens": 2048}),
        ({}, "causal_lm", {}, {"do_sample": True}),
        ({}, "gpt_summarization", {}, {"num_beams": 3}),
    ],
)
def test_the_base_s_options_are_kept_unless_typed(base, recipe, typed, expected):
    assert saved_options(base, recipe, typed) == expected


def test_an_encoder_decoder_has_a_limit_that_is_no_cap_to_a_server():
    assert saved_options({}, "seq2seq", is_encoder_decoder=True) == {"max_length": 65}
    assert saved_options(BEAMS, "seq2seq", is_encoder_decoder=True) == BEAMS


def test_one_s_own_recipe_counts_as_typed_and_a_printed_one_only_where_it_was_changed():
    Path("own.yaml").write_text("extends: sft\ngeneration: {repetition_penalty: 1}\n")
    assert saved_options(SAMPLING, "own.yaml") == SAMPLING | {"repetition_penalty": 1}
    printed = cli("config", "recipe=sft", "data.train=chats.jsonl").stdout
    Path("printed.yaml").write_text(printed.replace("top_p: 1.0", "top_p: 0.5"))
    assert saved_options(SAMPLING, "printed.yaml") == SAMPLING | {"top_p": 0.5}


@pytest.fixture
def base(tiny):
    """Its temperature has no `do_sample`, as in many models on the Hub, and Transformers would not save that."""
    folder = shutil.copytree(tiny("llama"), Path("base").resolve())
    options = {"temperature": 0.6, "repetition_penalty": 1.1, "eos_token_id": [0, 7]}
    (folder / "generation_config.json").write_text(json.dumps(options))
    (folder / "tokenizer.model").write_bytes(b"pieces")
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("rank", [None, 2])
def test_what_was_kept_and_typed_lasts_through_a_resume_and_an_export(job, base, rank):
    own = {"model.name": base, "generation.repetition_penalty": 1, "checkpoint.every": 1, "checkpoint.keep": 1}
    train("run", job("llama") | own | {"train.stop_after": 1} | ({"model.lora.rank": rank} if rank else {}))
    if not rank:  # only LoRA reads its base again
        shutil.rmtree(base)
    run = train("run", {"recipe": "run/config.yaml", "train.stop_after": None})
    cli("export", "run", "out", "--checkpoint", "last")
    for folder in (run.model, Path("out"), *([run.folder / "adapter"] if rank else [])):
        saved = read_json(folder / "generation_config.json")
        assert (saved["temperature"], saved["repetition_penalty"], saved["eos_token_id"]) == (0.6, 1, [0, 7])
        assert not saved.keys() & {"max_new_tokens", "do_sample"}
        assert (folder / "tokenizer.model").read_bytes() == b"pieces"


def test_a_new_tokenizer_gets_no_file_of_the_one_that_it_was_modelled_on(job, base):
    fresh = {"model.name": base, "model.pretrained": False, "tokenizer.vocab_size": 300, "train.steps": 1}
    model = train("run", job("llama") | fresh).model
    assert not (model / "tokenizer.model").exists()
    assert read_json(model / "generation_config.json")["eos_token_id"] == 0

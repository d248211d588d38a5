"""Keeps what this version stores and offers, for `test_release.py`. Run it in an empty folder.

Then move that folder here, under the version's name. It is never changed again.
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

import click

import accel_train
from accel_train.cli.main import main
from accel_train.config.keys import FAMILIES, dotted, family_member, key_types
from accel_train.config.settings import Settings
from accel_train.registry import RECIPES

WORDS = ["the", "a", "cat", "dog", "sees", "hears", "red", "small", "bird", "and", "now", "never"]
SHAPE = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SHAPE |= {"max_position_embeddings": 16, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
COMMON = {
    "data": {"train": "text.txt", "max_length": 12, "validation_fraction": 0.2},
    "train": {"steps": 5, "batch_size": 4, "precision": "fp32"},
    "optimizer": {"lr": 0.05, "eps": 1e-4},
    "eval.generate_examples": 0,
    "log.every": 1,
}
METRICS = ("train/loss", "eval/loss")
RUNS = {
    "whole": ("bert_mlm", {"model": {"type": "bert", "config": SHAPE}, "tokenizer.vocab_size": 50}),
    "lora": ("mlm_continue", {"model": {"name": "./model", "lora.rank": 2}}),
}


def interface():
    """Each recipe, command, flag and setting. A setting has its default, which run identities depend on."""
    found = {f"recipe={name}": None for name in RECIPES.names()}
    for name, command in main.commands.items():
        flags = (flag for each in command.params if isinstance(each, click.Option) for flag in each.opts)
        found |= dict.fromkeys([name, *(f"{name} {flag}" for flag in flags)])
    found |= dict.fromkeys(key_types(Settings, {})) | dotted(Settings.model_construct().model_dump(mode="json"))
    for family, registry in FAMILIES.items():
        for name in registry.names():
            found |= dotted(family_member(family, name)(name=name).model_dump(mode="json"), f"{family}[{name}].")
    return found


def record():
    """Each run is kept as it was stopped, with the losses of the same run unbroken."""
    lines = (" ".join(WORDS[line * (place + 1) % 11 + line % 2] for place in range(3 + line % 7)) for line in range(30))
    Path("text.txt").write_text("".join(f"{line}\n" for line in lines))
    losses = {}
    for name, (recipe, own) in RUNS.items():
        accel_train.train(recipe, COMMON | own | {"output_dir": name, "train.stop_after": 2})
        with tempfile.TemporaryDirectory() as scratch:
            run = accel_train.train(recipe, COMMON | own | {"output_dir": scratch})
            losses[name] = {metric: [row[metric] for row in run.history if metric in row] for metric in METRICS}
            if name == "whole":
                shutil.copytree(run.model, "model")
    for name, value in {"losses.json": losses, "interface.json": interface()}.items():
        Path(name).write_text(json.dumps(value, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        record()

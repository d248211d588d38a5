"""Keeps runs of a release's `extensions.py`, for `test_release.py`. Run it with that release, in its folder."""

import json
import os
import shutil
import tempfile
from pathlib import Path

import accel_train

COMMON = {
    "plugins": "extensions",
    "callbacks": "diary",
    "data": {"train": "text.txt", "max_length": 12, "validation_fraction": 0.2},
    "train": {"steps": 5, "batch_size": 4, "precision": "fp32"},
    "optimizer": {"name": "rmsprop", "lr": 0.01, "weight_decay": 0.1, "centered": True},
    "schedule": {"name": "inverse_power", "warmup": 0.3, "power": 0.7},
    "eval": {"every": 0, "generate_examples": 2},
    "log.every": 1,
}
RANDOM = {"model.pretrained": False, "tokenizer.name": "./model", "generation.max_new_tokens": 4}
GPT = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 16, "embd_pdrop": 0, "attn_pdrop": 0, "resid_pdrop": 0}
T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 2, "dropout_rate": 0}
RUNS = {
    "tagger": ("tagger", {"data.train": "tagged.jsonl", "model.config.classifier_dropout": 0.0}),
    "continuation": ("causal_lm", RANDOM | {"model.type": "gpt2", "model.config": GPT, "generation.do_sample": False}),
    "reversal": ("t5_span_corruption", RANDOM | {"model.type": "t5", "model.config": T5}),
    "halved_mlm": ("mlm_continue", {"model.name": "./model"}),
}


def train(name, folder):
    """The first call is stopped by the callback, and the second finishes the run."""
    recipe, own = RUNS[name]
    return accel_train.train(recipe, COMMON | own | {"task.name": name, "name": name, "output_dir": folder})


def diary(run):
    return json.loads((run.folder / "diary.json").read_text())


def results(run):
    """All that a finished run measured and wrote, but for its speed."""
    rows = [{key: value for key, value in row.items() if not key.startswith("perf/")} for row in run.history]
    samples = [json.loads(line)["output"] for line in (run.folder / "samples.jsonl").read_text().splitlines()]
    return {"history": rows, "samples": samples, "diary": diary(run)}


def record():
    lines = Path("text.txt").read_text().splitlines()
    tags = [["long" if len(word) > 3 else "short" for word in line.split()] for line in lines]
    rows = [{"sentence": line, "tags": own, "label": "final"} for line, own in zip(lines, tags, strict=True)]
    rows += [rows[1] | {"tags": "none"}, rows[2] | {"label": "draft"}]
    Path("tagged.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    recorded = {}
    for name in RUNS:
        stopped = train(name, f"extended/{name}")
        with tempfile.TemporaryDirectory() as scratch:
            finished = train(name, shutil.copytree(stopped.folder, Path(scratch, name)))
            recorded[name] = {"first_diary": diary(stopped), **results(finished)}
        for leftover in ("diary.json", ".lock"):
            (stopped.folder / leftover).unlink(missing_ok=True)
    Path("extensions.json").write_text(json.dumps(recorded, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["XDG_CACHE_HOME"] = cache
        record()

"""Sets the memory that `accel-train plan --device cpu` gives beside the peak of real launches, on two processes.

    python benchmarks/planned_memory.py --train corpus.txt [--models gpt2 bert llama] [--configs ddp fsdp2]

A GPU reports the most that its allocator has handed out. Here that is sampled from glibc during the steps, less what
the process held before the run.
"""

import argparse
import ctypes
import gc
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import accel_train
from accel_train import plugin
from accel_train.files import shipped

_SHAPE = {"hidden_size": 512, "num_hidden_layers": 8, "num_attention_heads": 8}
MODELS = {
    "gpt2": ("causal_lm", _SHAPE),
    "bert": ("bert_mlm", _SHAPE | {"intermediate_size": 2048}),
    "llama": ("causal_lm", _SHAPE | {"intermediate_size": 1536}),
}
_JOB = {"model.pretrained": False, "tokenizer.vocab_size": 8000, "data.max_length": 128, "data.validation_fraction": 0}
_JOB |= {"train.batch_size": 16, "train.micro_batch_size": 4, "train.steps": 2, "checkpoint.keep": 0, "log.every": 1}


class _Heap(ctypes.Structure):
    _fields_ = [(f"field_{number}", ctypes.c_size_t) for number in range(10)]


def allocated() -> int:
    (mallinfo := ctypes.CDLL(None).mallinfo2).restype = _Heap
    heap = mallinfo()
    return heap.field_4 + heap.field_7  # in mappings of their own, and in the arenas


@plugin.CALLBACKS.register("peak")
class Peak(plugin.Callback):
    most = 0

    def on_start(self, run: object) -> None:
        Peak.most, self._done = 0, threading.Event()
        threading.Thread(target=self._sample, daemon=True).start()

    def on_metrics(self, step: int, metrics: Mapping[str, Any]) -> None:
        if step == _JOB["train.steps"]:
            self._done.set()

    def _sample(self) -> None:
        while not self._done.wait(0.002):
            Peak.most = max(Peak.most, allocated())


def settings_of(model: str, train: Path, folder: Path) -> dict[str, Any]:
    shape = {f"model.config.{key}": value for key, value in MODELS[model][1].items()}
    return {"model.type": model, "data.train": train, "data.cache_dir": folder / "cache", **shape, **_JOB}


def measure(models: list[str], train: Path, folder: Path) -> None:
    """Runs in each process of a launch. A run of one layer comes first, so that imports are not counted."""
    peaks = {}
    for number, model in enumerate([models[0], *models]):
        settings = settings_of(model, train, folder) | {"callbacks": ["peak"], "resume": "restart"}
        settings |= {} if number else {"model.config.num_hidden_layers": 1, "train.batch_size": 2}
        gc.collect()
        before = allocated()
        accel_train.train(MODELS[model][0], settings | {"output_dir": folder / "run"})
        peaks[model] = (Peak.most - before) / 2**30
    if os.environ["RANK"] == "0":
        (folder / "peaks.json").write_text(json.dumps(peaks))


def run(*words: object) -> str:
    return subprocess.check_output([sys.executable, "-m", *map(str, words)], text=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--train", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=list(MODELS))
    parser.add_argument("--configs", nargs="+", default=["ddp", "zero1", "zero2", "fsdp2", "zero3"])
    parser.add_argument("--in-launch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.in_launch:
        measure(options.models, options.train, options.in_launch)
        return
    with tempfile.TemporaryDirectory() as name:
        planned, folder = {}, Path(name)
        for model in options.models:
            words = [f"{key}={value}" for key, value in settings_of(model, options.train, folder).items()]
            asked = ["plan", "--device", "cpu", "--devices", 2, "--json", f"recipe={MODELS[model][0]}", *words]
            planned[model] = json.loads(run("accel_train", *asked))["backends"]
        print(f"| GiB, planned ÷ measured | {' | '.join(options.models)} |\n{'|---' * (1 + len(planned))}|")
        for config in options.configs:
            launch = ["accelerate.commands.launch", "--config_file", shipped("accelerate_configs")[config]]
            run(*launch, __file__, *sys.argv[1:], "--in-launch", folder)
            peaks = json.loads((folder / "peaks.json").read_text())
            pairs = [(planned[model][config]["gib"], peak) for model, peak in peaks.items()]
            cells = (f"{own:.2f} ÷ {peak:.2f} = {own / peak:.2f} |" for own, peak in pairs)
            print(f"| `{config}` |", *cells, flush=True)


if __name__ == "__main__":
    main()

"""What one rank of 64 sends and compiles in a step, and what it holds in a run."""

import json
import subprocess
import sys

import psutil
import pytest
from support import ADAM, ROOT, Run, words, write_lines


@pytest.mark.slow
@pytest.mark.parametrize(
    ("backend", "name", "expected"),
    [
        ("ddp", "llama", {"buckets": 1, "graphs": 1}),
        # In each pass, 4 blocks and 2 tables of biases are gathered twice and the rest once. The norm takes the other.
        ("fsdp2", "t5", {"allgather_base": 2 * 13, "reduce_scatter_base": 2 * 7, "allreduce": 1, "graphs": 3}),
    ],
)
def test_a_step_has_few_collectives_and_whole_compiled_blocks(job, backend, name, expected):
    own = {"train.steps": 6, "train.batch_size": 128, "train.micro_batch_size": 1, "train.precision": "bf16"}
    own |= {"train.compile": True, "log.every": 100, "output_dir": "run"}
    command = [sys.executable, ROOT / "tests/one_of_64.py", backend, *words(job(name, lines=800) | ADAM | own)]
    counts = json.loads(subprocess.check_output(command, text=True).splitlines()[-1])
    assert counts == {"micro-batches": 2, "gloo messages": 1, "breaks": 0, **expected}


@pytest.mark.slow
@pytest.mark.skipif(not psutil.LINUX, reason="reads Linux's count of shared memory")
@pytest.mark.parametrize("backend", ["fsdp2", "zero3"])
def test_the_first_rank_never_holds_the_model_whole(job, backend):
    """It draws a model, trains it, generates, saves and writes it, and then does the same for LoRA on that model."""
    common = job("llama") | ADAM | {"train.steps": 1, "train.batch_size": 1, "data.max_length": 8}
    common |= {"data.validation_fraction": 0.1, "eval.max_examples": 1}
    common |= {"eval.generate_examples": 1, "generation.max_new_tokens": 2}
    shape = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 2048}
    drawn = {"model.pretrained": False, **{f"model.config.{key}": value for key, value in shape.items()}}
    runs = []
    for layers in (2, 20):  # the shallow runs import all, and show what does not grow with the model
        runs.append(common | drawn | {"model.config.num_hidden_layers": layers, "output_dir": f"drawn-{layers}"})
        runs.append(
            common | {"model.name": f"drawn-{layers}/model", "model.lora.rank": 2, "output_dir": f"lora-{layers}"}
        )
    command = [sys.executable, ROOT / "tests/held_by_one_of_64.py", backend]
    output = subprocess.check_output([*command, write_lines("runs.json", [list(map(words, runs))])], text=True)
    _, shallow, *deep = json.loads(output.splitlines()[-1])
    whole = (Run("lora-20").model / "model.safetensors").stat().st_size
    assert (Run("lora-20").facts["backend"], whole > 3e8) == (backend, True)
    assert max(deep) - shallow < 2 / 3 * whole  # ZeRO 3 has several of its 20 layers gathered at once

"""What one rank of 64 sends and compiles in a step."""

import json
import subprocess
import sys

import pytest
from support import ADAM, ROOT, words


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

"""Holds the counts that decide a GPU's speed, as `benchmarks/modelled_step.py` finds them for full-size models."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "launches", "element_wise", "tokens_per_second"),
    [
        ("gpt2", 650, 0.29, 505_000),
        ("bert", 800, 0.35, 680_000),
        ("t5-short", 1499, 0.28, 105_000),
        ("qwen3", 1500, 0.25, 86_000),
    ],
)
def test_the_modelled_step_keeps_its_counts(name, launches, element_wise, tokens_per_second):
    plain = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, ROOT / "benchmarks/modelled_step.py", name, "--json", "out"], env=plain, check=True)
    found = json.loads(Path("out").read_text())[name]
    assert found["launches"] <= launches
    assert found["element-wise"] < element_wise
    assert found["tokens_per_second"] > tokens_per_second
    assert found["bytes_per_logit"] <= 8
    assert 1 <= found["memory_ratio"] <= 1.15

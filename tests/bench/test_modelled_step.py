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
    ("words", "launches", "element_wise", "tokens_per_second"),
    [
        ("gpt2", 674, 0.225, 552_000),
        ("bert", 596, 0.25, 775_000),
        ("bert --triton-products", 596, 0.20, 830_000),
        ("t5", 1400, 0.25, 485_000),
        ("t5-short", 1499, 0.25, 110_000),
        ("qwen3", 1500, 0.19, 89_000),
    ],
)
def test_the_modelled_step_keeps_its_counts(words, launches, element_wise, tokens_per_second):
    plain = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "benchmarks/modelled_step.py", *words.split(), "--json", "out"]
    subprocess.run(command, env=plain, check=True)
    [found] = json.loads(Path("out").read_text()).values()
    assert found["launches"] <= launches
    assert found["element-wise"] < element_wise
    assert found["tokens_per_second"] > tokens_per_second
    assert found["bytes_per_logit"] <= 8
    assert 1 <= found["memory_ratio"] <= 1.15

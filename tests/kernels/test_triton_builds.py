"""Triton's kernels build for real GPUs, which needs none."""

import os
import subprocess
import sys

import pytest

BUILD = """
import triton
from triton.backends.compiler import GPUTarget
from accel_train.kernels import triton_gelu as gelu, triton_norm as norm, triton_softmax as softmax

def build(kernel, generation, types, constants, *wanted):
    options = {name: constants.pop(name) for name in ("num_warps", "num_stages", "maxnreg") if name in constants}
    signature = dict(zip(kernel.arg_names, types)) | dict.fromkeys(constants, "constexpr")
    aligned = [name for name, kind in signature.items() if kind[0] == "*" or (name, kind) == ("width", "i32")]
    hints = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in aligned}
    source = triton.compiler.ASTSource(kernel, signature, constants, hints)
    built = triton.compile(source, GPUTarget("cuda", generation, 32), options)
    missing = [each for each in ("ld.global.v4", *wanted) if each not in built.asm["ptx"]]
    print(len(built.asm["cubin"]) > 0 and built.metadata.shared < 100_000, missing)

launch = {"BLOCK": softmax._BLOCK, "num_warps": softmax._WARPS}
cases = [(90, "*bf16", 0, ["teacher"]), (80, "*bf16", 30.0, []), (75, "*fp16", 0, ["shares", "teacher"])]
for generation, dtype, cap, left_out in cases:
    types = [dtype, "*i64", "*fp32", dtype, "*fp32", "i32", "i32", "i32", "fp32", "fp32"]
    build(softmax._kernel, generation, types, launch | {"CAP": cap, "TEACHER_CAP": cap} | dict.fromkeys(left_out))
for generation, cap in [(90, 0), (80, 30.0)]:
    types = ["*bf16", "*i64", "*fp32", "*fp32", "i32", "i32"]
    build(softmax._unnormalised_kernel, generation, types, launch | {"CAP": cap, "HEADROOM": softmax._HEADROOM})

types, sizes = ["*bf16"] * 4 + ["*fp32", "i32"], {"width": 768, "inner": 3072, "ROWS": gelu._ROWS}
bert = sizes | {"width_stride": 3072, "inner_stride": 1, "TANH": False}
gpt2 = sizes | {"width_stride": 1, "inner_stride": 768, "TANH": True}
build(gelu._kernel, 90, types, bert | gelu._WITH_PRODUCT, "wgmma", "cp.async")
build(gelu._kernel, 80, types, gpt2 | gelu._WITH_PRODUCT, "mma", "cp.async")
build(gelu._kernel, 90, types, gpt2 | gelu._ALONE | {"grad": None, "weight": None})

types = ["*bf16", "*bf16", "*fp32", "*fp32", "*i64", "*bf16", "*bf16", "*fp32", "i32", "fp32"]
for kernel in (norm._forward, norm._backward):
    build(kernel, 90, types, norm._constants(768, 6554))
    build(kernel, 80, types, norm._constants(norm.WIDEST, 0) | {"seed": None})
"""


@pytest.mark.slow
def test_the_kernels_build_for_an_h100_an_a100_and_a_t4_with_wide_loads(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    built = subprocess.run([sys.executable, "-c", BUILD], env=environment, capture_output=True, text=True)
    assert built.stdout == "True []\n" * 12, built.stderr

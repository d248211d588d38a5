#!/usr/bin/env bash
# The GPU tests and benchmarks, with whatever Python is on PATH; accel-train need not be installed in it.
# Usage: benchmarks/gpu.sh [FOLDER FOR THE FIGURES]
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
out="${1:-runs/gpu}" && mkdir -p "$out"
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "There is no CUDA device.")' || exit
python -c 'import accel_train.cli.main' || exit # names a dependency that is missing

# The limits add up to under ten minutes. A part that fails or overruns is named, and the rest still run.
failed=0
part() {
    timeout "$2" python "${@:3}" 2>&1 | tee "$out/$1.log" || { echo "FAILED: $1" >&2; failed=1; }
}
part tests 120 -m pytest -q -m gpu tests/kernels tests/models/test_networks.py tests/training/test_gpu.py
part operations 25 benchmarks/operations.py
part eager 160 -m accel_train bench --no-compile --json "$out/eager.json"
part fp16 50 -m accel_train bench --quick --no-compile train.precision=fp16 --json "$out/fp16.json"
part gpt2 120 -m accel_train bench causal_lm --laps 2 train.batch_size=16 --json "$out/gpt2.json" \
    model.config.{attn,embd,resid}_pdrop=0
part quality 90 benchmarks/quality.py gpt_pretrain model.depth=12 --length 1024 --vocabulary 16384 --tokens 2e6,4e6 \
    --baseline llama,tokens=8e6,lr=1e-3,batch=16,beta2=0.99,hidden_size=768,num_hidden_layers=12,num_attention_heads=12
part decoding 30 benchmarks/decoding.py --stock-articles 16
exit "$failed"

#!/usr/bin/env bash
# The GPU tests and benchmarks, with whatever Python is on PATH; accel-train need not be installed in it.
# Usage: benchmarks/gpu.sh [FOLDER FOR THE FIGURES]
set -uo pipefail
cd "$(dirname "$0")/.."
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
out="${1:-runs/gpu}" && mkdir -p "$out"
python -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "There is no CUDA device.")' || exit
python -c 'import accel_train.cli.main' || exit # names a dependency that is missing

# The most telling part is first, and the limits add up to under ten minutes.
# A part that fails or overruns is named, and the rest still run.
failed=0
part() {
    timeout --kill-after 1 "$2" python "${@:3}" 2>&1 | tee "$out/$1.log" || { echo "FAILED: $1" >&2; failed=1; }
}
gpt2=(causal_lm train.batch_size=64 model.config.{attn,embd,resid}_pdrop=0)
qwen3=(causal_lm model.type=qwen3 data.max_length=2048 train.batch_size=4 model.config.{hidden_size=1024,head_dim=128}
    model.config.{num_hidden_layers=28,num_attention_heads=16,num_key_value_heads=8,intermediate_size=3072}
    model.config.tie_word_embeddings=true)
part profile 150 benchmarks/profile_step.py "${gpt2[@]}" train.compile=true --trace "$out/gpt2-trace.json.gz"
part tests 170 -m pytest -v -m gpu tests/kernels tests/models/test_networks.py tests/training/test_gpu.py
part qwen3 90 -m accel_train bench --laps 1 --no-compile "${qwen3[@]}" --json "$out/qwen3.json"
part eager 75 -m accel_train bench bert_mlm t5_denoising --laps 2 --no-compile --json "$out/eager.json"
part operations 25 benchmarks/operations.py
part quality 55 benchmarks/quality.py gpt_pretrain model.depth=12 --length 1024 --vocabulary 16384 --tokens 2e6,4e6 \
    --baseline llama,tokens=8e6,lr=1e-3,batch=16,beta2=0.99,hidden_size=768,num_hidden_layers=12,num_attention_heads=12
part decoding 25 benchmarks/decoding.py --stock-articles 16
exit "$failed"

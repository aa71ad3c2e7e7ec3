#!/usr/bin/env bash
# Usage: commands_test.sh MOE. Each command with --backend cuda, on the GPU that MOE is built for.
set -Eeuo pipefail
moe=$(realpath "$1")
cd "${TEST_TMPDIR:-$(mktemp -d)}"
trap 'echo "FAILED at line ${BASH_LINENO[0]}, after:"; cat out' ERR

# Usage: prints PATTERN ARGUMENT...
prints() {
  "$moe" "${@:2}" >out 2>&1
  grep -qE -e "$1" out
}
refuses() {
  if "$moe" "${@:2}" >out 2>&1; then return 1; fi
  grep -qE -e "$1" out
}
echo '{"d_model": 16, "router": {"top_k": 2}, "experts": {"count": 4, "hidden": 16}}' >layer.json
layer=(--config layer.json --backend cuda)

prints '^ *cuda ' list

prints 'backend +cuda' run "${layer[@]}"
grep token\ [0-3] out >on_gpu
prints 'backend +highway' run --config layer.json
grep token\ [0-3] out | diff - on_gpu

seq 400 >text.txt
train=(train --text text.txt --batch 1)
prints 'held-out' "${train[@]}" "${layer[@]}" --layers 1 --steps 2 --save run.safetensors
prints 'held-out' "${train[@]}" --resume run.safetensors --backend cuda --steps 3
prints 'softmax_top_k' inspect run.safetensors
prints 'Wrote' quantize run.safetensors --weights int8 --output small.safetensors
prints 'backend +cuda' run --model small.safetensors --backend cuda
# A file does not remember that it was trained on a GPU.
prints 'backend +highway' run --model run.safetensors
prints 'sigmoid_aux_free' compare softmax_top_k sigmoid_aux_free --backend cuda --text text.txt \
  --batch 1 --steps 2 --layers 1 --seeds 1

bench=(bench "${layer[@]}" --seconds 0)
prints '"graph_ms":' "${bench[@]}" --tokens 2 --weights int4 --json
prints 'graph .* keeps' "${bench[@]}" --tokens 2 --weights bf16 --backward
prints '^ +600 .* keeps' "${bench[@]}" --tokens 600 --train
# What goes through the host cannot be in a graph.
prints '^ +2 .*[0-9]$' "${bench[@]}" --tokens 2 --router relu
prints '^ +2 .*[0-9]$' "${bench[@]}" --tokens 2 --hot-share 0.5
refuses 'for a backend on the CPU' "${bench[@]}" --router-only

# No host has room for this one either, but it is the GPU's memory that runs out.
echo '{"d_model": 16384, "router": {"top_k": 1}, "experts": {"count": 512, "hidden": 16384}}' >huge.json
for command in run bench train; do
  refuses 'out of GPU memory' "$command" --config huge.json --backend cuda
done
echo "All passed"

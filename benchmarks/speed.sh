#!/usr/bin/env bash
# The whole table of docs/speed.md, as lines for plot.py. That page says how to make the two folders.
set -euo pipefail
models=${1:?Give the folder of the models and their GGUF files, and then that of llama-bench.}
peer=${2:?Give the folder of llama-bench too.}

measure() {
  local name=$1 widths=$2 rows=$3 runs=$4
  python "$(dirname "$0")/speed.py" "$models/$name" --gguf "$models/$name.gguf" --llama_cpp "$peer" \
    --widths "[$widths]" --rows "[$rows]" --runs "$runs"
}

measure smol 16-bit,lossless,int8,int4,Q4_K_M decode,batch 9
measure smol360 lossless decode 9
measure smol 16-bit,int8,int4 deep,prefill 5
measure smol int8 deep_int8 5
measure twin 16-bit,int8,int4,Q4_K_M decode,batch,prefill 5
for name in wide moe; do
  measure $name int8,Q4_K_M decode,prefill 5
done
for name in twin wide moe; do
  measure $name int8,Q4_K_M long_prefill 3
done

#!/usr/bin/env bash
# The GPU tests, and then the GPU benchmark, from a bare checkout and with no network. --help lists the options.
set -euo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
exec python benchmarks/gpu.py "$@"

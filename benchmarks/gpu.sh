#!/usr/bin/env bash
# The GPU tests, and then the GPU benchmark. Neither needs a network.
set -euo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1
CUBLAS_WORKSPACE_CONFIG=:4096:8 python -m pytest -q tests/test_gpu.py
python benchmarks/gpu.py "$@"

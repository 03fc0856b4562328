#!/usr/bin/env bash
# Runs the cache kernels' GPU tests under compute-sanitizer. Needs a GPU and the CUDA toolkit.
# usage: sanitize.sh [TOOL...]      PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- memcheck racecheck synccheck
# With one allocation for each tensor, an access past a tensor's end is seen.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
for tool in "$@"; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name 'regex=^_[a-z_]+_kernel$' \
    "${PYTHON:-.venv/bin/python}" -m pytest --quiet -m gpu tests/kernels/test_{rows,resolve,indexer}.py
done

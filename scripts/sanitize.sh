#!/usr/bin/env bash
# Runs the kernels' GPU tests under compute-sanitizer. Needs a GPU and the CUDA toolkit.
# usage: sanitize.sh [TOOL...]      PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- memcheck racecheck synccheck
# With one allocation for each tensor, an access past a tensor's end is seen.
export PYTORCH_NO_CUDA_MEMORY_CACHING=1
# The "blas" cases test torch's products, and a bfloat16 one crashes the racecheck of CUDA 13.0.
for tool in "$@"; do
  compute-sanitizer --tool "$tool" --error-exitcode 1 --kernel-name 'regex=^_[a-z_]+_kernel$' \
    "${PYTHON:-.venv/bin/python}" -m pytest --quiet -m gpu -k "not blas" tests/kernels/{rows,attention,body} \
    tests/faults/test_addressing.py::test_rows_beyond_four_gib_are_exact \
    tests/faults/test_host_memory.py::test_rows_that_straddle_two_pinned_chunks_are_exact
done

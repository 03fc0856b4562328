#!/usr/bin/env bash
# Tests the vLLM connector in the real engine, on the CPU. Builds .venv-vllm first, unless it is there.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
if ! grep -qw avx2 /proc/cpuinfo || ! grep -qw fma /proc/cpuinfo; then
  echo "Skipping the vLLM tests: vLLM's CPU kernels need an x86-64 CPU with AVX2 and FMA."
  exit
fi
unset PYTHONDONTWRITEBYTECODE  # A dozen processes import vLLM.
scripts/vllm-cpu/install.sh .venv-vllm
# One thread each, and the same arithmetic on every CPU.
export CUDA_VISIBLE_DEVICES= OMP_NUM_THREADS=1 ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2
exec .venv-vllm/bin/python -m pytest --quiet --numprocesses 2 --dist loadscope -o testpaths=tests/in_vllm "$@"

#!/usr/bin/env bash
# Tests the vLLM connector in the real engine. Arguments go to pytest.
# With a GPU it uses the CUDA vLLM of PYTHON. Without, it builds .venv-vllm first, unless it is there.
# HISPARSE_VLLM=0.36.0 builds and tests that release instead.
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE  # A dozen processes import vLLM.
export OMP_NUM_THREADS=1
tests=(-m pytest --quiet --dist loadscope -o testpaths=tests/in_vllm)
if nvidia-smi --list-gpus >/dev/null 2>&1 && [ "${CUDA_VISIBLE_DEVICES-0}" ]; then
  python=${PYTHON:-python3}
  "$python" -c 'import hisparse_vllm, hypothesis, pytest, vllm, xdist' ||
    { echo "Install vllm==0.35.0, hypothesis, pytest, pytest-xdist and this project, or set PYTHON." >&2; exit 1; }
  exec "$python" "${tests[@]}" --numprocesses 8 -m '' "$@"
fi
if ! grep -qw avx2 /proc/cpuinfo || ! grep -qw fma /proc/cpuinfo; then
  echo "Skipping the vLLM tests: vLLM's CPU kernels need an x86-64 CPU with AVX2 and FMA."
  exit
fi
venv=.venv-vllm${HISPARSE_VLLM:+-$HISPARSE_VLLM}
scripts/vllm-cpu/install.sh "$venv" "${HISPARSE_VLLM-}"
# The same arithmetic on every CPU.
export CUDA_VISIBLE_DEVICES= ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2
exec "$venv/bin/python" "${tests[@]}" --numprocesses 2 "$@"

#!/usr/bin/env bash
# Sets up, then runs pytest with these arguments. GPU tests skip without a GPU.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
# The tests start dozens of processes, and already use both cores.
unset PYTHONDONTWRITEBYTECODE
export OMP_NUM_THREADS=1
exec .venv/bin/python -m pytest --quiet --numprocesses 2 --dist worksteal "$@"

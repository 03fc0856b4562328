#!/usr/bin/env bash
# Installs hisparse outside the checkout, from a wheel and from a git URL of HEAD, and runs the README's commands.
# pip chooses all dependencies but torch anew (3 GB): the development tools in .venv hold some at older releases.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export OMP_NUM_THREADS=1 HF_HUB_DISABLE_TELEMETRY=1
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
.venv/bin/python -m build --outdir "$work/dist" >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
extras=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
.venv/bin/python -m venv "$work/env"
PATH=$work/env/bin:$PATH
pip install --quiet --no-compile torch==2.13.0
for source in "$work"/dist/*.whl "git+file://$checkout"; do
  cd "$(mktemp -d -p "$work")"
  pip install --quiet --no-compile "$source"
  python -c 'import sys, hisparse; assert hisparse.__file__.startswith(sys.prefix), hisparse.__file__'
  PYTHONPATH=$extras python -c 'import hisparse_transformers, hisparse_vllm.settings as own, hisparse_vllm_bench, sys; assert own.__file__.startswith(sys.prefix)'
  test -s "$work"/env/lib/*/site-packages/hisparse_vllm/seams.json
  grep -q 'hisparse_vllm:register' "$work"/env/lib/*/site-packages/hisparse-*.dist-info/entry_points.txt
  timeout 600 python "$checkout/scripts/run_readme.py"
  pip uninstall --quiet --yes hisparse
done

#!/usr/bin/env bash
# Installs hisparse outside the checkout, from a wheel and from a git URL of HEAD, and runs its commands.
# The dependencies are borrowed from .venv.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
export OMP_NUM_THREADS=1
checkout=$PWD
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
.venv/bin/python -m build --outdir "$work/dist" >"$work/build.log" 2>&1 || { cat "$work/build.log"; exit 1; }
dependencies=$(.venv/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
cd "$work"
for source in "$work"/dist/*.whl "git+file://$checkout"; do
  "$checkout/.venv/bin/python" -m venv --clear --without-pip env
  "$checkout/.venv/bin/pip" --python env/bin/python install --quiet --no-deps "$source"
  echo "$dependencies" >"$(env/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/borrowed.pth"
  env/bin/python -c 'import sys, hisparse; assert hisparse.__file__.startswith(sys.prefix), hisparse.__file__'
  env/bin/python -c 'import hisparse_transformers, hisparse_vllm.settings as own, hisparse_vllm_bench, sys; assert own.__file__.startswith(sys.prefix)'
  test -s env/lib/*/site-packages/hisparse_vllm/seams.json
  grep -q 'hisparse_vllm:register' env/lib/*/site-packages/hisparse-*.dist-info/entry_points.txt
  env/bin/hisparse plan deepseek-v4-flash --context 128K --trace sample
  env/bin/hisparse plan deepseek-v4-flash --gpu h100 --data-parallel-size 8 --context 128K
  env/bin/hisparse demo --layers 3 --requests 1 --context 4K --steps 2 --json
done

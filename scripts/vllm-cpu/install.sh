#!/usr/bin/env bash
# Makes a virtual environment in which the official vLLM runs a small DeepSeek-V4 on a CPU, unless it is there.
# It needs g++ 12 or later, and takes about 3 minutes and 3 GB.   usage: install.sh DIR [VERSION]
set -euo pipefail
here=$(dirname "$(readlink -f "$0")")
version=${2:-0.35.0}
venv=$(readlink -m "$1")
python=$venv/bin/python
export SSL_CERT_FILE=${SSL_CERT_FILE:-/etc/ssl/certs/ca-certificates.crt}
install() { "$venv/bin/uv" pip install --quiet --python "$python" "$@"; }

if ! cat "$here"/* | cmp -s - "$venv/built-from"; then
  echo "Installing vLLM $version into $1..." >&2
  source=$(mktemp -d)
  trap 'rm -rf "$source"' EXIT
  "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/pip" install --quiet --no-compile uv torch==2.13.0
  # pip unpacks the source release, then fails at its metadata step. The sources are all that we need.
  TMPDIR=$source "$venv/bin/pip" download --no-clean --no-deps --no-build-isolation --no-binary vllm \
    --dest "$source" "vllm==$version" >"$source/log" 2>&1 &
  # The wheel's own requirements would bring all of CUDA.
  install --requirements "$here/requirements.txt" hypothesis pytest pytest-xdist vllm-router
  install --no-deps "vllm==$version" nixl==1.5.2 nixl-cu13==1.5.2
  wait $! || true
  ls -d "$source"/pip-download*/vllm_*/csrc >/dev/null || { cat "$source/log"; exit 1; }
  "$here/build-kernels.sh" "$python" "$source"/pip-download*/vllm_*/csrc
  cat "$here"/* >"$venv/built-from"
fi
install --no-deps --editable "$here/../.."

#!/usr/bin/env bash
# Installs hisparse and its development tools into .venv, unless they are there. PYTHON picks the interpreter.
set -euo pipefail
cd "$(dirname "$0")/.."
cmp -s pyproject.toml .venv/installed.toml && exit
{
  echo "Installing into .venv..."
  [ -x .venv/bin/pip ] || "${PYTHON:-python3}" -m venv .venv
  .venv/bin/pip show --quiet torch 2>/dev/null || .venv/bin/pip install --quiet torch==2.13.0
  .venv/bin/pip install --quiet --editable '.[dev]'
} >&2
cp pyproject.toml .venv/installed.toml

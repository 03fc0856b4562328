#!/usr/bin/env bash
# Sets up, then runs `hisparse demo` with these arguments.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec .venv/bin/hisparse demo "$@"

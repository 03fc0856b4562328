#!/usr/bin/env bash
# Starts a prefill worker, a decode worker and vllm-router on loopback. When one ends, all do.
#
#   scripts/serve-split.sh MODEL [flags for `hisparse serve`]
#
# PORT is the router's (default 8000). PREFILL_GPU and DECODE_GPU choose each worker's GPU.
set -euo pipefail
[[ $# -gt 0 && $1 != -* ]] || { echo "usage: $0 MODEL [flags for hisparse serve]" >&2; exit 2; }
if [[ " $* " == *" --api-key"* || -n ${HISPARSE_API_KEY:-} ]]; then
  echo "$0: vllm-router checks no key, so an API key here would guard nothing; put a gateway before it" >&2
  exit 2
fi
if ! command -v hisparse >/dev/null || ! command -v vllm-router >/dev/null; then
  root=$(cd "$(dirname "$0")/.." && pwd)
  "$root/scripts/setup.sh"
  PATH=$root/.venv/bin:$PATH
fi

read -r prefill decode metrics secret < <(python3 -c '
import secrets, socket
free = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
print(*(each.getsockname()[1] for each in free), secrets.token_hex())')
export HISPARSE_PEER_SECRET=${HISPARSE_PEER_SECRET:-$secret}

started=() # The prefill worker, the decoder and the router.
stop() { # The decoder goes last, since the requests that are still in prefill will need it.
  trap '' EXIT INT TERM
  kill "${started[@]:0:1}" "${started[@]:2}" 2>/dev/null || true
  wait "${started[@]:0:1}" 2>/dev/null || true
  kill "${started[@]:1:1}" 2>/dev/null || true
  wait
}
trap stop EXIT
trap 'exit 0' INT TERM

worker() { # role, port, GPU, then the caller's arguments
  env ${3:+"CUDA_VISIBLE_DEVICES=$3"} hisparse serve "${@:4}" --role "$1" --host 127.0.0.1 --port "$2" &
  started+=($!)
}
worker prefill "$prefill" "${PREFILL_GPU:-}" "$@"
worker decode "$decode" "${DECODE_GPU:-}" "$@"
# The router sends workers OPENAI_API_KEY, which must not be a real one.
RUST_LOG=${RUST_LOG:-warn} OPENAI_API_KEY=none vllm-router --vllm-pd-disaggregation \
  --prefill "http://127.0.0.1:$prefill" --decode "http://127.0.0.1:$decode" \
  --host 127.0.0.1 --port "${PORT:-8000}" --prometheus-host 127.0.0.1 --prometheus-port "$metrics" \
  --worker-startup-check-interval 1 --worker-startup-timeout-secs 3600 --log-level warning >&2 &
started+=($!)
echo "The router will answer at http://127.0.0.1:${PORT:-8000}/v1 once both workers are up." >&2
wait -n "${started[@]}"

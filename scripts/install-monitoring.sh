#!/usr/bin/env bash
# Installs the programs that the monitoring tests drive, from Debian's packages. It starts no service.
set -euo pipefail
as_root=$([ "$(id -u)" = 0 ] || echo sudo)
missing=()
command -v promtool >/dev/null || missing+=(prometheus)
command -v chromium >/dev/null || missing+=(chromium)
[ ${#missing[@]} = 0 ] && exit
# Debian starts a service as it installs it, unless a policy says no. Containers have one; we leave theirs alone.
policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
  printf '#!/bin/sh\nexit 101\n' | $as_root install /dev/stdin $policy
  trap '$as_root rm $policy' EXIT
fi
$as_root apt-get update -qq
$as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
if [ "${missing[0]}" = prometheus ] && [ -d /run/systemd/system ]; then
  $as_root systemctl disable --now prometheus
fi

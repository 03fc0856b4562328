"""usage: python -m hisparse_vllm_bench SETTINGS RESULT FLAG...    The flags are those of `vllm serve`."""

import sys
from pathlib import Path

import msgspec

from hisparse.results.vllm import VllmSettings
from hisparse_vllm_bench.rig import Rig, config_of
from hisparse_vllm_bench.side import measure


def main(settings: str, result: str, *flags: str) -> None:
    rig = Rig(config_of(flags, "BenchWorker"))
    side = measure(rig, msgspec.json.decode(settings, type=VllmSettings))
    Path(result).write_bytes(msgspec.json.encode(side))
    rig.core.shutdown()  # Only after success: the log's last error is the one that the user is shown.


if __name__ == "__main__":
    main(*sys.argv[1:])

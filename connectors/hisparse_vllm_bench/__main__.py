"""usage: python -m hisparse_vllm_bench SETTINGS RESULT FLAG...    The flags are those of `vllm serve`."""

import sys
from pathlib import Path

import msgspec
from vllm import EngineArgs
from vllm.config import VllmConfig
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hisparse.results.vllm import VllmSettings
from hisparse_vllm_bench.rig import Rig
from hisparse_vllm_bench.side import measure


def config_of(flags: list[str]) -> VllmConfig:
    arguments = EngineArgs.from_cli_args(EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags))
    arguments.worker_cls = "hisparse_vllm_bench.worker.BenchWorker"
    return arguments.create_engine_config(UsageContext.OPENAI_API_SERVER)


def main(settings: str, result: str, *flags: str) -> None:
    rig = Rig(config_of(list(flags)))
    side = measure(rig, msgspec.json.decode(settings, type=VllmSettings))
    Path(result).write_bytes(msgspec.json.encode(side))
    rig.core.shutdown()  # Only after success: the log's last error is the one that the user is shown.


if __name__ == "__main__":
    main(*sys.argv[1:])

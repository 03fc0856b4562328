"""usage: python -m hisparse_vllm.verdict RESULT ARGUMENT...

Takes the arguments of `vllm serve` as far as our check at the start, and writes what that refuses to RESULT.
"""

import sys
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import vllm
from vllm.config import KVTransferConfig, VllmConfig
from vllm.entrypoints.cli.serve import ServeSubcommand
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser

from hisparse.results.verdict import Verdict
from hisparse_vllm.names import CONNECTOR
from hisparse_vllm.startup import is_asked_for, refusals


class _Reached(BaseException):
    """Carries the config out of vLLM's validation. What follows there depends on the machine."""


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def judge(arguments: list[str]) -> Verdict:
    try:
        config = _config_of(arguments)
    except Exception as error:  # vLLM refuses a command with errors of many kinds.
        return Verdict(
            vllm.__version__, [f"vLLM itself refuses the command: {' '.join(str(error).split())}"], []
        )
    if is_asked_for(config):
        return Verdict(vllm.__version__, *refusals(config))
    # The rest is judged as if ours were named, with a pool that is surely large enough.
    keys = {"host_pool_gib": 1024}
    config.kv_transfer_config = KVTransferConfig(CONNECTOR, kv_role="kv_both", kv_connector_extra_config=keys)
    missing = f"the command does not ask for hisparse: name {CONNECTOR} in --kv-transfer-config"
    return Verdict(vllm.__version__, [missing, *refusals(config)[0]], [])


def _config_of(arguments: list[str]) -> VllmConfig:
    parser, serve = _Parser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))
    parsed = parser.parse_args(["serve", *arguments])
    parsed.model = parsed.model_tag or parsed.model
    serve.validate(parsed)
    engine, stock = vllm.AsyncEngineArgs.from_cli_args(parsed), VllmConfig.try_verify_and_update_config

    def stop(config: Any) -> None:
        raise _Reached(config)

    VllmConfig.try_verify_and_update_config = stop
    try:
        return engine.create_engine_config(UsageContext.OPENAI_API_SERVER, headless=parsed.headless)
    except _Reached as reached:
        return reached.args[0]
    finally:
        VllmConfig.try_verify_and_update_config = stock


if __name__ == "__main__":
    current_platform.is_sleep_mode_available = lambda: True  # As on the GPUs that the command is meant for.
    Path(sys.argv[1]).write_bytes(msgspec.json.encode(judge(sys.argv[2:])))

"""usage: torchrun -m tests.in_vllm.launched MODEL CONNECTOR FOLDER    Each rank has its own scheduler."""

import json
import os
import sys
from pathlib import Path

from tests.in_vllm.engines import counters, generate, running


def main(model, connector, folder):
    options = {"tensor_parallel_size": 2, "distributed_executor_backend": "external_launcher"}
    with running(model, kv_transfer_config=json.loads(connector), **options) as llm:
        found = {"replies": generate(llm, "long", "edge") | generate(llm, "branch")}
        if json.loads(connector):
            found |= {"misses": counters(llm)[0][1], "pools": llm.collective_rpc("describe")[0][2]}
        Path(folder, os.environ["RANK"]).write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])

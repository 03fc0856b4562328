"""Runs commands under caps on memory and time. One process imports hisparse, and forks for each command."""

import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

from hisparse.memory.headroom import process_bytes

SPARE_BYTES = 768 << 20  # Of address space, beyond what the imports took.
CPU_SECONDS = 20
HANG_SECONDS = 120


@contextmanager
def capped_commands():
    """Yields a function like the `run` fixture. A command that a cap kills has a negative status."""
    # Threads reserve address space, and their number would depend on the machine.
    quiet = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
    environment = os.environ | quiet | {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-m", __name__], cwd=Path(__file__).parents[2], env=environment, **pipes
    ) as child:

        def run(*arguments):
            print(json.dumps([*map(str, arguments)]), file=child.stdin, flush=True)
            return json.loads(child.stdout.readline())

        yield run


def cap_memory(process=0):
    size = process_bytes("VmSize", process or "self")
    resource.prlimit(process, resource.RLIMIT_AS, (size + SPARE_BYTES,) * 2)


def _serve():
    from hisparse.cli.main import main
    from hisparse.layout import source
    from hisparse.layout.config import normalise
    from hisparse.models.deepseek_v4.manifest import manifest
    from hisparse.models.deepseek_v4.random_checkpoint import SMALL_MODEL

    source.WRITER_SECONDS = 0.1
    manifest(normalise("small", SMALL_MODEL))  # Torch takes seconds to import what this needs.
    for line in sys.stdin:
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as error:
            if not (process := os.fork()):
                os.dup2(out.fileno(), 1)
                os.dup2(error.fileno(), 2)
                cap_memory()
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
                signal.alarm(HANG_SECONDS)
                status = main(json.loads(line))
                sys.stdout.flush()
                os._exit(status)
            status = os.waitstatus_to_exitcode(os.waitpid(process, 0)[1])
            out.seek(0)
            error.seek(0)
            print(json.dumps([status, out.read(), error.read()]), flush=True)


if __name__ == "__main__":
    _serve()

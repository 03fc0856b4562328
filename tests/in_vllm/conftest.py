"""These tests need the real vLLM: scripts/test-vllm.sh runs them. Their oracle is vLLM without the plugin."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
else:
    os.environ |= {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "TORCH_COMPILE_DISABLE": "1",
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_CACHE_ROOT": os.path.join(sys.prefix, "vllm-cache"),
        "PYTHONPATH": f"{Path(__file__).parent / 'plugin'}:{Path(__file__).parents[2]}",
    }
    sys.path.append(str(Path(__file__).parent / "plugin"))


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """Makes a file or folder one time, however many test processes ask for it."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def once(name, make):
        with FileLock(folder / f"{name}.lock"):
            if not (folder / name).exists():
                make(folder / name)
        return folder / name

    return once


@pytest.fixture(scope="session")
def model(once):
    from tests.in_vllm.engines import write

    return str(once("model", write))


@pytest.fixture(scope="session")
def stock(once, model):
    """Each prompt's reply. The CPU kernels give the same bits however a prompt is batched or chunked."""

    def run(path):
        command = [sys.executable, "-m", "tests.in_vllm.engines", model, path]
        subprocess.run(command, env=os.environ | {"VLLM_PLUGINS": "cpu_adapter"}, check=True, timeout=600)

    return json.loads(once("stock.json", run).read_text())

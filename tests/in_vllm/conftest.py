"""These tests need the real vLLM: scripts/test-vllm.sh runs them. Their oracle is vLLM without the plugin."""

import importlib.util
import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from filelock import FileLock

if importlib.util.find_spec("vllm") is None:
    collect_ignore_glob = ["*"]
else:
    paths = [str(Path(__file__).parent / "plugin"), str(Path(__file__).parents[2])]
    os.environ |= {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "PYTHONPATH": os.pathsep.join(filter(None, [*paths, os.environ.get("PYTHONPATH")])),
    }
    if torch.cuda.is_available():
        os.environ |= {"VLLM_DEEP_GEMM_WARMUP": "skip", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    else:
        os.environ |= {
            "TORCH_COMPILE_DISABLE": "1",
            "VLLM_TARGET_DEVICE": "cpu",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "VLLM_CPU_SIM_MULTI_NUMA": "0",  # With any value, data-parallel ranks may share a NUMA node.
            "VLLM_CACHE_ROOT": os.path.join(sys.prefix, "vllm-cache"),
        }
    sys.path.append(paths[0])
    pytest.register_assert_rewrite("tests.in_vllm.stepped", "tests.in_vllm.stock", "tests.in_vllm.tagged")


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
    """Each prompt's reply from stock vLLM, where it runs alone."""
    from tests.in_vllm.engines import FAR
    from tests.in_vllm.stock import Stock

    def run(path):
        with Stock(model, **FAR) as engine:
            path.write_text(json.dumps(engine.alone()))

    return json.loads(once("stock.json", run).read_text())


@pytest.fixture(scope="session")
def oracle(request, model):
    """Makes a function that gives stock vLLM's replies to a run, for an engine with these options.

    The CPU kernels give the same bits however a prompt is batched or chunked. CUDA's do not, so there a stock
    engine goes through the very same steps. It keeps windows at every page, to resume wherever we do.
    """
    from tests.in_vllm.stock import Stock

    @contextmanager
    def oracle(**options):
        if (
            torch.cuda.is_available()
            or "speculative_config" in options
            or "HISPARSE_FOLLOW_STEPS" in os.environ
        ):
            with Stock(model, prefix_cache_retention_interval=256, **options) as engine:
                yield engine.follow
        else:
            alone = request.getfixturevalue("stock")
            yield lambda run: {name: _rest(alone, *name.split("+")) for name in run.replies()}

    return oracle


@pytest.fixture(scope="session")
def lasting_sleep_allocator():
    """Lets other engines follow one with sleep mode in the same process.

    A test's tensors outlive its engine, but the end of any engine destroys vLLM's allocator. Its pinned
    copies of the weights can then stay registered, and CUDA refuses whatever gets their addresses next.
    """
    module = "vllm.device_allocator.cumem"
    with mock.patch(f"{module}.CuMemAllocator.release_pools"), mock.patch(f"{module}.PIN_MEMORY", False):
        yield


def _rest(replies, name, known=0):
    """The prompt "long+7" is "long" with the first 7 tokens of its reply."""
    return replies[name][int(known) :]
